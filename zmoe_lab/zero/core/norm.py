"""The global gradient norm, which no rank can compute alone, and the clip factor that follows from it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from zmoe_lab.comm import Group, collectives, groups
from zmoe_lab.events import Kind
from zmoe_lab.optim import squared_norm
from zmoe_lab.zero.core.buckets import Bucket


@dataclass(frozen=True)
class NormShare:
    """One rank's part of the squared norm, for its dense parameters or for its experts."""

    kind: Kind
    squared: Tensor  # a scalar, where the gradients are: on the host under offload
    copies: int  # how many ranks have these same elements: the whole group at stage 0, otherwise 1
    holders: tuple[int, ...]  # the ranks of these parameters' data-parallel group
    group: dist.ProcessGroup | None  # that group; None if this rank is alone in it
    world: Group | None = None  # all ranks; the engine fills it in


Norm = Callable[[Sequence[NormShare], torch.device], Tensor]
Clip = Callable[[float, float], float]


def global_norm(shares: Sequence[NormShare], device: torch.device) -> Tensor:
    """The norm of the whole model's gradient, with each element counted once."""
    mine = torch.stack([share.squared / share.copies for share in shares]).sum()
    total = mine.to(device, non_blocking=True)  # NCCL takes no host tensor
    collectives.all_reduce(total, shares[0].world or groups.everyone("norm")).wait()
    return total.sqrt()


def clip_factor(norm: float, limit: float) -> float:
    """What to multiply the gradient by so that its norm is at most `limit`."""
    return min(1.0, limit / (norm + 1e-6))


def local_shares(buckets: Iterable[Bucket], world: Group) -> list[NormShare]:
    by_group: dict[object, list[Bucket]] = {}
    for bucket in buckets:
        by_group.setdefault((bucket.kind, bucket.group.ranks), []).append(bucket)
    shares = []
    for same in by_group.values():
        kind, group, rows = same[0].kind, same[0].group, same[0].rows
        squared = _sum_of_squares([bucket.reduced for bucket in same])
        shares.append(NormShare(kind, squared, group.size // rows, group.ranks, group.handle, world))
    return sorted(shares, key=lambda share: share.kind)


def _sum_of_squares(tensors: list[Tensor], block: int = 4096) -> Tensor:
    if tensors[0].is_cpu:
        return torch.tensor(squared_norm(tensors), dtype=torch.float64, device="cpu")
    norms = []
    for tensor in tensors:  # in blocks, because one fp32 sum over millions of squares loses digits
        cut = len(tensor) // block * block
        for rows in (tensor[:cut].view(-1, block), tensor[None, cut:]):
            norms.append(torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32))
    return torch.cat(norms).double().square().sum()
