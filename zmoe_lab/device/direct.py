"""A faster reduce-scatter and all-gather for tensors in host memory. None of this runs under NCCL.

gloo's own reduce-scatter is a full all-reduce, and its all-gather makes two needless copies. These send each
row straight to the rank that needs it. A `whole` tensor has one row for each rank of the group.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_TAG = 1 << 27  # keeps these messages apart from a script's own sends


def all_gather(group: dist.ProcessGroup, whole: Tensor, own: Tensor) -> "Messages":
    rows, peers = whole.view(group.size(), -1), _peers(group)
    if own.data_ptr() != rows[group.rank()].data_ptr():
        rows[group.rank()].copy_(own)
    return Messages(group, [own] * len(peers), [rows[peer] for peer in peers], whole)


def reduce_scatter(group: dist.ProcessGroup, out: Tensor, whole: Tensor) -> "Messages":
    rows, peers = whole.view(group.size(), -1), _peers(group)
    own = rows[group.rank()]
    if out.data_ptr() == own.data_ptr():
        incoming = addends = [torch.empty_like(own) for _ in peers]
    else:  # the first peer's row can be received straight into the result
        incoming = [out, *(torch.empty_like(own) for _ in peers[1:])]
        addends = [own, *incoming[1:]]
    return Messages(group, [rows[peer] for peer in peers], incoming, out, addends)


def _peers(group: dist.ProcessGroup) -> list[int]:
    return [(group.rank() + distance) % group.size() for distance in range(1, group.size())]


class Messages:
    """One row on its way to each peer and one from each, and what to add to `result` when they are here."""

    def __init__(
        self, group: dist.ProcessGroup, outgoing: list[Tensor], incoming: list[Tensor], result: Tensor,
        addends: Sequence[Tensor] = (),
    ) -> None:  # fmt: skip
        # gloo is called below the process group, so that a trace shows one collective and not its messages.
        gloo: Any = group._get_backend(torch.device("cpu"))
        self._gloo, self._result, self._addends, peers = gloo, result, addends, _peers(group)
        self._works = [gloo.recv([row], peer, _TAG) for peer, row in zip(peers, incoming, strict=True)]
        self._works += [gloo.send([row], peer, _TAG) for peer, row in zip(peers, outgoing, strict=True)]

    def wait(self, timeout: timedelta | None = None) -> bool:
        # Without this argument, gloo would use the timeout that the group was made with, not the present one.
        while self._works:
            self._works[0].wait(timeout or self._gloo.options._timeout)
            del self._works[0]  # gloo's handles must be waited for exactly once
        for addend in self._addends:
            self._result.add_(addend)
        self._addends = ()
        return True
