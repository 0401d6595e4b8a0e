"""The rule that ties the batch sizes together: train batch = micro-batch × accumulation steps × ranks."""

from collections.abc import Mapping
from typing import Any

from zmoe_lab.engine.config.auto import FROM_TRAINER, Resolution
from zmoe_lab.engine.config.errors import ConfigError
from zmoe_lab.engine.config.keys import ACCUMULATION, MICRO_BATCH, TRAIN_BATCH

BATCH_KEYS = (TRAIN_BATCH, MICRO_BATCH, ACCUMULATION)


def complete_batch(known: Mapping[str, Any], ranks: int) -> dict[str, Resolution]:
    """Works out whichever of the three sizes `known` lacks."""
    total, micro, steps = (known.get(key) for key in BATCH_KEYS)
    given = {key: known[key] for key in (MICRO_BATCH, ACCUMULATION) if key in known}
    unit = (micro or 1) * (steps or 1) * ranks  # the train batch must be a multiple of this
    if total is not None and (total != unit if micro and steps else total % unit):
        raise ConfigError(_disagreement(total, given, unit, ranks))

    found = {}
    if micro is None and total is None:
        micro = 8
        found[MICRO_BATCH] = Resolution(micro, FROM_TRAINER)
    if steps is None and micro and total:
        steps = total // unit
        why = f"{total} per step ÷ ({micro} per micro-batch × {_ranks(ranks)})"
        found[ACCUMULATION] = Resolution(steps, why)
    elif steps is None:
        steps = 1
        found[ACCUMULATION] = Resolution(steps, "nothing asks for accumulation")
    if micro is None:
        why = f"{total} per step ÷ ({steps} accumulated × {_ranks(ranks)})"
        found[MICRO_BATCH] = Resolution(known[TRAIN_BATCH] // unit, why)
    elif total is None:
        why = f"{micro} per micro-batch × {steps} accumulated × {_ranks(ranks)}"
        found[TRAIN_BATCH] = Resolution(micro * steps * ranks, why)
    return found


def _disagreement(total: int, given: dict[str, int], unit: int, ranks: int) -> str:
    product = " × ".join([*(f"{key} ({value})" for key, value in given.items()), _ranks(ranks)])
    if len(given) < 2:
        nearest = max(1, round(total / unit)) * unit
        return f"{TRAIN_BATCH} ({total}) must be a multiple of {product}. Set {TRAIN_BATCH} to {nearest}."
    fix = f"Set {TRAIN_BATCH} to {unit}"
    steps, left_over = divmod(total, given[MICRO_BATCH] * ranks)
    if not left_over:
        fix += f", or {ACCUMULATION} to {steps}"
    return f"{TRAIN_BATCH} ({total}) must equal {product}. {fix}."


def _ranks(count: int) -> str:
    return "1 rank" if count == 1 else f"{count} ranks"
