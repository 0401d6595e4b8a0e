"""Strict mode on the host, whose operators never pass through `lab`.

While a pinned tensor is in flight, its class is swapped for one that checks every use. So is that of
its base, and of views taken meanwhile. A view taken earlier escapes, as does C code: that is what
`Accelerator.check_host_access` is for.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from zmoe_lab.device.lab.races import HOST, races
from zmoe_lab.device.observer import observer

READS_WITHOUT_OPERATOR = {
    "tolist",
    "numpy",
    "__array__",
    "__repr__",
    "__format__",
    "__reduce_ex__",
    "__deepcopy__",
}

_watched: list[weakref.ref[Tensor]] = []


def _tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class _CheckOperators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would spend seconds importing its compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, everything = op.overloadpacket.__name__, _tensors((args, kwargs))
        no_data = op.is_view or name.endswith("_like") or name.startswith(("new_", "is_"))
        on_host = all(t.is_cpu for t in everything) and getattr(kwargs.get("device"), "type", "cpu") == "cpu"
        if on_host and not no_data:
            arguments = op._schema.arguments
            given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
            writes = [given.get(argument.name) for argument in arguments if argument.is_write]
            races.check(f"the host's {name}", HOST, everything, _tensors(writes))
        elif not no_data and name not in (
            "copy_",
            "_to_copy",
        ):  # the host reads a kernel's scalars and indices
            races.check(f"the host, for {name},", HOST, [t for t in everything if t.is_cpu], ())
        return op(*args, **kwargs)


class InFlightTensor(Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if observer.hidden:
                return function(*args, **kwargs)
            if function.__name__ in READS_WITHOUT_OPERATOR:
                races.check(f"the host's {function.__name__}", HOST, args[:1], ())
                return function(args[0].as_subclass(Tensor), *args[1:], **kwargs)
            with _CheckOperators():
                result = function(*args, **kwargs)
            for tensor in _tensors(result):
                watch(tensor)
            return result


def watch(tensor: Tensor) -> None:
    for candidate in (tensor, tensor._base):
        if type(candidate) is Tensor and candidate.is_cpu and races.is_in_use(candidate):
            candidate.__class__ = InFlightTensor
            _watched.append(weakref.ref(candidate))


def release_finished() -> None:
    """Give the tensors that are no longer in flight their own class back."""
    if not _watched:
        return
    tensors = [tensor for reference in _watched if (tensor := reference()) is not None]
    _watched.clear()
    for tensor in tensors:
        tensor.__class__ = Tensor
    for tensor in tensors:
        watch(tensor)
