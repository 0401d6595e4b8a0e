"""The error for a config that cannot be used, and the suggestions that go into it."""

import difflib
from collections.abc import Iterable

# Wrong names that people often write, and the right ones. They differ too much to be found by spelling.
_COMMON_MISTAKES = {
    "zero": "zero_optimization",
    "zero_stage": "stage",
    "batch_size": "train_batch_size",
    "global_batch_size": "train_batch_size",
    "micro_batch_size": "train_micro_batch_size_per_gpu",
    "max_grad_norm": "gradient_clipping",
    "grad_clip": "gradient_clipping",
    "offload": "offload_optimizer",
    "learning_rate": "lr",
    "epsilon": "eps",
    "name": "type",
}


class ConfigError(ValueError):
    """A config is unreadable, contradicts itself, or asks for training that zmoe_lab does not do."""


def closest(word: str, known: Iterable[str]) -> str | None:
    """The known name that `word` is probably a misspelling of."""
    by_lower_case = {name.lower(): name for name in known}
    if (meant := _COMMON_MISTAKES.get(word.lower())) in by_lower_case:
        return meant
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.75)
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(name: str | None) -> str:
    return f'; did you mean "{name}"?' if name else ""
