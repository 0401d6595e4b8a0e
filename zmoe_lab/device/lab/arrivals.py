"""One modelled clock for all ranks: beside each collective, its members tell each other when they arrive.

The message is asynchronous, and is read only when the program waits for the collective itself. So it blocks
no rank that the collective would not block, and the same program always gives the same times.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zmoe_lab.device.collectives import Collective, unwatched

_TAGS = {"send": 1 << 30, "recv": 1 << 29}  # added to a pair's own tag, so the messages cannot be mixed up


class Arrival(NamedTuple):
    """One member's, or the latest of all members'."""

    start_us: float  # when its stream is ready for the collective
    duration_us: float  # the members' sizes differ in an all-to-all
    issue_us: float  # when its host made the call; of all members, the earliest


class Exchange:
    def __init__(self, call: Collective, group: dist.ProcessGroup, mine: Arrival, gpu: int = -1) -> None:
        """`group` is the call's, or its twin that takes host tensors. No two members may name one `gpu`."""
        self._op, self._group, self._mine = call.op, group, mine
        self._works: list[Any] = []
        # The maximum of negated times is the earliest one.
        values = [mine.start_us, mine.duration_us, -mine.issue_us]
        if call.op not in _TAGS:
            values += [gpu if rank == group.rank() else -1 for rank in range(group.size())]
        self._values = torch.tensor(values, dtype=torch.float64, device="cpu")
        if call.op in _TAGS:
            *peer, self._tag = call.args[1:]
            if peer:
                self._swap_with(peer[0])
        elif group.size() > 1:
            self._works = [unwatched("allreduce")(group, [self._values], dist.ReduceOp.MAX)]

    def _swap_with(self, peer: int) -> None:
        theirs = "recv" if self._op == "send" else "send"
        self._works = [
            unwatched("send")(self._group, [self._values.clone()], peer, self._tag ^ _TAGS[self._op]),
            unwatched("recv")(self._group, [self._values], peer, self._tag ^ _TAGS[theirs]),
        ]

    def latest(self, work: dist.Work) -> Arrival:
        """Call once, after the collective's `work` has ended."""
        if self._op == "recv" and not self._works:  # from any rank, so the sender is known only now
            self._swap_with(work._source_rank())
        for one in self._works:
            one.wait()
        start_us, duration_us, negated_us, *gpus = self._values.tolist()
        for rank, gpu in enumerate(gpus):
            if gpu >= 0 and gpus.index(gpu) < rank:
                raise dist.DistBackendError(
                    f"Duplicate GPU detected: rank {gpus.index(gpu)} and rank {rank} of the group are both "
                    f"on cuda:{gpu:.0f}, which NCCL refuses. Call torch.cuda.set_device(local_rank) first"
                )
        return Arrival(max(start_us, self._mine.start_us), duration_us, -negated_us)
