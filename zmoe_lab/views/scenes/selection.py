"""Which step and rank a view shows, and what it says when there is nothing to show."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial, wraps
from types import ModuleType
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd

from zmoe_lab.checks import Finding, Report, diagnose
from zmoe_lab.checks.requirements import NotCheckedError
from zmoe_lab.tables.data import RunInfo, TraceData
from zmoe_lab.tables.evidence import Evidence
from zmoe_lab.tables.words import count
from zmoe_lab.views.scenes.columns import Columns
from zmoe_lab.views.scenes.scene import Panel, Scene

Function = TypeVar("Function", bound=Callable[..., Any])

_SOURCES = {
    "deepspeed": "DeepSpeed {}",
    "profiler": "PyTorch profile",
    "pytorch": "PyTorch",
    "ddp": "DDP",
    "fsdp2": "FSDP2",
}


class ViewSource:
    """A trace, and what the views have worked out from it so far."""

    def __init__(self, shown: Any, name: str = "") -> None:
        """`shown` is a trace or a `Run`."""
        trace = shown if isinstance(shown, TraceData) else getattr(shown, "trace", shown)
        if trace is None:
            raise TypeError("There is no trace to show. Wrap the training loop in `with zl.trace(engine):`.")
        if not isinstance(trace, TraceData):
            raise TypeError(f"A view takes a trace, such as `run.trace`, not a {type(shown).__name__}.")
        self.trace, self.name = trace, name
        self.gives_verdicts = True  # or else the views show the evidence, and no finding or headline
        self.caches: dict[object, Callable[..., Any]] = {}

    @cached_property
    def steps(self) -> list[int]:
        """The steps that began. What follows the last one, or lies outside all (step -1), is no step."""
        trace = self.trace
        drawn = (table for name, table in trace.tables.items() if name != "endings")
        steps = _found([trace.steps, trace.phases] if len(trace.steps) else drawn, "step")
        return [step for step in steps if step >= 0] or steps

    @cached_property
    def ranks(self) -> list[int]:
        return sorted(self.trace.info.ranks) or _found(self.trace.tables.values(), "rank")

    @cached_property
    def last_step(self) -> int:
        """The last finished step: evaluation after training leaves rows in a step that never ends."""
        finished = self.trace.steps.step[~self.trace.steps.unfinished]
        return int(finished.max()) if len(finished) else max(self.steps, default=0)

    @cached_property
    def evidence(self) -> Evidence:
        return Evidence(self.trace)

    @cached_property
    def description(self) -> str:
        """The run in a few words."""
        info = self.trace.info
        held, world = len(self.ranks), info.world_size or 0
        source = _SOURCES.get(info.source, "").format(info.source_version)
        parts = [
            source,
            (f"{held} of {world} ranks" if held < world else count(held, "rank")) if held else "",
            sharding_of(info) if info.stage is not None and sharding_of(info) != source else "",
            f"ep={info.ep_size}" if info.ep_size else "",
            "offload" if info.offload_optimizer else "",
            info.dtype.removeprefix("torch."),
        ]
        return ", ".join(filter(None, parts))

    @property
    def clock(self) -> str:
        """The word to put before "time" or a unit of time."""
        return "modelled" if self.trace.info.clock == "modelled" else "measured"

    def select(self, step: int | None, rank: int | None) -> "Selection":
        """By default, the last finished step and the first rank."""
        step = choose("step", step, self.steps, self.last_step)
        return Selection(self, step, choose("rank", rank, self.ranks, min(self.ranks, default=0)))

    def nearest(self, step: int, rank: int) -> "Selection":
        """For a step or rank that was chosen in another run, or that this one has since dropped."""
        step = step if step in self.steps else min(self.steps, key=lambda mine: abs(mine - step), default=0)
        return Selection(self, step, rank if rank in self.ranks else min(self.ranks, default=0))


def sources_of(shown: Any) -> list[ViewSource]:
    """One source for a trace or a `Run`, and two for the result of a case."""
    if hasattr(shown, "broken") and hasattr(shown, "fixed"):
        return [ViewSource(shown.broken, "Broken"), ViewSource(shown.fixed, "Fixed")]
    return [ViewSource(shown)]


def once(function: Function) -> Function:
    """Remember the latest results of `function(source, ...)`, for as long as that source lives.

    Many steps and ranks share a panel, such as a curve over all steps. It is then built and stored once.
    """

    @wraps(function)
    def remembered(source: ViewSource, *arguments: Any) -> Any:
        if function not in source.caches:
            source.caches[function] = lru_cache(maxsize=64 + len(source.ranks))(partial(function, source))
        return source.caches[function](*arguments)

    return cast(Function, remembered)


@once
def report_of(source: ViewSource) -> Report:
    return diagnose(source.trace)


@once
def findings_of(source: ViewSource, check: ModuleType) -> list[Finding]:
    """One check's findings. Where a check gives the verdict, the picture and `diagnose` agree."""
    try:
        return list(check.check(source.evidence))
    except NotCheckedError:
        return []


