"""A change that the engine can follow, such as freezing a layer, must be made on all ranks.

Before backward, each rank sends a hash of its facts. Only if the hashes differ are the facts compared.
"""

from collections.abc import Iterable, Sequence
from numbers import Real

import torch
from torch import Tensor

from zmoe_lab.comm import RankMismatchError, control, world
from zmoe_lab.zero.shard import Shard, State

# What a fact is about -> the ranks that must agree on it, and its value on this rank.
Facts = dict[str, tuple[tuple[int, ...], str]]


def hyperparameters(optimizer: torch.optim.Optimizer, when: str = "") -> Facts:
    facts, everyone = {}, tuple(range(world.size()))
    for number, group in enumerate(optimizer.param_groups):
        for key in optimizer.defaults:
            value = group.get(key)
            # Reading a tensor on the device would make the host wait in every backward pass.
            if isinstance(value, Real | tuple | list) or (isinstance(value, Tensor) and value.is_cpu):
                facts[f"{key} of the optimizer's group {number}{when}"] = everyone, str(value)
    return facts


def frozen(trained: Iterable[Shard]) -> Facts:
    return {f"requires_grad of {s.name}": (s.holders, "False") for s in trained if not s.param.requires_grad}


def checksums(edited: Iterable[Shard]) -> Facts:
    shards = [shard for shard in edited if len(shard.holders) > 1 and shard.state is State.WHOLE]
    # The bit patterns are summed, which is exact where a sum of floats would round.
    sums = [s.whole.view(torch.uint8 if s.dtype.itemsize == 1 else torch.int16).sum() for s in shards]
    values = torch.stack(sums).tolist() if sums else []  # the host waits once, for all of them
    return {
        f"the weights of {shard.name}": (shard.holders, f"checksum {value}")
        for shard, value in zip(shards, values, strict=True)
    }


def assert_ranks_agree(facts: Facts, edited: Sequence[Shard], shards: Iterable[Shard]) -> None:
    """All ranks must call this together. A rank may know facts that others do not, about its experts."""
    edits_by_rank = control.all_gather_json([shard.name for shard in edited])
    names = set().union(*edits_by_rank)  # an edit on one rank is fine if it left the copies equal
    by_rank = control.all_gather_json(facts | checksums(shard for shard in shards if shard.name in names))
    for what, (ranks, _) in (fact for theirs in by_rank for fact in theirs.items()):
        values = {rank: by_rank[rank][what][1] if what in by_rank[rank] else "unchanged" for rank in ranks}
        if odd := [rank for rank in ranks if values[rank] != values[ranks[0]]]:
            lines = [f"The ranks differ in {what}:"]
            for rank in (ranks[0], odd[0]):
                count = len(edits_by_rank[rank])
                edits = f" after editing {count} of the parameters in place" if count else ""
                lines.append(f"  rank {rank}: {values[rank]}{edits}")
            lines.append(
                "Make the same change on every rank: average a metric over the ranks before acting on it, "
                "and make a random edit inside `with zl.GatheredParameters([p], modifier_rank=0):`."
            )
            raise RankMismatchError("\n".join(lines))
