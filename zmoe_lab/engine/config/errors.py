"""The error for a config that cannot be used, and the suggestions that go into it."""

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """A config is unreadable, contradicts itself, or asks for training that zmoe_lab does not do."""


def closest(word: str, known: Iterable[str]) -> str | None:
    """The known name that `word` is probably a misspelling of."""
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.75)
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(name: str | None) -> str:
    return f'; did you mean "{name}"?' if name else ""
