"""Which part of the weights, the gradients and the optimizer's state each rank holds."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from zmoe_lab.course.diagrams.slides import WIDTH, Diagram, Slide
from zmoe_lab.tables.data import TraceData
from zmoe_lab.views.style import MEMORY, size

_LEFT, _TOP, _GAP = 122, 44, 22


class Band(NamedTuple):
    column: str  # of the trace's `memory` table
    title: str
    sharded_from: int  # the first stage that shards it
    height: int

    def is_sharded_in(self, trace: TraceData) -> bool:
        return (trace.info.stage or 0) >= self.sharded_from


_BANDS = (
    Band("parameters", "Weights", 3, 16),
    Band("gradients", "Gradients", 2, 16),
    Band("optimizer", "Optimizer state", 1, 64),
)


def holdings(*traces: TraceData) -> Diagram:
    """One trace is shown band by band. Of several, such as one for each stage, each gets a slide."""
    for trace in traces or [None]:
        if not isinstance(trace, TraceData) or trace.memory.empty or trace.info.stage not in range(4):
            raise ValueError("Give the trace of a run of the engine, such as `run.trace`, or several.")
    if len(traces) == 1:
        slides = [
            _draw(traces[0], _BANDS[:shown], _describe(traces[0], _BANDS[shown - 1])) for shown in (1, 2, 3)
        ]
    else:
        slides = [_draw(trace, _BANDS, _sum_up(trace)) for trace in traces]
    return Diagram(slides, _TOP + sum(band.height + _GAP for band in _BANDS))


def _describe(trace: TraceData, band: Band) -> str:
    if band.is_sharded_in(trace):
        held = "Each rank keeps only its own slice, its shard. Together the ranks have all of it, once."
    elif (trace.parameters["kind"] == "expert").any():
        held = "Every rank has the whole dense part of the model, and some of the experts."
    else:
        held = "Every rank has a whole copy."
    return f"{band.title}. A dashed outline is the whole model, and the colour is what a rank holds. {held}"


def _sum_up(trace: TraceData) -> str:
    sharded = [band.title.lower() for band in reversed(_BANDS) if band.is_sharded_in(trace)]
    total = sum(_bytes(trace, trace.info.ranks[0], band).sum() for band in _BANDS)
    what = f"Sharded: {', '.join(sharded)}." if sharded else "Nothing is sharded: all ranks hold the same."
    return f"Stage {trace.info.stage}. {what} A rank holds {size(total)}."


def _draw(trace: TraceData, bands: tuple[Band, ...], caption: str) -> Slide:
    slide, ranks = Slide(caption), trace.info.ranks
    pitch = (WIDTH - _LEFT) / len(ranks)
    for column, rank in enumerate(ranks):
        left, width, y = _LEFT + pitch * column, pitch - 16, _TOP
        parts = list(_parts(trace, rank))
        slide.text((left + width / 2, 10), f"rank {rank}", bold=True)
        for name, offset, share, _ in parts if len(parts) > 1 else ():
            slide.text((left + width * (offset + share / 2), _TOP - 11), name)
        for band in bands:
            for _, offset, share, owned in parts:
                x, whole = left + width * offset, width * share - 2
                slide.box((x, y), (whole, band.height))
                if owned:
                    start, stop = owned if band.is_sharded_in(trace) else (0, 1)
                    filled = whole * (stop - start), band.height
                    slide.box((x + whole * start, y), filled, MEMORY[band.column], strength=0.6)
            held = _bytes(trace, rank, band)
            where = " on the host" if held.get("host", 0) > held.get("device", 0) else ""
            slide.text((left + width / 2, y + band.height + 10), size(held.sum()) + where)
            if column == 0:
                slide.text((_LEFT - 10, y + band.height / 2), band.title, "end")
            y += band.height + _GAP
    return slide


def _parts(trace: TraceData, rank: int) -> Iterator[tuple[str, float, float, tuple[float, float] | None]]:
    """The dense part and each expert: its offset and share of the model, and the range that `rank` owns."""
    rows = trace.parameters
    rows = rows.assign(part=("E" + rows["parameter"].str.extract(r"experts\.(\d+)\.")[0]).fillna("dense"))
    sizes = rows.drop_duplicates("parameter").groupby("part", sort=False)["numel"].sum()
    owned = rows[rows["rank"] == rank].groupby("part")[["start", "stop"]].sum()
    offset = 0.0
    for name, numel in sizes.items():
        span = tuple(owned.loc[str(name)] / numel) if name in owned.index else None
        yield str(name), offset, numel / sizes.sum(), span
        offset += numel / sizes.sum()


def _bytes(trace: TraceData, rank: int, band: Band) -> pd.Series:
    """By place. Weights are read when none is gathered, and the others when they are at their largest."""
    by_place = trace.memory[trace.memory["rank"] == rank].groupby("place")[band.column]
    return by_place.min() if band.column == "parameters" else by_place.max()
