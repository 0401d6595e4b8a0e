"""A chart on a sheet: it turns data into page positions, and draws its own axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from zmoe_lab.views.lettering import measure
from zmoe_lab.views.sheet import Sheet
from zmoe_lab.views.style import GREY, INK, MUTED, RULE


def span(*values: ArrayLike, zero: bool = True, margin: float = 0.08) -> tuple[float, float]:
    """Axis limits that hold every finite value, and are never equal."""
    found = np.concatenate([np.ravel(np.asarray(part, float)) for part in (*values, [0.0] * zero)])
    found = found[np.isfinite(found)]
    low, high = (found.min(), found.max()) if len(found) else (0.0, 0.0)
    extra = (high - low) * margin if high > low else abs(high) * 0.1 or 1.0
    return float(low if zero and low == 0 else low - extra), float(high + extra)


def step_span(*steps: ArrayLike) -> tuple[float, float]:
    found = np.concatenate([np.ravel(part) for part in steps])
    return (found.min() - 0.5, found.max() + 0.5) if len(found) else (-0.5, 0.5)


def _ticks(limits: tuple[float, float], most: float, whole: bool) -> np.ndarray:
    locator = MaxNLocator(max(2, int(most)), steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1)
    ticks = np.asarray(locator.tick_values(*limits))
    return ticks[(ticks >= limits[0]) & (ticks <= limits[1])] + 0.0


def _word(tick: float) -> str:
    return f"{tick:,.6g}"


@dataclass
class Plot:
    sheet: Sheet
    left: float
    top: float
    width: float
    height: float
    xlim: tuple[float, float] = (0, 1)
    ylim: tuple[float, float] = (0, 1)

    @property
    def right(self) -> float:
        return self.left + self.width

    @property
    def bottom(self) -> float:
        return self.top + self.height

    def x(self, values: ArrayLike) -> Any:
        """Page positions. What lies outside the limits stops at the edge."""
        return np.interp(np.asarray(values, float), self.xlim, (self.left, self.right))

    def y(self, values: ArrayLike) -> Any:
        return np.interp(np.asarray(values, float), self.ylim, (self.bottom, self.top))

    def x_axis(self, label: str, whole: bool = False, ticks: bool = True) -> None:
        values = _ticks(self.xlim, self.width / 80, whole) if ticks else np.empty(0)
        self.sheet.line([self.left, self.right], [self.bottom] * 2, GREY)
        self.sheet.rules(self.x(values), self.x(values), self.bottom, self.bottom + 4, GREY)
        self.labels(self.x(values), self.bottom + 13, [_word(value) for value in values])
        middle, room = self.left + self.width / 2, self.width + 30
        self.sheet.text(middle, self.bottom + 29, label, size=11, color=MUTED, align="center", room=room)

    def y_axis(
        self, title: str, unit: str, whole: bool = False, word: Callable[[float], str] = _word,
        room: float | None = None,
    ) -> None:  # fmt: skip
        """Grid lines and their values, 44 pixels to the left, under a title that carries the unit."""
        values = _ticks(self.ylim, self.height / 28, whole)
        self.sheet.rules(self.left, self.right, self.y(values), self.y(values), RULE)
        for value in values:
            self.sheet.text(self.left - 6, self.y(value), word(value), size=11, color=MUTED, align="right")
        self.sheet.title(self.left - 44, self.top - 18, title, unit, room or self.width + 44)

    def labels(
        self, xs: ArrayLike, y: float, texts: Sequence[str], color: str = MUTED, bold: bool = False
    ) -> None:
        """A row of centred labels, from left to right, without those that would collide."""
        free = self.left - 24
        for x, text in zip(np.atleast_1d(xs), texts, strict=True):
            if x > free and x - (half := measure(text, 11, bold) / 2) > free and x + half < self.right + 22:
                self.sheet.text(x, y, text, size=11, color=color, bold=bold, align="center")
                free = x + half + 6

    def curve(self, xs: ArrayLike, ys: ArrayLike, color: str, width: float = 2, dashed: bool = False) -> None:
        """A line with gaps where `ys` is not finite, and dots where the points are few."""
        page_x, page_y = self.x(xs), np.where(np.isfinite(np.asarray(ys, float)), self.y(ys), np.nan)
        self.sheet.line(page_x, page_y, color, width, dashed)
        if len(page_x) <= (1 if dashed else 24):
            self.sheet.dots(page_x, page_y, color, width + 4)

    def level(self, value: float, color: str = INK) -> None:
        self.sheet.line([self.left, self.right], [self.y(value)] * 2, color, 1.2, dashed=True)

    def cursor(self, value: float, color: str = GREY) -> None:
        self.sheet.line([self.x(value)] * 2, [self.top, self.bottom], color, 1.2)

    def stretches(self, starts: ArrayLike, ends: ArrayLike, top: float, bottom: float, color: str) -> None:
        """Intervals along x, merged at the picture's resolution: a million cost no more than a thousand."""
        starts, ends = np.asarray(starts, float), np.asarray(ends, float)
        seen = (ends >= self.xlim[0]) & (starts <= self.xlim[1])
        cells = int(self.width * 1.5)
        scale = cells / (self.xlim[1] - self.xlim[0])
        first = np.clip(np.rint((starts[seen] - self.xlim[0]) * scale), 0, cells - 1).astype(int)
        last = np.clip(np.rint((ends[seen] - self.xlim[0]) * scale), first + 1, cells).astype(int)
        covered = (
            np.cumsum(np.bincount(first, minlength=cells + 1) - np.bincount(last, minlength=cells + 1)) > 0
        )
        edges = self.left + np.flatnonzero(np.diff(covered, prepend=False)) * self.width / cells
        self.sheet.boxes(edges[::2], edges[1::2], top, bottom, color)
