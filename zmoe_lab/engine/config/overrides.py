"""Which of the optimizer's settings a config's schedule replaces with values of its own."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from zmoe_lab.engine.config import choices
from zmoe_lab.engine.config.display import show
from zmoe_lab.optim import SCHEDULERS

_LR, _BETAS = "optimizer.params.lr", "optimizer.params.betas"
_PARAMS = "scheduler.params."


def overridden(values: Mapping[str, Any], auto: str) -> Iterator[tuple[str, str]]:
    """Each such key, and why. A value equal to `auto` is still open.

    A schedule with none of the arguments below multiplies the optimizer's rate, and so honours it.
    """
    name = values.get("scheduler.type")
    if name is None:
        return
    arguments = inspect.signature(SCHEDULERS[name]).parameters

    def setting(argument: str) -> Any:
        value = values.get(_PARAMS + argument, auto)
        return arguments[argument].default if value == auto else value

    # An "auto" in warmup_max_lr becomes the optimizer's rate, and so does None.
    if _LR in values and "warmup_max_lr" in arguments and values.get(_PARAMS + "warmup_max_lr") != auto:
        peak = setting("warmup_max_lr")
        if peak is not None and not _is_among(values[_LR], peak):
            default = "" if _PARAMS + "warmup_max_lr" in values else " by default"
            yield (
                _LR,
                f"{name} overrides it: the rate rises to warmup_max_lr, which is {show(peak)}{default}, and "
                f"not to {show(values[_LR])}. Set {_PARAMS}warmup_max_lr to the rate that you want, or to "
                '"auto"',
            )
    if _LR in values and "cycle_max_lr" in arguments:
        ends = [values.get(_PARAMS + end, auto) for end in ("cycle_min_lr", "cycle_max_lr")]
        if auto not in ends and not any(_is_among(values[_LR], end) for end in ends):
            yield (
                _LR,
                f"{name} overrides it: the rate goes from cycle_min_lr, {show(ends[0])}, to cycle_max_lr, "
                f"{show(ends[1])}, and back. Set those to the rates that you want",
            )
    optimizer = values.get("optimizer.type")
    has_betas = optimizer and _BETAS in values and "betas" in choices.optimizer_arguments(optimizer)
    if has_betas and "cycle_momentum" in arguments and setting("cycle_momentum"):
        low, high = (show(setting(end)) for end in ("cycle_min_mom", "cycle_max_mom"))
        yield (
            _BETAS,
            f"{name} overrides it: the first beta moves between cycle_min_mom, {low}, and cycle_max_mom, "
            f"{high}, and the second becomes 0.99. Set {_PARAMS}cycle_momentum to false to keep your own",
        )


def _is_among(rate: object, rates: object) -> bool:
    """`rates` is one for all parameter groups, or one for each."""
    return rate in rates if isinstance(rates, list | tuple) else rate == rates
