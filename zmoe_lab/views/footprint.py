"""What fills each rank?"""

import numpy as np
import pandas as pd

from zmoe_lab.tables.data import TraceData
from zmoe_lab.views import style
from zmoe_lab.views.plot import Plot, span
from zmoe_lab.views.selection import Selection, select, where
from zmoe_lab.views.sheet import LEFT, RIGHT, TOP, Picture, Sheet
from zmoe_lab.views.style import GREY, INK, MEMORY, MUTED, RULE, size

QUESTION = "Memory: what fills each rank?"
STATES = ("parameters", "gradients", "optimizer")
_MOST_BARS = 300


def held(rows: pd.DataFrame) -> pd.DataFrame:
    """Bytes of each kind at each moment. What was not recorded counts as none."""
    return rows[list(MEMORY)].clip(lower=0)


def peak(rows: pd.DataFrame) -> int:
    return int(max(rows.peak.max(), held(rows).sum(axis="columns").max())) if len(rows) else 0


def memory(trace: TraceData, step: int | None = None, rank: int | None = None) -> Picture:
    """A rank's device and host memory through one step, beside the formula for its model states."""
    at = select(trace, step, rank)
    rows = at.rows("memory")
    if rows.empty:
        return at.nothing(QUESTION, "memory", "This trace holds no memory readings.")
    places = {place: where(rows, place=place) for place in ("device", "host")}
    highest = max(1, *map(peak, places.values()))

    sheet = Sheet(QUESTION, 640)
    sheet.legend(620, TOP, MEMORY)
    top, formula = TOP + 44.0, _formula(at)
    for place, height in (("device", 220), ("host", 120)):
        _draw_moments(Plot(sheet, 68, top, 552, height), place, places[place], highest * height / 220)
        top += height + 74
    _draw_formula(sheet, at, places, formula)
    return sheet.finish(_answer(at, places), at.footer("sizes are measured"))


def _answer(at: Selection, places: dict[str, pd.DataFrame]) -> str:
    device, host = places["device"], peak(places["host"])
    if not peak(device):
        return f"Rank {at.rank} holds {size(host)} on the host, and nothing on a device"
    kinds = held(device)
    fullest = kinds.loc[kinds.sum(axis="columns").idxmax()]
    name = {"optimizer": "optimizer state"}.get(str(fullest.idxmax()), fullest.idxmax())
    total = "peaks at" if (device.activations >= 0).any() else "holds, apart from activations,"
    offloaded = f"; {size(host)} more is on the host" if host else ""
    return f"Rank {at.rank} {total} {size(peak(device))} on the device, with {size(fullest.max())} of {name}{offloaded}"


def _draw_moments(plot: Plot, place: str, rows: pd.DataFrame, reach: float) -> None:
    """A stacked bar per reading. Device and host share a scale wherever that fits."""
    sheet = plot.sheet
    if not peak(rows):
        sheet.title(LEFT, plot.top - 18, f"On the {place}")
        sheet.notice(LEFT, plot.top, plot.right - LEFT, plot.height, f"No model state is kept on the {place}.")
        return
    kinds = held(rows)
    if len(rows) > _MOST_BARS:  # keep the fullest reading of each stretch
        stretch = np.arange(len(rows)) * _MOST_BARS // len(rows)
        kept = kinds.sum(axis="columns").groupby(stretch).idxmax()
        rows, kinds = rows.loc[kept].assign(peak=rows.peak.groupby(stretch).max().to_numpy()), kinds.loc[kept]
    scale, unit = style.byte_unit(reach)
    plot.xlim, plot.ylim = (-0.5, len(rows) - 0.5), span([reach / scale, peak(rows) / scale], margin=0.1)
    plot.y_axis(f"On the {place}", unit, room=200)
    places, half = np.arange(len(rows)), 0.4 if len(rows) <= 60 else 0.5
    left, right, level = plot.x(places - half), plot.x(places + half), np.zeros(len(rows))
    for kind, color in MEMORY.items():
        above = level + kinds[kind].to_numpy() / scale
        sheet.boxes(left, right, plot.y(above), plot.y(level), color)
        level = above
    peaks = rows.peak.to_numpy() / scale
    if (higher := peaks > level * 1.005).any():
        sheet.rules(left[higher], right[higher], plot.y(peaks[higher]), plot.y(peaks[higher]), INK, 1.6)
        start = plot.right - sheet.text(plot.right, plot.top - 18, "peak since the reading before", size=11, color=MUTED, align="right")
        sheet.line([start - 22, start - 6], [plot.top - 18] * 2, INK, 1.6)

    changes = np.flatnonzero((rows.phase != rows.phase.shift()) | (rows.micro != rows.micro.shift()))
    edges = plot.x(np.r_[changes, len(rows)] - 0.5)
    sheet.rules(edges, edges, plot.bottom, plot.bottom + 18, GREY)
    plot.labels((edges[1:] + edges[:-1]) / 2, plot.bottom + 12, rows.phase.iloc[changes].tolist(), INK)
    plot.x_axis("readings through the step, in order", ticks=False)


def _formula(at: Selection) -> dict[tuple[str, str], tuple[float, str]]:
    return {}


def _draw_formula(
    sheet: Sheet, at: Selection, places: dict[str, pd.DataFrame], formula: dict[tuple[str, str], tuple[float, str]]
) -> None:
    pass
