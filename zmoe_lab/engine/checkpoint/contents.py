"""The module's state dict, sorted into sharded parameters and the rest."""

from typing import Any

from zmoe_lab.zero.core.shard import Shard
from zmoe_lab.zero.model import ShardedModel


def names_of_shards(model: ShardedModel) -> dict[Shard, list[str]]:
    """Each shard's keys in the state dict, without wrappers' prefixes. A tied parameter has several."""
    keys: dict[int, list[str]] = {}
    for key, value in model.module.state_dict(keep_vars=True).items():
        keys.setdefault(id(value), []).append(key)
    names = {}
    for name, param in model.module.named_parameters():
        if id(param) not in model.shard_of:
            raise RuntimeError(
                f"{name} was added or replaced after initialize, so the engine does not hold it."
            )
        names[model.shard_of[id(param)]] = keys.get(id(param), [name])
    return names


def buffers(model: ShardedModel) -> dict[str, Any]:
    """Persistent buffers, and whatever modules return from `get_extra_state`."""
    entries = model.module.state_dict(keep_vars=True).items()
    return {name: value for name, value in entries if id(value) not in model.shard_of}
