"""What a parameter is while its weights are elsewhere: an empty tensor that refuses to compute.

A plain empty tensor would be silently wrong, since its sum and norm are 0.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakMethod

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from zmoe_lab.zero.core.intercept import HARMLESS, SIZES, operation_name, run_unguarded


class ReleasedParameterError(RuntimeError):
    """Code tried to compute with a parameter whose weights are spread over the ranks."""


@dataclass(frozen=True)
class _Hidden:
    name: str
    original_class: type
    fetch: Callable[[], Callable[[nn.Parameter], object] | None]


_hidden = WeakIdKeyDictionary()


def hide(param: nn.Parameter, name: str, fetch: Callable[[nn.Parameter], object]) -> None:
    """Make `param` a placeholder. Using it calls the method `fetch`, which may `reveal` it in time."""
    param.data = torch.empty(0, dtype=param.dtype, device=param.device)
    _hidden[param] = _Hidden(name, type(param), WeakMethod(fetch))
    param.__class__ = Placeholder


def reveal(param: nn.Parameter, data: Tensor) -> None:
    param.__class__ = _hidden.pop(param).original_class
    param.data = data


def require(param: Tensor, operation: str) -> None:
    """Fetch the weights if that is possible now, and otherwise refuse `operation`."""
    _try_to_fetch(param)
    if isinstance(param, Placeholder):
        raise _refusal(param, operation)


def _try_to_fetch(param: Tensor) -> None:
    if isinstance(param, Placeholder) and (fetch := _hidden[param].fetch()):
        fetch(param)


class Placeholder(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operation_name(func)
        if name in HARMLESS:
            return run_unguarded(func, args, kwargs)

        for param in _placeholders(args, kwargs):
            _try_to_fetch(param)
        missing = _placeholders(args, kwargs)
        if not missing or name in SIZES:
            return run_unguarded(func, args, kwargs)

        param = missing[0]
        if name in ("data", "detach") and len(args) == 1:  # `state_dict` asks; the answer is guarded too
            alias = nn.Parameter(torch.empty(0, dtype=param.dtype, device=param.device), requires_grad=False)
            _hidden[alias] = _Hidden(_hidden[param].name, nn.Parameter, lambda: None)
            alias.__class__ = Placeholder
            return alias
        if name == "to" and run_unguarded(func, args, kwargs) is param:  # `model.to(engine.device)`
            return param
        if name == "data" and args[0] is args[1]:  # ... which then assigns the parameter to itself
            return None
        if name == "copy_" and args[0] is args[1]:  # `load_state_dict`, after our hook has done the work
            return param
        raise _refusal(param, name)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Placeholder for {_hidden[self].name!r}, which is sharded. See safe_get_full_fp32_param."

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        require(self, "deepcopy")
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise _refusal(self, "pickle")


def _placeholders(args: Any, kwargs: Any) -> list[Placeholder]:
    return [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Placeholder)]


def _refusal(param: Placeholder, operation: str) -> ReleasedParameterError:
    return ReleasedParameterError(
        f"`{operation}` needs the weights of {_hidden[param].name!r}, but ZeRO-3 keeps only a slice of them "
        "on each rank outside forward and backward. On every rank, read them with "
        "zl.safe_get_full_fp32_param(p), or use them inside `with zl.GatheredParameters([p]):`."
    )
