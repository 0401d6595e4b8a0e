"""Which step and rank a view shows, and what it says when there is nothing to show."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from zmoe_lab.tables.data import RunInfo, TraceData
from zmoe_lab.tables.words import count
from zmoe_lab.views.picture import Picture
from zmoe_lab.views.sheet import LEFT, RIGHT, Sheet


def as_trace(source: Any) -> TraceData:
    """`source` itself, or the trace of a `Run`."""
    trace = source if isinstance(source, TraceData) else getattr(source, "trace", source)
    if trace is None:
        raise TypeError("There is no trace to show. Wrap the training loop in `with zl.trace(engine):`.")
    if not isinstance(trace, TraceData):
        raise TypeError(f"A view takes a trace, such as `run.trace`, not a {type(source).__name__}.")
    return trace


def _found(tables: Iterable[pd.DataFrame], column: str) -> list[int]:
    parts = [pd.unique(table[column].to_numpy()) for table in tables if column in table]
    return np.unique(np.concatenate(parts)).tolist()


def steps_of(trace: TraceData) -> list[int]:
    """The steps that began. What follows the last one, or lies outside all (step -1), is no step."""
    drawn = (table for name, table in trace.tables.items() if name != "endings")
    steps = _found([trace.steps, trace.phases] if len(trace.steps) else drawn, "step")
    return [step for step in steps if step >= 0] or steps


def ranks_of(trace: TraceData) -> list[int]:
    return sorted(trace.info.ranks) or _found(trace.tables.values(), "rank")


def last_step(trace: TraceData) -> int | None:
    """The last finished step: evaluation after training leaves rows in a step that never ends."""
    finished = trace.steps.step[~trace.steps.unfinished]
    return int(finished.max()) if len(finished) else max(steps_of(trace), default=None)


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


@dataclass(frozen=True)
class Selection:
    trace: TraceData
    step: int
    rank: int

    def rows(self, table: str) -> pd.DataFrame:
        """This rank's rows in this step."""
        return where(self.trace.tables[table], step=self.step, rank=self.rank)

    def all_ranks(self, table: str) -> pd.DataFrame:
        return where(self.trace.tables[table], step=self.step)

    @property
    def clock(self) -> str:
        """The word to put before "time" or a unit of time."""
        return "modelled" if self.trace.info.clock == "modelled" else "measured"

    def footer(self, *more: str, timed: bool = False) -> str:
        info = self.trace.info
        hardware = f" ({info.hardware})" if info.hardware else ""
        parts = [
            f"step {self.step}" if self.step >= 0 else "",
            f"rank {self.rank}",
            *more,
            describe(self.trace),
        ]
        return " · ".join(filter(None, [*parts, f"time is {self.clock}{hardware}" if timed else ""]))

    def nothing(self, question: str, table: str, otherwise: str) -> Picture:
        """The picture for a view that found no rows in `table`. It says why."""
        info, rows = self.trace.info, self.trace.tables[table]
        if self.rows("steps").thinned.any():
            reason = (
                f"A long trace keeps the detail of only some steps, and step {self.step} is not one of them."
            )
        elif len(rows) and self.step not in rows.step.to_numpy():
            reason = f"Step {self.step} has no rows in `{table}`. Step {rows.step.max()} has."
        elif len(rows):
            reason = f"Rank {self.rank} has no rows in `{table}` at step {self.step}. Another rank has."
        elif table in info.lacks:
            reason = info.lacks[table]
        elif not steps_of(self.trace):
            reason = "This trace is empty. Run at least one training step inside `with zl.trace(engine):`."
        else:
            reason = otherwise
        sheet = Sheet(question, 190)
        sheet.paragraph(LEFT, 84, reason, RIGHT - LEFT, most=4, size=14)
        picture = sheet.finish("Nothing to show", describe(self.trace))
        picture.headline = f"Nothing to show. {reason}"
        return picture


def select(source: Any, step: int | None, rank: int | None) -> Selection:
    """By default, the last finished step and the first rank."""
    trace = as_trace(source)
    ranks = ranks_of(trace)
    step = last_step(trace) if step is None else choose("step", step, steps_of(trace), None)
    return Selection(trace, step or 0, choose("rank", rank, ranks, min(ranks, default=0)))


_SOURCES = {
    "deepspeed": "DeepSpeed {}",
    "profiler": "PyTorch profile",
    "pytorch": "PyTorch",
    "ddp": "DDP",
    "fsdp2": "FSDP2",
}


def sharding_of(info: RunInfo) -> str:
    """What decides how the run is sharded. PyTorch's wrappers have a `stage` only for the memory formula."""
    return _SOURCES[info.source] if info.source in ("pytorch", "ddp", "fsdp2") else f"ZeRO-{info.stage}"


def describe(trace: TraceData) -> str:
    """The run in a few words."""
    info = trace.info
    held, world = len(ranks_of(trace)), info.world_size or 0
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
