"""Stage 3: find views of a parameter that outlive the module's call, such as `self.rows = self.weight[:n]`.

The parameter's memory is freed when the call ends, and torch would read that memory without a check.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from zmoe_lab.zero.core.intercept import HARMLESS, SIZES, operation_name, run_unguarded
from zmoe_lab.zero.core.shard import Shard
from zmoe_lab.zero.stage3 import placeholder

_READS_NO_MEMORY = HARMLESS | SIZES
_viewed = WeakIdKeyDictionary()  # view -> its parameter


class StoredView(Tensor):
    """A view in a module's attribute. Like a placeholder, it fetches the weights or refuses to compute."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (name := operation_name(func)) not in _READS_NO_MEMORY:
            for leaf in tree_leaves((args, kwargs)):
                if isinstance(leaf, StoredView | placeholder.Placeholder):
                    placeholder.require(_viewed.get(leaf, leaf), name)
        return run_unguarded(func, args, kwargs)


def guard_attributes(module: nn.Module, shards: Sequence[Shard]) -> None:
    for tensor in _stored_tensors(module):
        if (shard := viewed_shard(tensor, shards)) is not None:
            _viewed[tensor] = shard.param
            tensor.__class__ = StoredView


def viewed_shard(tensor: Tensor, shards: Sequence[Shard]) -> Shard | None:
    """The one whose gathered memory `tensor` lies in."""
    storage = tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None
    return next((shard for shard in shards if shard.unsharded.untyped_storage()._cdata == storage), None)


def _stored_tensors(module: nn.Module) -> Iterator[Tensor]:
    for value in vars(module).values():
        if isinstance(value, dict):
            value = tuple(value.values())
        for item in value if isinstance(value, list | tuple) else (value,):
            if type(item) is Tensor:
                yield item


def unwrapped(tensor: Tensor) -> list[Tensor]:
    """Each `torch.func` transform wraps a tensor. This lists the wrappers, and last the tensor itself."""
    is_wrapper = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return [tensor, *(unwrapped(torch._C._functorch.get_unwrapped(tensor)) if is_wrapper else ())]


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `function` throughout a module's output. The same object comes back if nothing changed."""
    if isinstance(value, Tensor):
        return function(value)
    leaves, structure = tree_flatten(value)
    if not structure.is_leaf():
        mapped = [map_tensors(function, leaf) for leaf in leaves]
        unchanged = all(new is old for new, old in zip(mapped, leaves, strict=True))
        return value if unchanged else tree_unflatten(mapped, structure)
    if is_dataclass(value) and not isinstance(value, type):
        for field in fields(value):
            object.__setattr__(value, field.name, map_tensors(function, getattr(value, field.name)))
    return value
