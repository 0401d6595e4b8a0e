"""Count the writes to a parameter that autograd does not count: through `.data`, and by a collective.

Such a write must reach the master weights too. Each shard has an empty tensor, of which only the version
counter is used. The shard's storage refers to that tensor, so the counter can be found from any view of
the parameter. `engine/patches.py` calls `counted` and `count_collective`.
"""

from typing import Any

import torch
from torch import Tensor


def count_in(unsharded: Tensor, counter: Tensor) -> None:
    storage: Any = unsharded.untyped_storage()
    storage._zero_writes = id(unsharded), counter


def _look_up(tensor: Tensor) -> tuple[int, Tensor] | None:
    return getattr(tensor.untyped_storage(), "_zero_writes", None) if torch._C._has_storage(tensor) else None


def counted(data: Tensor) -> Tensor:
    """Takes some tensor's `.data`. If that lies in a shard, writes to the result are counted."""
    found = _look_up(data)
    if found is None or data.is_inference() or torch._C._are_functorch_transforms_active():
        return data
    with torch.inference_mode(False):
        alias = found[1].detach()  # shares the version counter, also once it has other data
        alias.data = data
    return alias


def count_collective(output: Tensor) -> None:
    """The engine's own gathers write into `shard.unsharded` and its views, and are no edits."""
    found = _look_up(output)
    if found is not None and found[0] not in (id(output), id(output._base)):
        torch.autograd.graph.increment_version(found[1])
