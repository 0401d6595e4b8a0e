"""Notice mistakes in the user's training loop, and say what to do instead.

The engine calls a `LoopGuard` around each of its own methods. Changes to the model itself are the business
of `zero/consistency/changes.py`, and habits from plain PyTorch that of `patches.py`.
"""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zmoe_lab.engine.state import EngineState
from zmoe_lab.zero.consistency.edits import START_AGAIN
from zmoe_lab.zero.core import precision

_guards: WeakSet["LoopGuard"] = WeakSet()


class LoopGuard:
    def __init__(self, engine: EngineState) -> None:
        self.engine, self.changes = engine, engine.zero.changes
        self._scheduler_left_at: tuple[object, int, Any] | None = None  # with the step and its `last_epoch`
        self.reset()
        _guards.add(self)

    def reset(self) -> None:
        self.awaits_step = False  # backward has ended, and `step` has not begun
        self._backward_passes = 0  # since the last `step`

    def autocast(self) -> AbstractContextManager[Any]:
        """The config's autocast, or else the caller's own, with a warning."""
        settings, device_type = self.engine.settings, self.engine.device.type
        dtype = settings.autocast_dtype
        if dtype is None and torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
            name = str(dtype).removeprefix("torch.")
            unscaled = dtype == torch.float16 and settings.dtype != dtype and torch.is_grad_enabled()
            warnings.warn(
                "The engine runs inside your torch.autocast, which DeepSpeed would turn off. "
                + "With no loss scale, small fp16 gradients round to zero. " * unscaled
                + f'Put "torch_autocast": {{"enabled": true, "dtype": "{name}"}} into the config instead.',
                stacklevel=5,  # past this function, `forward` and two of nn.Module's
            )
        # Autocast's cache would keep a full copy of every weight alive, which defeats stage 3.
        return nullcontext() if dtype is None else torch.autocast(device_type, dtype, cache_enabled=False)

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """torch reports only that two tensors differ in type or device. Add why they might."""
        try:
            yield
        except RuntimeError as error:
            module, dtype = self.engine.module, self.engine.settings.dtype
            try:
                self.changes.check_model(module)
            except RuntimeError as cause:
                error.add_note(str(cause))
            if "type" in str(error).lower() and (wider := precision.wider_buffers(module, dtype)):
                error.add_note(
                    f"Buffers such as {wider[0]} keep their type while the parameters are {dtype}. Cast "
                    'them where they are used, or all at once with "data_types": {"buffer_dtype": ...} in '
                    "the config."
                )
            raise

    def check_optimizer(self) -> None:
        if self.engine.optimizer is None:
            raise RuntimeError(
                'This engine cannot train: pass an optimizer to initialize, or add "optimizer" to the config.'
            )
        self.changes.check_optimizer(self.engine.optimizer)

    def before_backward(self, loss: object) -> None:
        self.check_optimizer()
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise ValueError(
                "engine.backward needs a one-element loss tensor, computed with gradients enabled."
            )
        self.changes.check_model(self.engine)
        self.awaits_step = False

    def after_backward(self, engine_counts: bool) -> None:
        """`engine_counts` is false where the user averages the micro-batches, or says when a window ends."""
        self.awaits_step = True
        if engine_counts:
            self._backward_passes += 1

    def after_micro_batch(self) -> None:
        """A plain PyTorch loop calls `step` once a window, which the engine takes for one micro-batch."""
        if self._backward_passes == self.engine.settings.accumulation_steps:
            warnings.warn(
                f"engine.step() came after {self._backward_passes} backward passes, and counts them as one "
                "micro-batch. The engine does the accumulating: call engine.step() after every micro-batch.",
                stacklevel=3,
            )
        self.reset()

    def before_update(self, lr_kwargs: dict[str, Any]) -> Callable[[], None]:
        """Raise now what would go wrong after the update. Returns the call that steps the scheduler."""
        if not self.engine.zero.reducer.is_reduced:
            raise RuntimeError(
                "engine.step() has no reduced gradient to apply: call engine.backward(loss) before each "
                "step, and make a window's last call outside no_sync()."
            )
        self.changes.check_before_update()
        scheduler = self.engine.lr_scheduler
        can_step = scheduler is not None and self._check_scheduler(scheduler, lr_kwargs)
        self.awaits_step = False
        return partial(self._step_scheduler, scheduler, lr_kwargs) if can_step else lambda: None

    def _check_scheduler(self, scheduler: Any, lr_kwargs: dict[str, Any]) -> bool:
        """Whether the engine can step it. ReduceLROnPlateau, for one, needs a metric."""
        name = type(scheduler).__name__
        try:
            inspect.signature(scheduler.step).bind(**lr_kwargs)
        except TypeError as error:
            if lr_kwargs:
                raise TypeError(f"lr_kwargs do not suit {name}.step: {error}.") from None
            warnings.warn(
                f"The engine leaves {name} to you, because its step() is {error}. Call it yourself, as in "
                "PyTorch, or pass that argument in engine.step(lr_kwargs={...}).",
                stacklevel=4,
            )
            return False
        left, epoch = self._scheduler_left_at, getattr(scheduler, "last_epoch", None)
        if left and left[:2] == (scheduler, self.engine.global_steps) and left[2] != epoch:
            warnings.warn(
                f"Your loop moved {name}, and the engine steps it too, after every update. Remove your "
                "scheduler.step(), or keep the scheduler out of initialize and the config.",
                stacklevel=4,
            )
        return True

    def _step_scheduler(self, scheduler: Any, lr_kwargs: dict[str, Any]) -> None:
        scheduler.step(**lr_kwargs)
        self._scheduler_left_at = (
            scheduler,
            self.engine.global_steps + 1,
            getattr(scheduler, "last_epoch", None),
        )


def awaiting_step() -> list[EngineState]:
    """The engines that are between `backward` and `step`."""
    return [guard.engine for guard in _guards if guard.awaits_step and not guard.changes.taken_over]


def parameters_of(holder: nn.Module | Optimizer) -> Iterable[Tensor]:
    if isinstance(holder, nn.Module):
        return holder.parameters()
    return (param for group in holder.param_groups for param in group["params"])


def on_optimizer_step(optimizer: Optimizer, *_: object) -> None:
    """torch calls this for every optimizer. One that the user steps would find no gradients to apply."""
    for guard in _guards:
        model = guard.engine.zero
        if model.updater is None or guard.changes.taken_over:
            continue
        if optimizer is model.updater.optimizer:
            if guard.awaits_step:
                raise RuntimeError(
                    "Call engine.step(), not optimizer.step(): only the engine has the reduced gradients."
                )
            return
        for param in parameters_of(optimizer):
            if (shard := model.shard_of.get(id(param))) and param.requires_grad and param._grad is None:
                raise RuntimeError(
                    f"This {type(optimizer).__name__} would never see a gradient for {shard.name}: "
                    "engine.step() gives them only to the optimizer that initialize got. Put all parameters "
                    f"into that one, or {START_AGAIN}."
                )
