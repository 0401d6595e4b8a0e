"""What learning rate the user set up or scheduled for each group, to compare with the one that is used."""

import gc
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Group = dict[str, Any]
_MOST_SEARCHES = 4  # each takes some tens of milliseconds


class ScheduleProbe:
    def __init__(self, optimizers: Sequence[Optimizer], scheduler: Any, search: bool) -> None:
        """`scheduler` is the engine's, if any. With `search`, always look for one of the loop's own."""
        self._optimizers, self._search = optimizers, search
        self._found: list[Any] = [] if scheduler is None else [scheduler]
        self._searches_left = _MOST_SEARCHES if scheduler is None else 0
        self._starts: dict[int, float] = {}  # where each scheduler was when it was found

    def read(self) -> dict[int, dict[str, Any]]:
        """Columns of `hyperparameters`, by `id` of each of the optimizer's groups."""
        rows = self._read_groups()
        # Every scheduler of torch's leaves `initial_lr` in the groups. If none that we know has set such a
        # group's rate, the loop may have made a new one.
        groups = (group for one in self._optimizers for group in one.param_groups if "initial_lr" in group)
        unexplained = any(rows[id(one)].get("scheduled_lr") != _number(one.get("lr")) for one in groups)
        if self._searches_left and (self._search or unexplained):
            self._search, self._searches_left, self._found = False, self._searches_left - 1, []
            self._found = _find_schedulers(self._optimizers)
            rows = self._read_groups()
        return rows

    def _read_groups(self) -> dict[int, dict[str, Any]]:
        return {
            id(group): {
                "configured_lr": _number(getattr(optimizer, "defaults", {}).get("lr")),
                "initial_lr": _number(group.get("initial_lr")),
                **self._describe(optimizer, number, group),
            }
            for optimizer in self._optimizers
            for number, group in enumerate(optimizer.param_groups)
        }

    def _describe(self, optimizer: Optimizer, number: int, group: Group) -> dict[str, Any]:
        rows = []
        for wrapper in self._found:
            scheduler = getattr(wrapper, "scheduler", wrapper)
            groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
            own = next((at for at, other in enumerate(groups) if other is group), None)
            position = _position(scheduler)
            # A scheduler of another optimizer counts only once it moves. Until then it may be a leftover.
            moves = position != self._starts.setdefault(id(scheduler), position)
            if own is None and not (moves and len(groups) == len(optimizer.param_groups)):
                continue
            rates, at = getattr(scheduler, "_last_lr", ()), number if own is None else own
            rows.append({
                "schedule": type(scheduler).__name__, "position": position, "stride": _stride(wrapper),
                "scheduled_lr": _number(rates[at]) if at < len(rates) else np.nan, "detached": own is None,
            })  # fmt: skip
        # Where several schedulers act on one optimizer, the last to step has set the rate.
        agrees = (row for row in rows if row["scheduled_lr"] == _number(group.get("lr")))
        return next(agrees, rows[0] if rows else {"schedule": "", "stride": -1, "detached": False})


def _find_schedulers(optimizers: Sequence[Optimizer]) -> list[Any]:
    """An optimizer does not know its schedulers, so look through all objects."""
    objects = gc.get_objects()
    kinds = {
        kind
        for kind in set(map(type, objects))
        if issubclass(kind, LRScheduler) or kind.__name__ == "AcceleratedScheduler"
    }
    params = {id(param) for one in optimizers for group in one.param_groups for param in group["params"]}

    def is_ours(candidate: Any) -> bool:
        optimizer = getattr(getattr(candidate, "scheduler", candidate), "optimizer", None)
        groups = getattr(optimizer, "param_groups", ())
        return any(id(param) in params for group in groups for param in group["params"])

    found = [one for one in objects if type(one) in kinds and is_ours(one)]
    parts = [part for one in found for part in getattr(one, "_schedulers", [getattr(one, "scheduler", None)])]
    return [one for one in found if all(one is not part for part in parts)]


def _position(scheduler: Any) -> float:
    """How many times it has been stepped."""
    if hasattr(scheduler, "last_batch_iteration"):  # DeepSpeed's schedules count from -1
        return _number(scheduler.last_batch_iteration) + 1
    if not hasattr(scheduler, "last_epoch") and getattr(scheduler, "_schedulers", None):
        return _position(scheduler._schedulers[0])
    return _number(getattr(scheduler, "last_epoch", None))


def _stride(wrapper: Any) -> int:
    """How far one update should move it. Accelerate steps a scheduler once for each rank."""
    per_rank = getattr(wrapper, "step_with_optimizer", False) and not getattr(wrapper, "split_batches", True)
    return torch.distributed.get_world_size() if per_rank and torch.distributed.is_initialized() else 1


def _number(value: Any) -> float:
    return float(value) if isinstance(value, int | float | np.number | torch.Tensor) else np.nan
