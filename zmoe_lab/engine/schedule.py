"""Step the learning-rate scheduler once per update, and notice a loop that has other plans for it."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any


class SchedulerStepper:
    def __init__(self) -> None:
        self._left_at: tuple[object, int, Any] | None = None  # the scheduler, the step and its `last_epoch`

    def prepare(self, scheduler: Any, step: int, arguments: dict[str, Any]) -> Callable[[], None]:
        """The call to make after the update. Whatever would go wrong with it goes wrong now, before."""
        if scheduler is None:
            return lambda: None
        name = type(scheduler).__name__
        try:
            inspect.signature(scheduler.step).bind(**arguments)
        except TypeError as error:
            if arguments:
                raise TypeError(f"lr_kwargs do not suit {name}.step: {error}.") from None
            warnings.warn(
                f"The engine leaves {name} to you, because its step() is {error}. Call it yourself, as in "
                "PyTorch, or pass that argument in engine.step(lr_kwargs={...}).",
                stacklevel=3,
            )
            return lambda: None
        left = self._left_at
        if left and left[:2] == (scheduler, step) and left[2] != getattr(scheduler, "last_epoch", None):
            warnings.warn(
                f"Your loop moved {name}, and the engine steps it too, after every update. Remove your "
                "scheduler.step(), or keep the scheduler out of initialize and the config.",
                stacklevel=3,
            )
        return partial(self._step, scheduler, step, arguments)

    def _step(self, scheduler: Any, step: int, arguments: dict[str, Any]) -> None:
        scheduler.step(**arguments)
        self._left_at = scheduler, step + 1, getattr(scheduler, "last_epoch", None)
