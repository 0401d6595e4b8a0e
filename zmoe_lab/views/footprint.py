"""What fills each rank?"""

import numpy as np
import pandas as pd

from zmoe_lab.tables.data import TraceData
from zmoe_lab.tables.evidence import rank_list
from zmoe_lab.views import style
from zmoe_lab.views.picture import Picture
from zmoe_lab.views.plot import Plot, span
from zmoe_lab.views.selection import Selection, select, sharding_of, where
from zmoe_lab.views.sheet import LEFT, RIGHT, TOP, Sheet
from zmoe_lab.views.style import GREY, INK, MEMORY, MUTED, size, tint
from zmoe_lab.zero import formulas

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
    top, heights = TOP + 44.0, (220, 120) if peak(places["host"]) else (320, 40)
    for (place, readings), height in zip(places.items(), heights, strict=True):
        _draw_moments(Plot(sheet, 68, top, 552, height), place, readings, highest * height / heights[0])
        top += height + 74
    _draw_formula(sheet, at, places)
    return sheet.finish(_answer(at, places), at.footer("sizes are measured"))


def _answer(at: Selection, places: dict[str, pd.DataFrame]) -> str:
    device, host = places["device"], peak(places["host"])
    if not peak(device):
        return f"Rank {at.rank} holds {size(host)} on the host, and nothing on a device"
    kinds = held(device)
    states = size(kinds[list(STATES)].sum(axis="columns").max())
    offloaded = f". Offload keeps {size(host)} on the host" if host else ""
    if (device.activations < 0).all():
        return f"Rank {at.rank} holds {states} of model state, activations not counted{offloaded}"
    return (
        f"Rank {at.rank} peaks at {size(peak(device))} on the device: model state takes up to {states}, "
        f"activations {size(kinds.activations.max())} and buffers {size(kinds.buffers.max())}{offloaded}"
    )


def _draw_moments(plot: Plot, place: str, rows: pd.DataFrame, reach: float) -> None:
    """A stacked bar per reading. Device and host share a scale wherever that fits."""
    sheet = plot.sheet
    if not peak(rows):
        sheet.title(LEFT, plot.top - 18, f"On the {place}")
        sheet.notice(
            LEFT, plot.top, plot.right - LEFT, plot.height, f"No model state is kept apart on the {place}."
        )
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
        start = plot.right - sheet.text(
            plot.right, plot.top - 18, "peak between readings", size=11, color=MUTED, align="right"
        )
        sheet.line([start - 22, start - 6], [plot.top - 18] * 2, INK, 1.6)

    changes = np.flatnonzero((rows.phase != rows.phase.shift()) | (rows.micro != rows.micro.shift()))
    edges = plot.x(np.r_[changes, len(rows)] - 0.5)
    sheet.rules(edges, edges, plot.bottom, plot.bottom + 18, GREY)
    plot.labels((edges[1:] + edges[:-1]) / 2, plot.bottom + 12, rows.phase.iloc[changes].tolist(), INK)
    plot.x_axis("readings through the step, in order", ticks=False)


def formula(at: Selection) -> dict[tuple[str, str], float]:
    """Bytes by place and kind, as this project's engine would hold the model. Empty if that is unknown."""
    info, mine = at.trace.info, where(at.trace.parameters, rank=at.rank)
    if mine.empty or info.stage is None or not info.world_size:
        return {}
    model = []
    for (holders, dtype, trained), alike in mine.groupby(["holders", "dtype", "trainable"]):
        ep_size = info.world_size // (len(rank_list(str(holders))) or info.world_size)
        model.append(
            formulas.Weights(alike.numel.sum() * ep_size, ep_size, _itemsize(str(dtype)), bool(trained))
        )
    offload = (False, False) if info.device == "cpu" else (info.offload_optimizer, info.offload_param)
    workload = formulas.Workload(info.world_size, info.stage, info.accumulation_steps or 1, *offload)
    return formulas.state_bytes(model, workload)


def _itemsize(dtype: str) -> int:
    return 2 if "16" in dtype else 8 if "64" in dtype else 4


def _draw_formula(sheet: Sheet, at: Selection, places: dict[str, pd.DataFrame]) -> None:
    left, top = 668, TOP + 26
    sheet.title(left, TOP, "Beside the formula")
    expected = formula(at)
    if not expected:
        sheet.notice(
            left,
            top,
            RIGHT - left,
            120,
            "The formula needs the stage and the parameters, which this trace lacks.",
        )
        return
    measured = dict.fromkeys(expected, 0)
    for place, kind in expected:
        if len(readings := held(places[place])[kind]):
            # Gathered weights come and go, so parameters are read at their least.
            measured[place, kind] = readings.min() if kind == "parameters" else readings.max()
    shown = [key for key in expected if expected[key] or measured[key]]
    plot = Plot(sheet, left, top, 170, 0, span(list(expected.values()), list(measured.values()), margin=0))
    for row, (place, kind) in enumerate(shown):
        y, color = top + row * 62, MEMORY[kind]
        sheet.text(left, y, f"{kind} on the {place}")
        bars = (
            ("measured", measured[place, kind], color),
            ("formula", expected[place, kind], tint(color, 0.3)),
        )
        for line, (name, nbytes, fill) in enumerate(bars):
            middle = y + 18 + 17 * line
            sheet.boxes(left, plot.x(nbytes), middle - 7, middle + 7, fill)
            sheet.text(
                plot.x(nbytes) + 6, middle, f"{size(nbytes)} {name}", size=11, color=MUTED if line else INK
            )
    sheet.paragraph(left, top + len(shown) * 62 + 8, _explain(at), RIGHT - left, most=7)


def _explain(at: Selection) -> str:
    info, mine = at.trace.info, where(at.trace.parameters, rank=at.rank)
    cut = ("nothing", "optimizer state", "optimizer state and gradients", "all three kinds")[
        min(3, info.stage or 0)
    ]
    text = f"Rank {at.rank} works with {mine.numel.sum():,} weights. {sharding_of(info)} shards {cut}."
    text += " The formula assumes Adam's two moments, and leaves out activations, buffers and padding."
    if info.source != "zmoe_lab":
        return text + " It describes zmoe_lab's engine; another may keep other copies."
    return text + " Parameters that stage 3 keeps whole add to it." * (info.stage == 3)
