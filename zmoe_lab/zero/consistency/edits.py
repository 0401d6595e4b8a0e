"""Carry the user's edit of a parameter over to its master weights.

The user sees only the working weights. The next optimizer step overwrites those from the masters, so it
would undo an edit that the masters lack.
"""

from collections.abc import Sequence

import torch

from zmoe_lab.events import Hooks, WeightsEdited
from zmoe_lab.zero.core.shard import Shard, State

START_AGAIN = "call initialize again on the model, with a new optimizer"


def absorb(edited: Sequence[Shard], listeners: Hooks) -> None:
    for shard in edited:
        if shard.state is State.UNSHARDED:
            merge(shard)
            listeners.emit(WeightsEdited(shard.name))
    if lost := [shard.name for shard in edited if shard.state is not State.UNSHARDED]:
        raise RuntimeError(
            f"{lost[0]} was changed in place while ZeRO-3 had it gathered, and the change was dropped "
            "with the gathered copy. Edit it inside `with zl.GatheredParameters([p]):`. If forward "
            "edits it, as an embedding's max_norm does, raise stage3_param_persistence_threshold."
        )


def merge(shard: Shard) -> None:
    """Write the elements that differ in the working weights. The others keep their fp32 digits."""
    reattach(shard)
    old = shard.weights
    new = shard.unsharded[shard.index].to(old.device)
    shard.write(torch.where(new == old.to(new.dtype), old, new))


def reattach(shard: Shard) -> None:
    """After `param.data = other`, copy those values into memory that the engine updates."""
    if not shard.is_detached:
        return
    _refuse_new_shape(shard)
    other = shard.param.detach()
    # The user may have kept the old `.data`, to put it back later. So that memory is left as it is.
    with torch.inference_mode(False):
        shard.move_to(shard.unsharded.clone())
        if shard.persistent:
            shard.sharded.data = shard.unsharded[shard.index]
        shard.param.data = shard.unpadded(shard.unsharded)
    shard.unpadded(shard.unsharded).copy_(other)


def check_assigned_data(shards: Sequence[Shard]) -> None:
    """Refuse a `param.data = other` that is more than new values, as in `model.half()` or `model.cpu()`."""
    at_address = {shard.param.data_ptr(): shard for shard in shards if not shard.is_detached}
    for shard in (shard for shard in shards if shard.is_detached):
        param = shard.param
        _refuse_new_shape(shard)
        if (param.dtype, param.device) != (shard.dtype, shard.unsharded.device):
            raise RuntimeError(
                f"{shard.name} is now {param.dtype} on {param.device}, but the engine trains it as "
                f"{shard.dtype} on {shard.unsharded.device}. Convert it back with `.to(...)`. For another "
                f"precision, change the config and {START_AGAIN}."
            )
        if (twin := at_address.setdefault(param.data_ptr(), shard)) is not shard:
            raise RuntimeError(
                f"{shard.name} and {twin.name} now share their `.data`, but the engine would train them "
                "apart. To tie them, assign the parameter itself; to copy the values, assign a clone."
            )


def _refuse_new_shape(shard: Shard) -> None:
    if shard.param.shape != shard.shape:
        raise ValueError(
            f"{shard.name} was given the shape {tuple(shard.param.shape)}, but it was sharded as "
            f"{tuple(shard.shape)}. Change shapes before initialize, or {START_AGAIN}."
        )
