"""Find the k lowest of the scores that are spread over the ranks, exactly and without sending them.

Read as integers, the bits of non-negative floats sort as the floats do. So the k-th lowest is found a byte
at a time, from the top: count the scores per value of that byte, add the counts over the ranks, and see in
which bin the k-th falls. That is 4 small collectives for fp32 and 8 for fp64, whatever the model's size.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zmoe_lab.comm import collectives, control
from zmoe_lab.prune.layers import Layer

_INTEGERS = {torch.float32: torch.int32, torch.float64: torch.int64}


@dataclass
class Pool:
    """Layers that compete with each other, of which `count` tiles are to be pruned."""

    names: list[str]  # from all ranks, in the order in which ties are pruned
    count: int


def lowest(
    costs: Mapping[Layer, Tensor], pools: Sequence[Pool], dtype: torch.dtype
) -> tuple[dict[Layer, Tensor], list[float]]:
    """Which of this rank's tiles to prune, and each pool's threshold. `costs` is overwritten."""
    pool_of = {name: index for index, pool in enumerate(pools) for name in pool.names}
    # Key 0 is for what is pruned already, so that it stays below a live score of 0.
    keys = {layer: cost.view(_INTEGERS[dtype]).clamp_(min=-1).add_(1) for layer, cost in costs.items()}

    bounds = torch.zeros(len(pools), dtype=torch.int64, device="cpu")  # the k-th key's bytes so far
    left = torch.tensor([pool.count for pool in pools], device="cpu")  # k among keys that start so
    for shift in reversed(range(0, 8 * dtype.itemsize, 8)):
        counts = torch.zeros(len(pools), 256, dtype=torch.int64, device="cpu")
        for layer, key in _counted_once(keys):
            pool = pool_of[layer.name]
            counts[pool] += _next_byte_counts(key >> shift, int(bounds[pool]))
        collectives.all_reduce(counts, control.group()).wait()
        before = counts.cumsum(dim=1) < left[:, None]
        left -= (counts * before).sum(dim=1)
        bounds = bounds * 256 + before.sum(dim=1)

    bound_of = {name: int(bounds[pool]) for name, pool in pool_of.items()}
    ties = {layer: key == bound_of[layer.name] for layer, key in keys.items()}
    quotas = _share_out_ties(ties, pools, left.tolist())
    for layer, key in keys.items():
        ties[layer] &= ties[layer].cumsum(dim=0) <= quotas[layer.name, layer.shard.index]
        ties[layer] |= key < bound_of[layer.name]
    return ties, (bounds - 1).clamp(min=0).to(_INTEGERS[dtype]).view(dtype).tolist()


def _counted_once(tensors: Mapping[Layer, Tensor]) -> Iterator[tuple[Layer, Tensor]]:
    return ((layer, tensor) for layer, tensor in tensors.items() if layer.shard.is_first_copy)


def _next_byte_counts(leading: Tensor, known: int) -> Tensor:
    """`leading` ends with the byte in question. Keys that begin otherwise fall into two outer bins."""
    bins = leading.sub_(known * 256).clamp_(-1, 256).add_(1)
    return bins.bincount(minlength=258)[1:-1].cpu()


def _share_out_ties(
    ties: Mapping[Layer, Tensor], pools: Sequence[Pool], left: list[int]
) -> dict[tuple[str, int], int]:
    """Equal scores are pruned in the order of name and position, which is the same on any number of ranks."""
    mine = [[layer.name, layer.shard.index, int(flags.sum())] for layer, flags in _counted_once(ties)]
    counts: dict[str, dict[int, int]] = {}
    for name, index, count in (entry for entries in control.all_gather_json(mine) for entry in entries):
        counts.setdefault(name, {})[index] = count
    quotas = {}
    for pool, wanted in zip(pools, left, strict=True):
        for name in pool.names:
            for index, count in sorted(counts[name].items()):
                quotas[name, index] = min(count, wanted)
                wanted -= quotas[name, index]
    return quotas
