"""DeepSpeed's learning-rate schedules, with its argument names and the same rate at every step.

Its counter, `last_batch_iteration`, starts at -1 and goes up after each optimizer step. A warm-up's
first two steps, at -1 and 0, therefore both run at the lowest rate, which is 0 unless it is set.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

PerGroup = float | Sequence[float]  # one value for all parameter groups, or one for each


class Schedule:
    """Sets each group's rate from the counter alone, so only the counter needs saving."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        self.optimizer = optimizer
        self.step(last_batch_iteration)

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        return self.get_lr()

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration: int = last_batch_iteration
        set_rates(self.optimizer, self.get_lr())

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step(int(state["last_batch_iteration"]))


class WarmupLR(Schedule):
    """Rises to `warmup_max_lr` (the optimizer's own rate if None) and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        if warmup_type not in ("log", "linear"):
            raise ValueError(f"warmup_type must be 'log' or 'linear', not {warmup_type!r}")
        _check_at_least(1, warmup_num_steps=warmup_num_steps)
        if warmup_max_lr is None:
            warmup_max_lr = _rates(optimizer)
        self.lows = _per_group(optimizer, warmup_min_lr, "warmup_min_lr")
        self.highs = _per_group(optimizer, warmup_max_lr, "warmup_max_lr")
        self.warmup_steps = max(2, warmup_num_steps)  # log(1) would divide by zero
        self.warmup_type = warmup_type
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        step = max(0, self.last_batch_iteration)
        if step >= self.warmup_steps:
            return self._after_warmup(step)
        if self.warmup_type == "linear":
            return _between(self.lows, self.highs, step / self.warmup_steps)
        return _between(self.lows, self.highs, math.log(step + 1, self.warmup_steps))

    def _after_warmup(self, step: int) -> list[float]:
        return list(self.highs)


class WarmupDecayLR(WarmupLR):
    """Warms up, then falls in a straight line to `warmup_min_lr` at `total_num_steps`."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_steps = total_num_steps
        super().__init__(
            optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration
        )

    def _after_warmup(self, step: int) -> list[float]:
        left = max(0, self.total_steps - step) / max(1, self.total_steps - self.warmup_steps)
        return _between(self.lows, self.highs, left)


class WarmupCosineLR(WarmupLR):
    """Warms up to the optimizer's own rate, then follows half a cosine down to `cos_min_ratio` of it."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_steps = total_num_steps
        self.ends = [lr * cos_min_ratio for lr in _rates(optimizer)]
        lows = [lr * warmup_min_ratio for lr in _rates(optimizer)]
        super().__init__(optimizer, lows, None, warmup_num_steps, warmup_type, last_batch_iteration)

    def get_lr(self) -> list[float]:
        # DeepSpeed takes the very first step at 0, whatever warmup_min_ratio says.
        return [0.0] * len(self.highs) if self.last_batch_iteration < 0 else super().get_lr()

    def _after_warmup(self, step: int) -> list[float]:
        done = min(1, (step + 1 - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps))
        return _between(self.ends, self.highs, (1 + math.cos(math.pi * done)) / 2)


class OneCycle(Schedule):
    """The rate goes up and down once while Adam's beta1 goes down and up. After that, the rate decays."""

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        _check_at_least(1, cycle_first_step_size=cycle_first_step_size)
        _check_at_least(0, cycle_second_step_size=cycle_second_step_size, decay_step_size=decay_step_size)
        self.lows = _per_group(optimizer, cycle_min_lr, "cycle_min_lr")
        self.highs = _per_group(optimizer, cycle_max_lr, "cycle_max_lr")
        self.low_momenta = _per_group(optimizer, cycle_min_mom, "cycle_min_mom")
        self.high_momenta = _per_group(optimizer, cycle_max_mom, "cycle_max_mom")
        self.cycle_momentum = cycle_momentum and "betas" in optimizer.defaults
        self.steps_up, self.stairs_up = cycle_first_step_size, cycle_first_stair_count
        self.steps_down = self.steps_up if cycle_second_step_size is None else cycle_second_step_size
        self.stairs_down = self.stairs_up if cycle_second_stair_count is None else cycle_second_stair_count
        self.decay_steps, self.lr_decay, self.momentum_decay = decay_step_size, decay_lr_rate, decay_mom_rate
        super().__init__(optimizer, last_batch_iteration)

    def _position(self) -> tuple[float, float]:
        """The height in the cycle, from 0 to 1, and the number of decay intervals since it ended."""
        step = self.last_batch_iteration + 1
        left = self.steps_up + self.steps_down - step
        if left <= 0:
            return 0.0, -left / self.decay_steps if self.decay_steps else 0.0
        if step <= self.steps_up:
            return _climb(step, self.steps_up, self.stairs_up), 0.0
        return _climb(left, self.steps_down, self.stairs_down), 0.0

    def get_lr(self) -> list[float]:
        height, intervals = self._position()
        return [lr / (1 + self.lr_decay * intervals) for lr in _between(self.lows, self.highs, height)]

    def step(self, last_batch_iteration: int | None = None) -> None:
        super().step(last_batch_iteration)
        if not self.cycle_momentum:
            return
        height, intervals = self._position()
        if self.last_batch_iteration < 0:
            height = 1.0  # DeepSpeed takes the very first step at the lowest momentum
        momenta = _between(self.high_momenta, self.low_momenta, height)
        for group, beta1 in zip(self.optimizer.param_groups, momenta, strict=True):
            # As in DeepSpeed, beta2 becomes 0.99, whatever the optimizer had.
            group["betas"] = (beta1 * (1 + self.momentum_decay * intervals), 0.99)


