"""What a check says, and the words that the checks share."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import pandas as pd

from zmoe_lab.tables.data import TraceData
from zmoe_lab.tables.words import count, name_ranks

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    check: str
    severity: Severity
    step: int  # the first one that shows it
    ranks: tuple[int, ...]
    message: str
    view: str = ""  # the function of `zl.views` that shows it best, if any does
    consequences: tuple["Finding", ...] = ()  # what other checks found that this one explains
    standalone: bool = field(default=False, repr=False)  # too regular to follow from another fault


class NotCheckedError(Exception):
    """The trace lacks this check's evidence. The argument says why."""


def need(trace: TraceData, *tables: str, otherwise: str) -> None:
    """Give up on a check unless these tables have rows."""
    for name in tables:
        if trace.tables[name].empty:
            raise NotCheckedError(trace.info.lacks.get(name, otherwise))


def need_all_ranks(trace: TraceData) -> None:
    if missing := sorted(set(range(trace.info.world_size or 0)) - set(trace.info.ranks)):
        raise NotCheckedError(f"It needs every rank, and the trace lacks {name_ranks(missing)}.")


def vanished_ranks(trace: TraceData) -> list[int]:
    """In a run that broke, those whose process died or was stopped before it could write its last step."""
    broke = (trace.endings["how"] != "stopped").any()
    wrote = trace.endings.loc[trace.endings["how"] != "suspended", "rank"]
    return sorted(set(trace.info.ranks) - set(wrote)) if broke else []


def need_last_step(trace: TraceData) -> None:
    if vanished := vanished_ranks(trace):
        raise NotCheckedError(f"The step in which the run broke was lost with {name_ranks(vanished)}.")


def need_peers(trace: TraceData) -> None:
    if len(trace.info.ranks) < 2:
        raise NotCheckedError("The trace holds one rank, so there is nothing to compare it with.")


def ranks_of(rows: pd.DataFrame) -> tuple[int, ...]:
    return tuple(sorted(map(int, rows["rank"].unique())))


def first_step(rows: pd.DataFrame) -> tuple[int, pd.DataFrame]:
    """The earliest step of these rows, and its rows."""
    step = int(rows["step"].min())
    return step, rows[rows["step"] == step]


def name_some(names: Iterable[str]) -> str:
    """For example "a.weight, a.bias and 7 more"."""
    unique = list(dict.fromkeys(names))
    if len(unique) > 3:
        return f"{unique[0]}, {unique[1]} and {len(unique) - 2} more"
    return " and ".join(filter(None, [", ".join(unique[:-1]), *unique[-1:]]))


def again(rows: pd.DataFrame) -> str:
    """A sentence on the later steps that show the same, if there are any."""
    later = rows["step"].nunique() - 1
    return f" It shows in {count(later, 'later step')} too." if later else ""