@once
def whole(source: ViewSource, table: str) -> Columns:
    return Columns.of(source.trace.tables[table])


@once
def rows_at(source: ViewSource, table: str, step: int, rank: int | None = None) -> Columns:
    """A table's rows in one step, on one rank or on all."""
    if rank is None:
        return whole(source, table).where(step=step)
    return rows_at(source, table, step).where(rank=rank)


@dataclass(frozen=True)
class Selection:
    source: ViewSource
    step: int
    rank: int

    @property
    def trace(self) -> TraceData:
        return self.source.trace

    def rows(self, table: str) -> Columns:
        """This rank's rows in this step."""
        return rows_at(self.source, table, self.step, self.rank)

    def all_ranks(self, table: str) -> Columns:
        return rows_at(self.source, table, self.step)

    def frame(self, table: str) -> pd.DataFrame:
        """The same as `rows`, for work that is easier in pandas."""
        return self.trace.tables[table].iloc[self.rows(table).index]

    def footer(self, *more: str, timed: bool = False) -> str:
        hardware = f" ({self.trace.info.hardware})" if self.trace.info.hardware else ""
        step = f"step {self.step}" if self.step >= 0 else ""
        clock = f"time is {self.source.clock}{hardware}" if timed else ""
        return " · ".join(filter(None, [step, f"rank {self.rank}", *more, self.source.description, clock]))

    def nothing(self, question: str, table: str, otherwise: str) -> Scene:
        """The scene of a view that found no rows in `table`. It says why."""
        info, rows = self.trace.info, self.trace.tables[table]
        if self.rows("steps").thinned.any():
            reason = (
                f"A long trace keeps the detail of only some steps, and step {self.step} is not one of them."
            )
        elif len(rows) and not self.all_ranks(table):
            reason = f"Step {self.step} has no rows in `{table}`. Step {rows.step.max()} has."
        elif len(rows):
            reason = f"Rank {self.rank} has no rows in `{table}` at step {self.step}. Another rank has."
        elif table in info.lacks:
            reason = info.lacks[table]
        elif not self.source.steps:
            reason = "This trace is empty. Run at least one training step inside `with zl.trace(engine):`."
        else:
            reason = otherwise
        return Scene(
            question, "Nothing to show", self.source.description, [Panel("", text=reason)], empty=True
        )


def _found(tables: Iterable[pd.DataFrame], column: str) -> list[int]:
    parts = [pd.unique(table[column].to_numpy()) for table in tables if column in table]
    return np.unique(np.concatenate(parts)).tolist()


def where(table: pd.DataFrame, **wanted: Any) -> pd.DataFrame:
    """The rows that have these values."""
    return table[np.logical_and.reduce([(table[name] == value).to_numpy() for name, value in wanted.items()])]


def choose(what: str, wanted: Any, available: list[Any], default: Any) -> Any:
    """`wanted`, or `default` for None. An error lists what there is."""
    if wanted is None:
        return default
    if wanted not in available:
        shown = available if len(available) <= 8 else [*available[:4], "…", available[-1]]
        raise ValueError(f"There is no {what} {wanted!r}. There is: {', '.join(map(str, shown)) or 'none'}.")
    return available[available.index(wanted)]


def sharding_of(info: RunInfo) -> str:
    """What decides how the run is sharded. PyTorch's wrappers have a `stage` only for the memory formula."""
    return _SOURCES[info.source] if info.source in ("pytorch", "ddp", "fsdp2") else f"ZeRO-{info.stage}"
