"""Find what differs between the ranks, and say so in an error."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zmoe_lab.comm import RankMismatchError, control
from zmoe_lab.zero.core.shard import Shard, State

# What a fact is about -> the ranks that must agree on it, and its value on this rank.
Facts = dict[str, tuple[tuple[int, ...], str]]


def checksums(edited: Iterable[Shard]) -> Facts:
    shards = [shard for shard in edited if len(shard.group.ranks) > 1 and shard.state is State.UNSHARDED]
    # The bit patterns are summed, which is exact where a sum of floats would round.
    sums = [s.unsharded.view(torch.uint8 if s.dtype.itemsize == 1 else torch.int16).sum() for s in shards]
    values = torch.stack(sums).tolist() if sums else []  # the host waits once, for all of them
    return {
        f"the weights of {shard.name}": (shard.group.ranks, f"checksum {value}")
        for shard, value in zip(shards, values, strict=True)
    }


def compare_facts(facts: Facts, edited: Sequence[Shard], shards: Iterable[Shard]) -> None:
    """All ranks must call this together. A fact about an expert concerns only the ranks that have it."""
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


def refuse_state_of_other_ranks(optimizer: torch.optim.Optimizer, trained: Iterable[Shard]) -> None:
    """All ranks' chunks have the same size, so `load_state_dict` would take another rank's state silently.

    A state dict therefore records which chunks it belongs to, and a load checks that.
    """
    chunks = sorted({(s.layout.ep_size, s.group.ranks[0], s.num_chunks, s.index) for s in trained})
    optimizer.register_state_dict_post_hook(lambda _, saved: saved.update(shards=chunks))
    optimizer.register_load_state_dict_pre_hook(partial(_check_state, chunks))


def _check_state(chunks: list[Any], optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    fits = saved.get("shards", chunks) == chunks
    for group, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for master, number in zip(group["params"], theirs["params"], strict=False):
            values = saved["state"].get(number, {}).values()
            fits &= all(v.shape in ((), master.shape) for v in values if isinstance(v, Tensor))
    if not fits:
        raise ValueError(
            "This optimizer state is not that of this rank's shards. Use engine.save_checkpoint and "
            "engine.load_checkpoint, or load a plain optimizer's state before initialize."
        )
