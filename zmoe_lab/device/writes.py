"""Count the writes to a tensor that autograd does not count: through `.data`, and by a collective.

The engine needs that to notice every edit of a parameter. It gives each one a counter: an empty tensor, of
which only the version number is used. The storage refers to its counter, so any view of it leads there.
"""

from typing import Any

import torch
from torch import Tensor


def watch(tensor: Tensor, counter: Tensor) -> None:
    storage: Any = tensor.untyped_storage()
    storage._zmoe_writes = id(tensor), counter


def _look_up(tensor: Tensor) -> tuple[int, Tensor] | None:
    return getattr(tensor.untyped_storage(), "_zmoe_writes", None) if torch._C._has_storage(tensor) else None


def counted(data: Tensor) -> Tensor:
    """Takes some tensor's `.data`. If that lies in watched memory, writes to the result are counted."""
    found = _look_up(data)
    if found is None or data.is_inference() or torch._C._are_functorch_transforms_active():
        return data
    with torch.inference_mode(False):
        alias = found[1].detach()  # shares the version counter, also once it has other data
        alias.data = data
    return alias


def count_collective(output: Tensor) -> None:
    """A write to the watched tensor itself, or to a view of it, is its owner's own and is not counted."""
    found = _look_up(output)
    if found is not None and found[0] not in (id(output), id(output._base)):
        torch.autograd.graph.increment_version(found[1])
