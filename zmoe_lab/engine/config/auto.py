"""What "auto" becomes: the caller's value, or else what Hugging Face's Trainer would put there."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from zmoe_lab.engine.config.keys import STAGE, ZERO


class Resolution(NamedTuple):
    value: Any  # None leaves the default
    why: str


FROM_TRAINER = "the default of Hugging Face's Trainer"

_TRAINER_DEFAULTS = {
    "gradient_clipping": 1.0,
    "fp16.enabled": False,
    "bf16.enabled": False,
    "optimizer.params.lr": 5e-5,
    "optimizer.params.betas": (0.9, 0.999),
    "optimizer.params.eps": 1e-8,
    "optimizer.params.weight_decay": 0.0,
    "scheduler.params.warmup_min_lr": 0.0,
    "scheduler.params.warmup_num_steps": 1,
}

# Each is factor × hidden size ** power: (factor, power, the formula in words).
_FROM_HIDDEN_SIZE = {
    ZERO + "reduce_bucket_size": (1, 2, "hidden size²"),
    ZERO + "stage3_prefetch_bucket_size": (0.9, 2, "0.9 × hidden size²"),
    ZERO + "stage3_param_persistence_threshold": (10, 1, "10 × hidden size"),
}


def choose(key: str, known: Mapping[str, Any], hidden_size: int | None) -> Resolution:
    """A value for a key that the caller gave none for. `known` holds the values settled so far."""
    if key in _TRAINER_DEFAULTS:
        return Resolution(_TRAINER_DEFAULTS[key], FROM_TRAINER)
    if key in _FROM_HIDDEN_SIZE:
        if not hidden_size:
            return Resolution(None, "the model's hidden size is not known, so the default applies")
        factor, power, formula = _FROM_HIDDEN_SIZE[key]
        return Resolution(int(factor * hidden_size**power), f"{formula}, with hidden size {hidden_size}")
    if key == "scheduler.params.warmup_max_lr":
        return Resolution(known.get("optimizer.params.lr"), "the optimizer's learning rate")
    return Resolution(0 if key == STAGE else None, "nothing was given, so the default applies")
