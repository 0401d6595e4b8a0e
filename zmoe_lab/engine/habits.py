"""Lines from a plain PyTorch loop that would do nothing under ZeRO, and say nothing.

The engine takes each gradient out of `param.grad`, so `optimizer.step()` finds nothing to apply,
`clip_grad_norm_` nothing to clip and `zero_grad()` nothing to clear. A write through `param.data` leaves
no sign for the master weights. torch has hooks for few of these, so the first engine wraps the rest.
The wrappers change nothing for a parameter that no engine holds.
"""

import warnings
from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from zmoe_lab.device.observer import observer
from zmoe_lab.zero import writes
from zmoe_lab.zero.changes import START_AGAIN
from zmoe_lab.zero.model import ShardedModel
from zmoe_lab.zero.owners import owner_of
from zmoe_lab.zero.shard import Shard

_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad
_CLIP = clip_grad._clip_grads_with_norm_


class LoopGuard:
    """What the wrappers need to know of one engine."""

    def __init__(self, model: ShardedModel, clipping: float, discard_window: Callable[[], None]) -> None:
        self.model, self.clipping, self.discard_window = model, clipping, discard_window
        _guards.add(self)
        _wrap_torch()

    def trained(self, tensors: Iterable[Tensor]) -> list[Shard]:
        """The shards that have a gradient, among these parameters or masters."""
        given = set(map(id, tensors))
        return [s for s in self.model.with_gradient if id(s.param) in given or id(s.master) in given]


_guards: WeakSet[LoopGuard] = WeakSet()


def _awaiting_step() -> list[LoopGuard]:
    return [guard for guard in _guards if guard.model.awaits_step]


def _awaiting_shard(param: Tensor) -> Shard | None:
    if (model := owner_of(param)) is not None and model.awaits_step:
        return shard if (shard := model.shard_of[id(param)]) in model.with_gradient else None
    return None


def _parameters_of(holder: nn.Module | Optimizer) -> Iterable[Tensor]:
    if isinstance(holder, nn.Module):
        return holder.parameters()
    return (param for group in holder.param_groups for param in group["params"])


class _Data:
    """`Tensor.data`, for all tensors, so that a view such as `weight[0].data` counts its writes too."""

    def __get__(self, tensor: Tensor | None, cls: type | None = None) -> Any:
        if tensor is None:  # torch and its subclasses recognise the attribute by the original
            return _DATA
        data = _DATA.__get__(tensor)
        return writes.counted(data) if type(data) is Tensor else data

    def __set__(self, tensor: Tensor, value: Tensor) -> None:
        _DATA.__set__(tensor, value)


def _get_grad(param: nn.Parameter) -> Tensor | None:
    if _awaiting_shard(param) is not None:
        warnings.warn(
            "param.grad is None under ZeRO, although backward has produced a gradient. Read it with "
            "zl.safe_get_full_grad(param), and change it with zl.safe_set_full_grad(param, value).",
            stacklevel=2,
        )
    return _GRAD.__get__(param)


def _set_grad(param: nn.Parameter, value: Tensor | None) -> None:
    if (shard := _awaiting_shard(param)) is not None:
        raise RuntimeError(
            f"The engine holds the gradient of {shard.name}, so assigning `.grad` would not change it. Use "
            "zl.safe_set_full_grad(param, value), or engine.zero_grad() to drop all gradients."
        )
    _GRAD.__set__(param, value)


def _on_optimizer_step(optimizer: Optimizer, *_: object) -> None:
    for guard in _guards:
        model = guard.model
        if model.updater is None or model.dissolved:
            continue
        if optimizer is model.updater.optimizer:
            if model.awaits_step:
                raise RuntimeError(
                    "Call engine.step(), not optimizer.step(): only the engine has the reduced gradients."
                )
            return
        for param in _parameters_of(optimizer):
            if owner_of(param) is model and param.requires_grad and _GRAD.__get__(param) is None:
                raise RuntimeError(
                    f"This {type(optimizer).__name__} would never see a gradient for "
                    f"{model.shard_of[id(param)].name}: engine.step() gives them only to the optimizer that "
                    f"initialize got. Put all parameters into that one, or {START_AGAIN}."
                )


def _before_zero_grad(holder: nn.Module | Optimizer, *_: object, **__: object) -> None:
    for guard in _awaiting_step():
        if len(cleared := guard.trained(_parameters_of(holder))) == len(guard.model.with_gradient):
            guard.discard_window()
        elif cleared:
            raise RuntimeError(
                f"zero_grad() cannot drop the gradient of {cleared[0].name} and keep the rest of the "
                "model's. Use zl.safe_set_full_grad(param, zeros), or engine.zero_grad() to drop them all."
            )


def _clip_grads_with_norm_(parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> None:
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for guard in _awaiting_step():
        if not guard.trained(parameters):
            continue
        advice = "Remove the call: engine.get_global_grad_norm() gives the norm"
        if not (0 < guard.clipping <= max_norm or max_norm == torch.inf):
            raise RuntimeError(
                f"clip_grad_norm_ finds no gradients under ZeRO, and would clip nothing. {advice}, and "
                f'"gradient_clipping": {max_norm} in the config clips.'
            )
        warnings.warn(
            f"clip_grad_norm_ finds no gradients under ZeRO, and returns 0. {advice}.", stacklevel=4
        )
    _CLIP(parameters, max_norm, *args, **kwargs)


def _before_grouping(tensor_lists: list[list[Tensor]], *_: object, **__: object) -> None:
    if _awaiting_step() and not any(tensor_lists):  # torch would fail on its own, with an internal error
        raise RuntimeError(
            "clip_grad_value_ finds no gradients under ZeRO. On every rank, use "
            "zl.safe_set_full_grad(p, zl.safe_get_full_grad(p).clamp(-limit, limit))."
        )


def _call_first(check: Callable[..., None], owner: object, name: str) -> None:
    function = getattr(owner, name)

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return function(*args, **kwargs)

    setattr(owner, name, checked)


@cache
def _wrap_torch() -> None:
    tensor: Any = Tensor
    parameter: Any = nn.Parameter
    tensor.data = _Data()
    observer.on_collective_write = writes.count_collective
    parameter.grad = property(_get_grad, _set_grad, partial(_set_grad, value=None))
    register_optimizer_step_pre_hook(_on_optimizer_step)
    register_optimizer_step_post_hook(_on_optimizer_step)  # a closure runs backward inside the step
    _call_first(_before_zero_grad, nn.Module, "zero_grad")
    _call_first(_before_zero_grad, Optimizer, "zero_grad")
    # A script may have imported the two clipping functions already, so we wrap the helpers that they call.
    _call_first(_before_grouping, clip_grad, "_group_tensors_by_device_and_dtype")
    clipping: Any = clip_grad
    clipping._clip_grads_with_norm_ = nn.utils.clip_grads_with_norm_ = _clip_grads_with_norm_
