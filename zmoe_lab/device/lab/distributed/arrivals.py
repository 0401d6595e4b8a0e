"""One modelled clock for all ranks: beside each collective, its members tell each other when they arrive.

The message is asynchronous, and is read only when the program waits for the collective itself. So it blocks
no rank that the collective would not block, and the same program always gives the same times.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zmoe_lab.device.collectives import Collective, unwatched

_TAGS = {"send": 1 << 30, "recv": 1 << 29}  # mixed into a pair's own tag, to keep the messages apart


class Arrival(NamedTuple):
    issue_us: float  # when the member's host made the call
    start_us: float  # when its stream is ready for the collective
    duration_us: float  # the members' sizes differ in an all-to-all
    gpu: int = -1  # under NCCL, which one it uses


class Exchange:
    def __init__(self, call: Collective, group: dist.ProcessGroup, mine: Arrival) -> None:
        """`group` is the call's, or its twin that takes host tensors."""
        self._op, self._group = call.op, group
        self._works: list[Any] = []
        members = 2 if call.op in _TAGS else group.size()
        self._rows = torch.tensor([mine] * members, dtype=torch.float64, device="cpu")
        if call.op in _TAGS:
            *peer, self._tag = call.args[1:]
            if peer:
                self._swap_with(peer[0])
        elif members > 1:  # of gloo's collectives, only this one takes a single hop
            send = unwatched("alltoall_base")
            self._works = [send(group, self._rows, self._rows.clone(), [], [], dist.AllToAllOptions())]

    def _swap_with(self, peer: int) -> None:
        theirs = "recv" if self._op == "send" else "send"
        self._works = [
            unwatched("send")(self._group, [self._rows[0]], peer, self._tag ^ _TAGS[self._op]),
            unwatched("recv")(self._group, [self._rows[1]], peer, self._tag ^ _TAGS[theirs]),
        ]

    def arrivals(self, work: dist.Work) -> list[Arrival]:
        """Every member's. Call once, after the collective's `work` has ended."""
        if self._op == "recv" and not self._works:  # from any rank, so the sender is known only now
            self._swap_with(work._source_rank())
        for one in self._works:
            one.wait()
        return [Arrival(*row) for row in self._rows.tolist()]
