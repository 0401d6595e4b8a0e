"""What may change in a model and its optimizer once they are sharded.

Shards, buckets and masters are laid out once. A change that they cannot follow is refused here, before
the next update. A change that they can follow, such as freezing a layer, must be made on all ranks.
"""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from zmoe_lab.comm import RankMismatchError, control, world
from zmoe_lab.zero.shard import Shard

# What a fact is about -> the ranks that must agree on it, and its value on this rank.
Facts = dict[str, tuple[Sequence[int], str]]

START_AGAIN = "call initialize again on the model, with a new optimizer"


def refuse_new_parameters(model: nn.Module, shard_of: Mapping[int, Shard]) -> None:
    for name, param in model.named_parameters():
        if param.requires_grad and id(param) not in shard_of:
            raise RuntimeError(
                f"{name} was added or replaced after initialize, so it would never be trained. Change the "
                f"model before initialize, or {START_AGAIN}."
            )


def refuse_thawed_parameters(frozen: Sequence[Shard]) -> None:
    for shard in frozen:
        if shard.param.requires_grad:
            raise RuntimeError(
                f"{shard.name} was frozen when it was sharded, so it has no master weights. Freeze it after "
                f"initialize instead of before, or {START_AGAIN}."
            )


def refuse_new_data(moved: Sequence[Shard], shards: Sequence[Shard]) -> None:
    """`moved` are those whose `.data` was assigned, as `model.half()` and `model.cpu()` do to all."""
    at_address = {s.param.data_ptr(): s for s in shards if not s.is_detached} if moved else {}
    for shard in moved:
        param = shard.param
        if (param.dtype, param.device) != (shard.dtype, shard.whole.device):
            raise RuntimeError(
                f"{shard.name} is now {param.dtype} on {param.device}, but the engine trains it as "
                f"{shard.dtype} on {shard.whole.device}. Convert it back with `.to(...)`. For another "
                f"precision, change the config and {START_AGAIN}."
            )
        if (twin := at_address.setdefault(param.data_ptr(), shard)) is not shard:
            raise RuntimeError(
                f"{shard.name} and {twin.name} now share their `.data`, but the engine would train them "
                "apart. To tie them, assign the parameter itself; to copy the values, assign a clone."
            )


def refuse_foreign_tensors(optimizer: torch.optim.Optimizer, masters: Sequence[Tensor]) -> None:
    known = set(map(id, masters))
    for number, group in enumerate(optimizer.param_groups):
        if any(id(param) not in known for param in group["params"]):
            raise RuntimeError(
                f"The optimizer's group {number} was given parameters after initialize, and they would get "
                "no reduced gradient. Give the optimizer all its parameters before initialize, and freeze "
                f"those that should wait afterwards; or {START_AGAIN}."
            )
    if foreign := [key for key in optimizer.state if isinstance(key, Tensor) and id(key) not in known]:
        for key in foreign:
            del optimizer.state[key]
        raise RuntimeError(
            "optimizer.state was indexed by one of the model's parameters, but it holds the state of this "
            "rank's shards. Use zl.safe_get_full_optimizer_state and zl.safe_set_full_optimizer_state."
        )


def facts_of(optimizer: torch.optim.Optimizer, trained: Sequence[Shard], edited: Sequence[Shard]) -> Facts:
    facts: Facts = {what: (range(world.size()), value) for what, value in _hyperparameters(optimizer)}
    for shard in trained:
        if not shard.param.requires_grad:
            facts[f"requires_grad of {shard.name}"] = shard.holders, "False"
    if shared := [shard for shard in edited if len(shard.holders) > 1]:
        sums = torch.stack([_checksum(shard.whole) for shard in shared])  # the host waits once, for all
        for shard, checksum in zip(shared, sums.tolist(), strict=True):
            facts[f"the edited weights of {shard.name}"] = shard.holders, f"checksum {checksum}"
    return facts


def _checksum(tensor: Tensor) -> Tensor:
    """The sum of the bit patterns, which is exact where a sum of floats would round."""
    return tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16).sum()


def _hyperparameters(optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, str]]:
    for number, group in enumerate(optimizer.param_groups):
        for key in optimizer.defaults:
            value = group.get(key)
            # Reading a tensor on the device would make the host wait in every backward pass.
            if isinstance(value, Real | tuple | list) or (isinstance(value, Tensor) and value.is_cpu):
                yield f"{key} of the optimizer's group {number}", str(value)


def assert_ranks_agree(facts: Facts) -> None:
    """All ranks must call this together. Each may know facts of its own, about its experts."""
    by_rank: list[dict[str, Any]] = control.share({k: (list(ranks), v) for k, (ranks, v) in facts.items()})
    for theirs in by_rank:
        for what, (ranks, _) in theirs.items():
            values = {
                rank: by_rank[rank][what][1] if what in by_rank[rank] else "unchanged" for rank in ranks
            }
            if other := next((rank for rank in ranks if values[rank] != values[ranks[0]]), None):
                raise RankMismatchError(
                    f"The ranks differ in {what}: {values[ranks[0]]} on rank {ranks[0]}, and "
                    f"{values[other]} on rank {other}. Make the same change on every rank: average a metric "
                    "over the ranks before acting on it, and make a random edit inside "
                    "`with zl.GatheredParameters([p], modifier_rank=0):`."
                )