# Every schedule that a config can name. Of torch's, these are the ones whose arguments are plain
# numbers and whose `step` takes none.
SCHEDULERS: dict[str, Callable[..., Any]] = {
    schedule.__name__: schedule
    for schedule in (
        WarmupLR,
        WarmupDecayLR,
        WarmupCosineLR,
        OneCycle,
        lr_scheduler.ConstantLR,
        lr_scheduler.CosineAnnealingLR,
        lr_scheduler.CosineAnnealingWarmRestarts,
        lr_scheduler.ExponentialLR,
        lr_scheduler.LinearLR,
        lr_scheduler.PolynomialLR,
        lr_scheduler.StepLR,
    )
}


def build_scheduler(name: str, optimizer: Optimizer, params: Mapping[str, Any]) -> Any:
    """Builds the named schedule, which sets the rate for the first step at once."""
    if name not in SCHEDULERS:
        raise ValueError(f"Unknown scheduler {name!r}; choose from {', '.join(SCHEDULERS)}")
    return SCHEDULERS[name](optimizer, **params)


def set_rates(optimizer: Optimizer, rates: Sequence[float | Tensor]) -> None:
    """A rate that is a tensor is changed in place: a compiled or captured step reads that very tensor."""
    filled: dict[Tensor, float] = {}
    for group, lr in zip(optimizer.param_groups, map(float, rates), strict=True):
        if not isinstance(group["lr"], Tensor):
            group["lr"] = lr
        elif filled.setdefault(group["lr"], lr) == lr:
            group["lr"].fill_(lr)
        else:  # groups share the optimizer's default tensor, which cannot hold two rates
            group["lr"] = torch.full_like(group["lr"], lr)


def _check_at_least(least: int, **settings: int | None) -> None:
    for name, value in settings.items():
        if value is not None and value < least:
            raise ValueError(f"{name} must be {least} or more, not {value}")


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def _per_group(optimizer: Optimizer, value: PerGroup, name: str) -> list[float]:
    groups = len(optimizer.param_groups)
    values = list(value) if isinstance(value, Sequence) else [value] * groups
    if len(values) != groups:
        raise ValueError(f"{name} has {len(values)} values, but the optimizer has {groups} parameter groups")
    return values


def _between(starts: list[float], ends: list[float], fraction: float) -> list[float]:
    return [start + (end - start) * fraction for start, end in zip(starts, ends, strict=True)]


def _climb(step: int, steps: int, stairs: int) -> float:
    """The height after `step` of `steps`, on a ramp or on a number of stairs."""
    return step * stairs // steps / stairs if stairs else step / steps
