"""One modelled clock for all ranks: beside each collective, its members tell each other when they arrive.

The messages are asynchronous, and are read only when the program waits for the collective itself. They pass
only between ranks that the collective makes wait for each other under NCCL, so they add no deadlock.
"""

import threading
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zmoe_lab.device.collectives import Collective, unwatched

# These are mixed into a message's tag, to keep it apart from the program's own.
_FROM_SENDER, _FROM_RECEIVER, _WITH_ROOT = 1 << 30, 1 << 29, 1 << 28


class Arrival(NamedTuple):
    issue_us: float  # when the member's host made the call
    start_us: float  # when its stream is ready for the collective
    duration_us: float  # the members' sizes differ in an all-to-all
    host: int = -1  # under NCCL, which GPU of which host it uses
    gpu: int = -1


class Exchange:
    def __init__(self, call: Collective, work: dist.Work, group: dist.ProcessGroup, mine: Arrival) -> None:
        """`work` is gloo's handle of the call, and `group` the one on which gloo runs it."""
        self._call, self._group = call, group
        self._mine = torch.tensor([mine], dtype=torch.float64, device="cpu")
        self._heard = [self._mine]
        self._works: list[Any] = [work]
        self._in_background: Future[None] | None = None
        self.is_among_all = False
        root = getattr(call.args[-1], "rootRank", None) if call.op in ("gather", "scatter") else None
        with (
            torch._C._DisableTorchDispatch()
        ):  # a mode that counts the script's collectives must not see ours
            if call.is_pairwise and call.peer is None:
                self._in_background = Future()
                threading.Thread(target=self._answer_any_sender, daemon=True).start()
            elif call.is_pairwise:
                self._swap_in_pair(call.peer)
            elif root is not None:
                for peer in set(range(group.size())) - {root} if group.rank() == root else [root]:
                    self._swap(peer, _WITH_ROOT, _WITH_ROOT)
            elif group.size() > 1:
                self._swap_with_all()

    def _swap_with_all(self) -> None:
        """Of gloo's collectives, only an all-to-all takes a single hop."""
        sent = self._mine.repeat(self._group.size(), 1)
        self._heard, self.is_among_all = [torch.empty_like(sent)], True
        options = dist.AllToAllOptions()
        self._works.append(unwatched("alltoall_base")(self._group, self._heard[0], sent, [], [], options))

    def _swap_in_pair(self, peer: Any) -> None:
        ours, theirs = (_FROM_SENDER, _FROM_RECEIVER)[:: 1 if self._call.op == "send" else -1]
        self._swap(peer, self._call.tag ^ ours, self._call.tag ^ theirs)

    def _swap(self, peer: int, our_tag: int, their_tag: int) -> None:
        self._heard.append(torch.empty_like(self._mine))
        self._works.append(unwatched("send")(self._group, [self._mine], peer, our_tag))
        self._works.append(unwatched("recv")(self._group, self._heard[-1:], peer, their_tag))

    def _answer_any_sender(self) -> None:
        """The sender is known only once its data has come, and it must not have to wait for our `wait`."""
        assert self._in_background is not None
        try:
            work = self._works.pop()
            work.wait()
            self._swap_in_pair(work._source_rank())
            self._in_background.set_result(None)
        except Exception as error:
            self._in_background.set_exception(error)

    def wait(self, timeout: timedelta) -> list[Arrival]:
        """Wait for the collective, and return its members' arrivals. A zero `timeout` is the group's own."""
        if self._in_background is not None:
            self._in_background.result(timeout.total_seconds() or None)
        while self._works:
            self._works[0].wait(timeout)
            del self._works[0]  # gloo's handles must be waited for exactly once
        return [Arrival(*row) for rows in self._heard for row in rows.tolist()]
