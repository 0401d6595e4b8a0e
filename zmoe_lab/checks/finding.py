"""What a check reports, and helpers for saying where and when it happened."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import pandas as pd

from zmoe_lab.tables.words import count

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    check: str
    severity: Severity
    step: int  # the first one that shows it
    ranks: tuple[int, ...]
    message: str
    view: str = ""  # the function of `zl.views` that shows it best, if any does
    consequences: tuple["Finding", ...] = ()  # findings of other checks that follow from this one
    standalone: bool = field(default=False, repr=False)  # never listed as another finding's consequence
    minor: bool = field(default=False, repr=False)  # listed after the others of its severity


Findings = Iterator[Finding]  # what a check yields


def ranks_of(rows: pd.DataFrame) -> tuple[int, ...]:
    return tuple(sorted(map(int, rows["rank"].unique())))


def step_of(rows: pd.DataFrame) -> int:
    """The first step in which these rows lie."""
    return int(rows["step"].min())


def earliest(rows: pd.DataFrame) -> pd.DataFrame:
    """Those of these rows that lie in their first step."""
    return rows[rows["step"] == step_of(rows)]


def finding_at(rows: pd.DataFrame, check: str, severity: Severity, message: str, view: str = "") -> Finding:
    """A finding at the first step of the rows that show it, and on their ranks."""
    return Finding(check, severity, step_of(rows), ranks_of(rows), message, view)


def name_some(names: Iterable[str], most: int = 3) -> str:
    """For example "a.weight, a.bias and 7 more"."""
    unique = list(dict.fromkeys(names))
    if len(unique) > most:
        return f"{', '.join(unique[: most - 1])} and {len(unique) - most + 1} more"
    return " and ".join(filter(None, [", ".join(unique[:-1]), *unique[-1:]]))


def recurrence(rows: pd.DataFrame) -> str:
    """A sentence that counts the steps after the first in which the fault shows, or "" if there are none."""
    later = rows["step"].nunique() - 1
    return f" It shows in {count(later, 'later step')} too." if later else ""
