"""Tables and cards, drawn by matplotlib. Each function returns where its drawing ends."""

import math
from collections.abc import Sequence

import numpy as np

from zmoe_lab.views.drawing.lettering import measure
from zmoe_lab.views.drawing.sheet import Sheet, ink_on
from zmoe_lab.views.scenes.scene import Bar, Card, Cards, Column, Table
from zmoe_lab.views.scenes.state import ViewState
from zmoe_lab.views.style import GREY, INK, MUTED, PAPER, RED, WASH, tint

_PITCH, _COLUMN_GAP = 21, 8
_CARD_WIDTH, _CARD_HEIGHT, _CARD_GAP = 104, 52, 16


def draw_table(
    sheet: Sheet, table: Table, state: ViewState, rows: np.ndarray, left: float, top: float, width: float,
    now: float | None,
) -> float:  # fmt: skip
    """As many of `rows` as fit, around the first that is picked."""
    count = len(table.columns[0].cells)
    marked = state.marked(table.rows, count)
    first = max(0, min(int(marked[rows].argmax()) - table.most // 2, len(rows) - table.most))
    shown = rows[first : first + table.most]
    headed = any(column.heading for column in table.columns)
    ys = top + _PITCH * (np.arange(len(shown)) + headed + 0.5)
    for y in ys[marked[shown]]:
        sheet.card(left - 3, y - _PITCH / 2 + 0.5, width + 6, _PITCH - 1, WASH, GREY)
    early = np.zeros(count, bool) if now is None or table.since is None else np.asarray(table.since) > now
    x = left
    for column, room in zip(table.columns, _column_widths(table.columns, shown, width), strict=True):
        anchor, colors = (
            x + room * (column.align == "right"),
            np.broadcast_to(np.asarray(column.color), count),
        )
        sheet.text(
            anchor, top + _PITCH / 2, column.heading, size=11, color=MUTED, align=column.align, room=room
        )
        for row, y in zip(shown, ys, strict=True):
            if isinstance(cell := column.cells[row], Bar):
                _draw_bar(sheet, cell, x, y, room)
            else:
                color = GREY if early[row] else str(colors[row])
                sheet.text(
                    anchor, y, cell, color=color, align=column.align, room=room, keep_end=column.keep_end
                )
        x += room + _COLUMN_GAP
    bottom = top + _PITCH * (len(shown) + headed)
    if len(shown) == len(rows):
        return bottom
    return sheet.paragraph(
        left, bottom + 2, f"{first + 1} to {first + len(shown)} of {len(rows):,}", width, size=11
    )


def _column_widths(columns: Sequence[Column], shown: np.ndarray, width: float) -> np.ndarray:
    """Each column's share, if its texts fit in that. Otherwise the columns with room to spare give it up.

    If that is not enough, the longest cells are cut, so that short ones such as numbers stay whole.
    """
    shares = np.array([column.share for column in columns]) / sum(column.share for column in columns)
    usual = shares * (width + _COLUMN_GAP) - _COLUMN_GAP
    # The extra pixel keeps a rounding error from cutting a text that just fits.
    headings = np.array([measure(column.heading, 11) + 1 for column in columns])
    needed = headings.copy()
    for place, column in enumerate(columns):
        for cell in (column.cells[row] for row in shown):
            needed[place] = max(
                needed[place], usual[place] if isinstance(cell, Bar) else measure(cell, 12) + 1
            )
    if (needed <= usual).all():
        return usual
    limits = np.unique([*headings, *needed])
    totals = np.clip(limits[:, None], headings, needed).sum(axis=1)  # the table's width under each limit
    widths = np.clip(np.interp(usual.sum(), totals, limits), headings, needed)
    return widths * usual.sum() / widths.sum()


def _draw_bar(sheet: Sheet, bar: Bar, left: float, y: float, width: float) -> None:
    if not bar.parts:
        return
    starts, ends, colors, _ = map(np.array, zip(*bar.parts, strict=True))
    sheet.boxes(
        left + width * starts, left + width * ends, y - 8, y + 8, colors, PAPER if bar.parts[0][3] else ""
    )
    for start, end, color, label in bar.parts:
        if label and measure(label, 11) + 2 < width * (end - start):
            sheet.text(
                left + width * (start + end) / 2, y, label, size=11, color=ink_on(color), align="center"
            )


def draw_cards(sheet: Sheet, panel: Cards, left: float, top: float, width: float) -> float:
    most = max(1, int((width + _CARD_GAP) // (_CARD_WIDTH + _CARD_GAP)))
    across = math.ceil(len(panel.cards) / math.ceil(len(panel.cards) / most))
    wide, bottom = (width + _CARD_GAP) / across - _CARD_GAP, top
    for index, card in enumerate(panel.cards):
        column = index % across
        top = top if column else bottom + 4
        x, y = left + column * (wide + _CARD_GAP), top + 16 * any(one.heading for one in panel.cards)
        sheet.text(x + wide / 2, top + 6, card.heading, size=11, color=MUTED, align="center", room=wide + 10)
        _draw_card(sheet, card, x, y, wide)
        below = sheet.paragraph(
            x + wide / 2, y + _CARD_HEIGHT + 3, card.below, wide + 12, most=3, size=11, align="center"
        )
        bottom = max(bottom, below)
        if panel.arrows and column and not panel.cards[index - 1].grid:
            sheet.text(x - _CARD_GAP / 2, y + _CARD_HEIGHT / 2, "→", color=MUTED, align="center")
    return bottom


def _draw_card(sheet: Sheet, card: Card, x: float, y: float, width: float) -> None:
    middle = x + width / 2
    if not card.grid:
        sheet.card(x, y, width, _CARD_HEIGHT, tint(card.color, 0.15), card.color if card.outlined else "none")
        color = RED if card.color == RED else INK
        sheet.text(
            middle, y + 18, card.figure, size=18, bold=True, color=color, align="center", room=width - 4
        )
        sheet.text(middle, y + 39, card.text, size=11, align="center", room=width - 2)
        return
    wide, high = min(30, width / len(card.grid[0])), _CARD_HEIGHT / len(card.grid)
    left = middle - wide * len(card.grid[0]) / 2
    cells = [
        (left + n * wide, y + m * high, *cell)
        for m, row in enumerate(card.grid)
        for n, cell in enumerate(row)
    ]
    xs, ys, _, colors = map(np.array, zip(*cells, strict=True))
    sheet.boxes(xs, xs + wide, ys, ys + high, colors, PAPER)
    for at, height, label, color in cells if min(wide - 4, high) >= 12 else ():
        sheet.text(at + wide / 2, height + high / 2, label, size=11, color=ink_on(color), align="center")
