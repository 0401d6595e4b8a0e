"""The page that a view draws on: a matplotlib figure measured in pixels, from the top left.

Every position is fixed and every label is fitted to its room, so nothing needs a layout pass. The page
is opaque, which keeps it readable in a dark theme, and no colour comes from matplotlib's settings.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.collections import PathCollection
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, Polygon
from matplotlib.path import Path
from numpy.typing import ArrayLike

from zmoe_lab.views.lettering import Label, measure, shorten, wrap
from zmoe_lab.views.picture import WIDTH, Picture
from zmoe_lab.views.style import INK, MUTED, PAPER, RED, RULE, WASH

LEFT, RIGHT = 24, WIDTH - 24
TOP = 108  # where the drawing starts, under the headline
_SHARPNESS = 1.5  # picture pixels per page pixel
_BOX = np.array([Path.MOVETO, Path.LINETO, Path.LINETO, Path.LINETO, Path.CLOSEPOLY], dtype=np.uint8)

Align = Literal["left", "center", "right"]


class Sheet:
    def __init__(self, question: str, height: int = 640) -> None:
        self.height = height
        self.figure = Picture((WIDTH / 100, height / 100), dpi=100 * _SHARPNESS, facecolor=PAPER)
        self.figure.set_layout_engine("none")
        self.axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(height, 0))
        self.axes.set_axis_off()
        self.text(LEFT, 22, question, size=13, color=MUTED, room=RIGHT - LEFT)

    def finish(self, headline: str, footer: str, alarm: bool = False) -> Picture:
        """Write the answer above the drawing, and what it was drawn from below."""
        self.figure.headline = headline
        room = RIGHT - LEFT
        size = next((s for s in (19, 17) if not wrap(headline, room, s, True)[-1].endswith("…")), 15)
        orphan = room < measure(headline, size, True) < 1.2 * room  # a word or two alone on the second line
        self.paragraph(
            LEFT,
            49,
            headline,
            0.75 * room if orphan else room,
            size=size,
            color=RED if alarm else INK,
            bold=True,
        )
        self.line([LEFT, RIGHT], [self.height - 30] * 2, RULE)
        self.text(LEFT, self.height - 16, footer, size=11, color=MUTED, room=room)
        return self.figure

    def text(
        self, x: float, y: float, text: str, *, size: float = 12, color: str = INK, bold: bool = False,
        align: Align = "left", room: float | None = None, keep_end: bool = False,
    ) -> float:  # fmt: skip
        """One line, centred on `y` and shortened to `room`. Returns its width."""
        if room is not None:
            text = shorten(text, room, size, bold, keep_end)
        if text:
            weight = "bold" if bold else "normal"
            label = Label(x, y, text, color=color, horizontalalignment=align, parse_math=False, usetex=False)
            label.set_fontsize(size)
            label.set_fontweight(weight)
            label.set_transform(self.axes.transData)
            self.figure.add_artist(label)  # unclipped, and above every shape
        return measure(text, size, bold)

    def paragraph(
        self, x: float, y: float, text: str, room: float, *, most: int = 2, size: float = 12,
        color: str = MUTED, bold: bool = False, align: Align = "left",
    ) -> None:  # fmt: skip
        for row, line in enumerate(wrap(text, room, size, bold, most)):
            self.text(x, y + row * size * 1.3, line, size=size, color=color, bold=bold, align=align)

    def title(self, x: float, y: float, text: str, note: str = "", room: float | None = None) -> None:
        """A part's heading, followed by its unit or a hint on how to read it."""
        room = RIGHT - x if room is None else room
        used = self.text(x, y, text, size=13, bold=True, room=room) + 8
        self.text(x + used, y, note, color=MUTED, room=room - used)

    def legend(self, right: float, y: float, entries: Mapping[str, str]) -> float:
        """A row of swatches that ends at `right`. Returns where it starts."""
        for name, color in reversed(list(entries.items())):
            right -= self.text(right, y, name, size=11, color=MUTED, align="right") + 5
            self.boxes(right - 10, right, y - 5, y + 5, color)
            right -= 24
        return right

    def boxes(
        self, left: ArrayLike, right: ArrayLike, top: ArrayLike, bottom: ArrayLike,
        color: str | Sequence[str], edge: str = "none",
    ) -> None:  # fmt: skip
        """Any number of rectangles, as one artist with one path per colour."""
        x0, x1, y0, y1 = np.broadcast_arrays(*map(np.atleast_1d, (left, right, top, bottom)))
        corners = np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)], float).transpose(2, 0, 1)
        drawable = np.isfinite(corners).all(axis=(1, 2))
        colors = np.broadcast_to(np.asarray(color), len(corners))
        names = [str(name) for name in np.unique(colors[drawable])]
        groups = [corners[drawable & (colors == name)] for name in names]
        paths = [Path(group.reshape(-1, 2), np.tile(_BOX, len(group))) for group in groups]
        if paths:
            boxes = PathCollection(paths, facecolors=names, edgecolors=edge, zorder=1)
            boxes.set_linewidth(0 if edge == "none" else 0.7)
            self.axes.add_collection(boxes, autolim=False)

    def card(
        self, x: float, y: float, width: float, height: float, fill: str = WASH, edge: str = "none"
    ) -> None:
        shape = f"round,pad=0,rounding_size={min(6, width / 3, height / 3)}"
        self.axes.add_artist(FancyBboxPatch((x, y), width, height, shape, fc=fill, ec=edge, lw=1.1, zorder=1))

    def area(self, xs: ArrayLike, ys: ArrayLike, color: str) -> None:
        self.axes.add_artist(Polygon(np.column_stack([xs, ys]), fc=color, lw=0, zorder=1))

    def line(self, xs: ArrayLike, ys: ArrayLike, color: str, width: float = 1, dashed: bool = False) -> None:
        """A line through the points. A NaN leaves a gap."""
        style: Any = (0, (4, 3)) if dashed else "-"
        line = Line2D(xs, ys, color=color, linewidth=width * 0.72, linestyle=style, marker="none", zorder=1)
        self.axes.add_artist(line)

    def rules(
        self, x0: ArrayLike, x1: ArrayLike, y0: ArrayLike, y1: ArrayLike, color: str, width: float = 1
    ) -> None:
        """Any number of straight lines, as one artist."""
        x0, x1, y0, y1, gap = np.broadcast_arrays(*map(np.atleast_1d, (x0, x1, y0, y1, np.nan)))
        self.line(
            np.column_stack([x0, x1, gap]).ravel(), np.column_stack([y0, y1, gap]).ravel(), color, width
        )

    def dots(self, xs: ArrayLike, ys: ArrayLike, color: str, size: float = 7, marker: str = "o") -> None:
        dots = Line2D(np.atleast_1d(xs), np.atleast_1d(ys), linestyle="none", marker=marker, zorder=1)
        dots.set(markersize=size * 0.72, markerfacecolor=color, markeredgewidth=0)
        self.axes.add_artist(dots)

    def arrow(self, left: float, right: float, y: float, color: str = MUTED) -> None:
        self.line([left, right - 5], [y, y], color, 1.4)
        self.area([right - 6, right, right - 6], [y - 4, y, y + 4], color)

    def notice(self, x: float, y: float, width: float, height: float, text: str) -> None:
        """Stands in for a part that has nothing to show, and says why."""
        self.card(x, y, width, height)
        lines = wrap(text, width - 24, 12, most=max(1, int(height // 17)))
        for row, line in enumerate(lines):
            middle = y + height / 2 + 16 * (row - (len(lines) - 1) / 2)
            self.text(x + width / 2, middle, line, color=MUTED, align="center")
