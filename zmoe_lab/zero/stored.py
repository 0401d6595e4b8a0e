"""Stage 3: views of a parameter that a module keeps in an attribute, such as `self.rows = self.weight[:n]`.

They outlive the call, but the parameter's memory does not, and torch would read the freed memory unchecked.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from zmoe_lab.zero import placeholder
from zmoe_lab.zero.shard import Shard

_READS_NO_MEMORY = placeholder.HARMLESS | placeholder.SIZES
_viewed = WeakIdKeyDictionary()  # view -> its parameter


class StoredView(Tensor):
    """Usable exactly when its parameter is."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (name := placeholder.operation_name(func)) not in _READS_NO_MEMORY:
            for leaf in tree_leaves((args, kwargs)):
                if isinstance(leaf, StoredView | placeholder.Placeholder):
                    placeholder.require(_viewed.get(leaf, leaf), name)
        return placeholder.run_unguarded(func, args, kwargs)


def guard_views(module: nn.Module, shards: Sequence[Shard]) -> None:
    for tensor in _stored_tensors(module):
        if (shard := viewed_shard(tensor, shards)) is not None:
            _viewed[tensor] = shard.param
            tensor.__class__ = StoredView


def viewed_shard(tensor: Tensor, shards: Sequence[Shard]) -> Shard | None:
    """The one whose gathered memory `tensor` lies in."""
    storage = tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None
    return next((shard for shard in shards if shard.whole.untyped_storage()._cdata == storage), None)


def _stored_tensors(module: nn.Module) -> Iterator[Tensor]:
    for value in vars(module).values():
        if isinstance(value, dict):
            value = tuple(value.values())
        for item in value if isinstance(value, list | tuple) else (value,):
            if type(item) is Tensor:
                yield item
