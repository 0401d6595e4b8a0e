"""The lower half of the bucket view: the list of flushes, and who owns what is in one of them."""

import numpy as np
import pandas as pd

from zmoe_lab.tables.evidence import rank_list
from zmoe_lab.tables.words import count
from zmoe_lab.views import style
from zmoe_lab.views.selection import Selection
from zmoe_lab.views.sheet import LEFT, RIGHT, Sheet
from zmoe_lab.views.style import GREY, INK, MUTED, PAPER, PINK, WASH, tint

_ROWS, _PITCH = 8, 22
_OWNERS_LEFT = 590


def kind_color(kind: str) -> str:
    """DeepSpeed can put both kinds in one bucket."""
    return style.KINDS.get(kind, PINK)


def draw_flush_list(sheet: Sheet, flushes: pd.DataFrame, gone: np.ndarray, chosen: int, top: float) -> None:
    first = max(0, min(chosen - _ROWS // 2, len(flushes) - _ROWS))
    shown = flushes.iloc[first : first + _ROWS]
    part = f"{first + 1} to {first + len(shown)} of {len(flushes)}" if len(flushes) > _ROWS else ""
    sheet.title(LEFT, top, "Each flush, in order", part, room=520)
    columns = {"bucket": (46, 86), "why it left": (138, 112), "collective": (256, 104), "group": (366, 112)}
    for name, (x, _) in columns.items():
        sheet.text(x, top + 22, name, size=11, color=MUTED)
    sheet.text(550, top + 22, "bytes", size=11, color=MUTED, align="right")
    sheet.card(LEFT, top + 33 + (chosen - first) * _PITCH, 534, _PITCH, WASH, GREY)
    ys = top + 44 + np.arange(len(shown)) * _PITCH
    sheet.boxes(30, 40, ys - 5, ys + 5, [kind_color(kind) for kind in shown.kind])
    for y, flush, sent in zip(ys, shown.to_dict("records"), gone[first:], strict=False):
        group = style.rank_set(rank_list(flush["group_ranks"]))
        cells = (
            f"{flush['bucket']} {flush['kind']}",
            flush["reason"] if sent else "not yet",
            flush["op"],
            group,
        )
        color = INK if sent else MUTED
        for cell, (x, room) in zip(cells, columns.values(), strict=True):
            sheet.text(x, y, cell or "–", color=color, room=room)
        nbytes = style.size(flush["bytes"]) if flush["bytes"] >= 0 else "–"
        sheet.text(550, y, nbytes, color=color, align="right")


def draw_owners(sheet: Sheet, at: Selection, flush: pd.Series, top: float) -> None:
    """A bar per parameter, cut where the `parameters` table says that ownership changes."""
    members = flush.members.splitlines()
    width = RIGHT - _OWNERS_LEFT
    sheet.title(_OWNERS_LEFT, top, f"Who owns bucket {flush.bucket}", count(len(members), "parameter"))
    names = members if len(members) <= _ROWS else members[: _ROWS - 1]
    table = at.trace.parameters
    table = table[table.parameter.isin(names) & (table.start >= 0)]
    if table.empty:
        sheet.notice(
            _OWNERS_LEFT, top + 16, width, 190, "This trace does not say which rank owns which slice."
        )
        return
    hint = f"each slice names its owner; rank {at.rank}'s is dark"
    sheet.text(_OWNERS_LEFT, top + 22, hint, size=11, color=MUTED, room=width)
    rows = table.to_dict("records")
    for row, name in enumerate(names):
        y = top + 44 + row * _PITCH
        sheet.text(_OWNERS_LEFT, y, name, size=11, room=216, keep_end=True)
        _draw_slices(sheet, [part for part in rows if part["parameter"] == name], at.rank, y)
    if len(members) > len(names):
        more = f"and {len(members) - len(names):,} more"
        sheet.text(_OWNERS_LEFT, top + 44 + len(names) * _PITCH, more, size=11, color=MUTED)


def _draw_slices(sheet: Sheet, parts: list[dict], rank: int, y: float) -> None:
    left, width = _OWNERS_LEFT + 222, RIGHT - _OWNERS_LEFT - 222
    # Ranks that hold different experts can use one name for them.
    holders = next((rank_list(part["holders"]) for part in parts if part["rank"] == rank), [])
    owners: dict[tuple[float, float], list[int]] = {}
    for part in parts:
        if part["stop"] > part["start"] and (not holders or part["rank"] in holders):
            share = width / part["numel"]
            owners.setdefault((left + part["start"] * share, left + part["stop"] * share), []).append(
                part["rank"]
            )
    if not owners:
        return
    color = kind_color(parts[0]["kind"])
    colors = [color if rank in ranks else tint(color) for ranks in owners.values()]
    starts, stops = np.array(list(owners)).T
    sheet.boxes(starts, stops, y - 9, y + 9, colors, edge=PAPER)
    for ((start, stop), ranks), fill in zip(owners.items(), colors, strict=True):
        text = str(ranks[0]) if len(ranks) == 1 else f"whole on {style.rank_set(ranks)}"
        if stop - start > 18:
            room = stop - start - 2
            sheet.text(
                (start + stop) / 2, y, text, size=11, color=style.ink_on(fill), align="center", room=room
            )
