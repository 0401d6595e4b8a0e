"""What may change in a model and its optimizer once they are sharded.

Shards, buckets and masters are laid out once. A change that they cannot follow is refused here, before
the next update.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from zmoe_lab.zero.shard import Shard

START_AGAIN = "call initialize again on the model, with a new optimizer"


def refuse_new_parameters(model: nn.Module, shard_of: Mapping[int, Shard]) -> None:
    for name, param in model.named_parameters():
        if param.requires_grad and id(param) not in shard_of:
            raise RuntimeError(
                f"{name.removeprefix('module.')} was added or replaced after initialize, so it would never "
                f"be trained. Change the model before initialize, or {START_AGAIN}. If it is not meant to "
                "train, call requires_grad_(False) on it."
            )


def refuse_thawed_parameters(frozen: Sequence[Shard]) -> None:
    for shard in frozen:
        if shard.param.requires_grad:
            raise RuntimeError(
                f"{shard.name} was frozen when it was sharded, so it has no master weights. Freeze it after "
                f"initialize instead of before, or {START_AGAIN}."
            )


def refuse_new_shape(shard: Shard) -> None:
    if shard.param.shape != shard.shape:
        raise ValueError(
            f"{shard.name} was given the shape {tuple(shard.param.shape)}, but it was sharded as "
            f"{tuple(shard.shape)}. Change shapes before initialize, or {START_AGAIN}."
        )


def refuse_new_data(moved: Sequence[Shard], shards: Sequence[Shard]) -> None:
    """`moved` are those whose `.data` was assigned, as `model.half()` and `model.cpu()` do to all."""
    at_address = {s.param.data_ptr(): s for s in shards if not s.is_detached} if moved else {}
    for shard in moved:
        param = shard.param
        refuse_new_shape(shard)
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


def refuse_stray_gradients(trained: Sequence[Shard]) -> None:
    """After backward, the engine's hook has emptied every `.grad`, unless the hook was lost."""
    for shard in trained:
        if not shard.transient and Tensor.grad.__get__(shard.param) is not None:  # type: ignore[union-attr]
            raise RuntimeError(
                f"{shard.name} has a gradient that the engine did not get: it was assigned to `.grad`, or "
                "torch.utils.swap_tensors replaced the parameter. Use zl.safe_set_full_grad for the one, "
                f"and for the other {START_AGAIN}."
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
