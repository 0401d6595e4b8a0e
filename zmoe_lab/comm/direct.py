"""Reduce-scatter and all-gather for host tensors, as one message to each peer.

gloo's own reduce-scatter is an all-reduce in disguise, and its all-gather copies everything twice more
than it must. Here each row goes straight from where it lies to where it belongs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass
class Messages:
    """Sends and receives in flight, and what to add to `result` once they have arrived."""

    group: dist.ProcessGroup
    works: list[Any]
    result: Tensor
    addends: Sequence[Tensor] = ()

    def wait(self) -> bool:
        # Left to themselves, gloo's messages keep the timeout that the group was made with.
        timeout = _gloo(self.group).options._timeout
        for work in self.works:
            work.wait(timeout)
        for addend in self.addends:
            self.result.add_(addend)
        return True


def all_gather(group: dist.ProcessGroup, matrix: Tensor, own: Tensor) -> Messages:
    peers = _peers(group)
    return Messages(group, _trade(group, peers, [own] * len(peers), [matrix[peer] for peer in peers]), matrix)


def reduce_scatter(group: dist.ProcessGroup, out: Tensor, matrix: Tensor) -> Messages:
    peers, own = _peers(group), matrix[group.rank()]
    if out.data_ptr() == own.data_ptr():
        arriving = addends = [torch.empty_like(own) for _ in peers]
    else:  # the first peer's row can land in the result
        arriving = [out, *(torch.empty_like(own) for _ in peers[1:])]
        addends = [own, *arriving[1:]]
    return Messages(group, _trade(group, peers, [matrix[peer] for peer in peers], arriving), out, addends)


def _gloo(group: dist.ProcessGroup) -> Any:
    return group._get_backend(torch.device("cpu"))


def _peers(group: dist.ProcessGroup) -> list[int]:
    return [(group.rank() + distance) % group.size() for distance in range(1, group.size())]


def _trade(
    group: dist.ProcessGroup, peers: list[int], leaving: list[Tensor], arriving: list[Tensor]
) -> list[Any]:
    # Below the process group, so that a trace shows the one collective and not its messages.
    gloo = _gloo(group)
    receives = [gloo.recv([row], peer, 0) for peer, row in zip(peers, arriving, strict=True)]
    return receives + [gloo.send([row], peer, 0) for peer, row in zip(peers, leaving, strict=True)]
