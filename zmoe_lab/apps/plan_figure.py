"""The planner's picture: memory and traffic by stage, and how memory falls with more ranks."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from zmoe_lab.views import style
from zmoe_lab.views.picture import Picture
from zmoe_lab.views.plot import Plot
from zmoe_lab.views.sheet import LEFT, RIGHT, Sheet
from zmoe_lab.zero.formulas import KINDS

STAGES = (0, 1, 2, 3)

_SHARDED = ("nothing sharded", "optimizer state", "+ gradients", "+ parameters")
_STAGE_COLORS = (style.GREY, style.SKY, style.PINK, style.INK)
_TOP, _ROW = 108, 40
_NAMES_WIDTH, _VALUE_WIDTH = 132, 78


class Words(NamedTuple):
    question: str
    answer: str
    caveat: str


def size(nbytes: float) -> str:
    """To one decimal, as the ZeRO paper gives them."""
    beyond = ((scale, unit) for scale, unit in ((1e18, "EB"), (1e15, "PB")) if nbytes >= scale)
    scale, unit = next(beyond, style.byte_unit(nbytes))
    return f"{nbytes / scale:,.1f}".removesuffix(".0") + f" {unit}"


def draw(
    table: pd.DataFrame,
    growth: pd.DataFrame,
    ranks: int,
    chosen: int | None,
    capacity: float | None,
    words: Words,
) -> Picture:
    """`growth` has device bytes by number of ranks, with a column per stage."""
    sheet = Sheet(words.question, height=620)
    for stage, y in zip(STAGES, _rows(), strict=True):
        if stage == chosen:
            sheet.card(LEFT - 8, y - _ROW / 2, RIGHT - LEFT + 16, _ROW)
        sheet.text(LEFT, y - 7, f"Stage {stage}", size=13, bold=True)
        sheet.text(
            LEFT, y + 9, "your config" if stage == chosen else _SHARDED[stage], size=11, color=style.MUTED
        )

    places = ["device", "host"] if table.host_bytes.any() else ["device"]
    left, width = float(LEFT + _NAMES_WIDTH), (RIGHT - LEFT - _NAMES_WIDTH) / 3
    for place in places:
        parts = {style.MEMORY[kind]: table[f"{place}_{kind}"] for kind in KINDS}
        _draw_bars(sheet, left, width * 2 / len(places), f"On the {place}", "per rank", parts)
        left += width * 2 / len(places)
    sent = {style.GREY: table.sent_bytes - table.token_bytes, style.PINK: table.token_bytes}
    _draw_bars(sheet, left, width, "Sent", "per rank and step", sent)

    below = _rows()[-1] + _ROW / 2 + 14
    sheet.legend(LEFT + _NAMES_WIDTH + 258, below, {kind: style.MEMORY[kind] for kind in KINDS})
    if table.token_bytes.any():
        sheet.legend(left + 218, below, {"weights and gradients": style.GREY, "tokens": style.PINK})
    _draw_growth(Plot(sheet, LEFT + 60, below + 54, RIGHT - LEFT - 170, 184), growth, ranks, capacity)
    return sheet.finish(
        words.answer, words.caveat, alarm=capacity is not None and table.device_bytes.min() > capacity
    )


def _rows() -> np.ndarray:
    return _TOP + 14 + _ROW * (np.arange(len(STAGES)) + 0.5)


def _draw_bars(
    sheet: Sheet, left: float, width: float, title: str, unit: str, parts: dict[str, pd.Series]
) -> None:
    """A stacked bar per stage. `parts` maps a colour to its bytes."""
    sheet.title(left, _TOP, title, unit, room=width)
    totals = np.sum(list(parts.values()), axis=0)
    scale = (width - _VALUE_WIDTH) / (totals.max() or 1)
    edges = np.full(len(STAGES), left)
    for color, nbytes in parts.items():
        ends = edges + nbytes.to_numpy() * scale
        sheet.boxes(edges, ends, _rows() - 11, _rows() + 11, color)
        edges = ends
    for edge, y, total in zip(edges, _rows(), totals, strict=True):
        sheet.text(edge + 6, y, size(total), bold=True)


def _draw_growth(plot: Plot, growth: pd.DataFrame, ranks: int, capacity: float | None) -> None:
    sheet = plot.sheet
    powers = growth.where(growth > 0).apply(np.log10)  # with everything offloaded, stage 3 holds nothing
    shown = np.append(powers.to_numpy().ravel(), np.log10(capacity or np.nan))
    xs = np.log2(growth.index.to_numpy(float))
    plot.xlim = (xs[0], max(xs[-1], xs[0] + 1))
    plot.ylim = (np.nanmin(shown) - 0.25, np.nanmax(shown) + 0.25)
    if plot.ylim[1] - plot.ylim[0] < 2:
        plot.ylim = (np.floor(plot.ylim[0]), np.ceil(plot.ylim[1]))

    plot.y_axis(
        "With other numbers of ranks",
        "bytes on each device, both axes logarithmic",
        True,
        lambda y: size(10**y),
    )
    plot.x_axis("ranks", ticks=False)
    regular = [growth.index[0] << power for power in range(int(xs[-1] - xs[0] + 1e-9) + 1)]
    plot.labels(plot.x(np.log2(regular)), plot.bottom + 13, [f"{n:,}" for n in regular])
    plot.cursor(np.log2(ranks))
    ends = []
    for stage, color in zip(STAGES, _STAGE_COLORS, strict=True):
        if powers[stage].notna().all():
            sheet.line(plot.x(xs), plot.y(powers[stage]), color, 2.5)
            sheet.dots(plot.x(np.log2(ranks)), plot.y(powers[stage][ranks]), color, 8)
            ends.append((float(plot.y(powers[stage].iloc[-1])), f"stage {stage}", color))
    if capacity:
        plot.level(np.log10(capacity), style.RED)
        ends.append((float(plot.y(np.log10(capacity))), f"{size(capacity)} device", style.RED))

    free = plot.top - 15
    for y, name, color in sorted(ends):
        free = max(y, free + 15)  # lines may end on top of each other
        sheet.boxes(plot.right + 6, plot.right + 14, free - 4, free + 4, color)
        sheet.text(plot.right + 18, free, name, size=11)
