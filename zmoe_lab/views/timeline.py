"""Where does the host wait, and what does it cost?"""

import numpy as np
import pandas as pd

from zmoe_lab.tables.data import TraceData
from zmoe_lab.views import style
from zmoe_lab.views.lanes import LANES, Timeline, timelines
from zmoe_lab.views.lettering import measure, shorten
from zmoe_lab.views.picture import Picture
from zmoe_lab.views.plot import Plot
from zmoe_lab.views.replay import Replay
from zmoe_lab.views.selection import Selection, choose, ranks_of, select, where
from zmoe_lab.views.sheet import LEFT, RIGHT, TOP, Sheet
from zmoe_lab.views.style import (
    BLUE,
    GREEN,
    GREY,
    INK,
    MUTED,
    PAPER,
    PINK,
    RED,
    RULE,
    WASH,
    count,
    duration,
    tint,
)

QUESTION = "Sync timeline: where does the host wait, and what does it cost?"
_COLORS = dict(zip(LANES, (GREEN, PINK, BLUE), strict=True))
_PHASE_NAMES = {
    "forward": ["forward", "fwd"],
    "backward": ["backward", "bwd"],
    "step": ["optimizer step", "step"],
}
_LISTED, _MOST_RANKS = 5, 16
_QUICK_REPLAY = 6000  # with more launches than this, only a chosen site is replayed


def sites_of(at: Selection) -> pd.DataFrame:
    """The lines that make this rank wait, the longest first."""
    sites = at.rows("syncs").groupby("site", sort=False).agg(
        total=("duration_us", "sum"), times=("op", "size"), op=("op", "first"), code=("code", "first"),
        by_engine=("by_engine", "first"),
    )  # fmt: skip
    return sites.sort_values("total", ascending=False, kind="stable")


def shown_timelines(at: Selection) -> dict[int, tuple[Timeline, float]]:
    """Those of the selected rank and as many of its neighbours as fit."""
    ranks = ranks_of(at.trace)
    first = ranks.index(at.rank) // _MOST_RANKS * _MOST_RANKS if at.rank in ranks else 0
    return timelines(at, ranks[first : first + _MOST_RANKS])


def sync_timeline(
    trace: TraceData, step: int | None = None, rank: int | None = None, *,
    zoom: tuple[float, float] | None = None, without: str | None = None,
) -> Picture:  # fmt: skip
    """The host and the device's streams through one step, and the lines that stall the host.

    `zoom` is a range of milliseconds. `without` is a `site` of the `syncs` table, or its end such as
    "gate.py:41": the step is then replayed without that wait.
    """
    at = select(trace, step, rank)
    found = shown_timelines(at)
    if at.rank not in found:
        return at.nothing(QUESTION, "syncs", "This trace holds no times for this step.")
    if zoom is not None and not -np.inf < zoom[0] < zoom[1] < np.inf:
        raise ValueError(f"`zoom` is (start, end) in milliseconds, with start before end, not {zoom!r}.")
    (mine, zero), sites = found.pop(at.rank), sites_of(at)
    waits = at.rows("syncs").sort_values("start_us", kind="stable").site
    names = sites.index.tolist()
    if without is not None and without not in names:
        without = next((site for site in names if site.endswith("/" + without)), without)
    without = choose("wait at", without, names, None)
    listed = names[:_LISTED] if without in (None, *names[:_LISTED]) else [*names[: _LISTED - 1], without]
    wanted = listed if len(mine.issue) <= _QUICK_REPLAY else [site for site in listed if site == without]
    replay = Replay(mine) if wanted and len(mine.issue) else None
    replayed = {site: replay.without((waits == site).to_numpy()) for site in wanted} if replay else {}

    lower = 150 if without in replayed else max(min(150, 50 * len(found)), 14 * len(found))
    sheet = Sheet(QUESTION, 432 + lower + 25 * max(2, len(listed)))
    longest = max(timeline.finish for timeline in (mine, *(other for other, _ in found.values())))
    limits = (zoom[0], zoom[1]) if zoom else (0.0, (longest or 1) / 1e3)
    plot = Plot(sheet, 132, TOP + 18, RIGHT - 132, 186 + lower, limits)
    sheet.title(LEFT, TOP, f"Rank {at.rank}")
    sheet.legend(RIGHT, TOP, {"host runs Python": RULE, "host computes": MUTED, "host waits": RED})
    _draw_phases(plot, at, zero, "host is in", ["start_us", "end_us"], plot.top)
    if at.trace.info.device != "cpu":
        _draw_phases(plot, at, zero, "device is in", ["device_start_us", "device_end_us"], plot.top + 160)
    _draw_lanes(plot, mine, plot.top + 46, 28)
    for index, table in enumerate(("kernels", "collectives", "transfers")):
        if table in ("kernels", *at.trace.info.lacks) and not (mine.lane == index).any():
            sheet.text(plot.left + 8, plot.top + 85 + 28 * index, style.UNRECORDED, size=11, color=MUTED)
    own = where(at.rows("kernels"), stream="host")
    plot.stretches(
        (own.start_us - zero) / 1e3, (own.end_us - zero) / 1e3, plot.top + 46, plot.top + 69, MUTED
    )
    _name_stalls(plot, mine, waits, names)
    if without in replayed:
        sheet.title(LEFT, plot.top + 202, "Replayed", f"without the wait at {style.short_site(without)}")
        _draw_lanes(plot, replayed[without], plot.top + 218, 28)
        if limits[0] <= (finish := replayed[without].finish / 1e3) <= limits[1]:
            sheet.line([plot.x(finish)] * 2, [plot.top + 214, plot.bottom], INK, 1.5)
    elif found:
        _draw_others(plot, {rank: timeline for rank, (timeline, _) in found.items()}, plot.top + 192)
    plot.x_axis(f"{at.clock} time since the step began (ms)")
    lengths = {site: timeline.length - mine.length for site, timeline in replayed.items()}
    _draw_sites(sheet, at, sites, listed, lengths, without, plot.bottom + 56)
    return sheet.finish(_answer(at, mine, sites, without, replayed), at.footer(timed=True))


def _answer(
    at: Selection, mine: Timeline, sites: pd.DataFrame, without: str | None, replayed: dict[str, Timeline]
) -> str:
    step = f"{duration(mine.length)} ({at.clock})"
    if without in replayed:
        after = replayed[without].length
        saved = 1 - after / mine.length
        effect = f"{style.percent(saved)} shorter" if saved >= 0.0005 else "no shorter"
        return (
            f"Without the wait at {style.short_site(without)} the step would take {duration(after)} "
            f"(modelled) instead of {duration(mine.length)}: {effect}"
        )
    if sites.empty:
        unseen = "syncs" in at.trace.info.lacks
        return f"The step takes {step}, and " + (
            "its host waits were not recorded" if unseen else "the host never waits"
        )
    times = {1: "once", 2: "twice"}.get(sites.times.sum()) or count(sites.times.sum(), "time")
    waited = f"The host waits {times}, for {duration(sites.total.sum())} in a step of {step}"
    if not replayed:
        return f"{waited}. It waits longest at {style.short_site(sites.index[0])}"
    # The longest wait is often not the costliest, since the device works through most of it.
    worst = min(replayed, key=lambda site: round(replayed[site].length - mine.length))
    line, saving = style.short_site(worst), _faster(replayed[worst].length - mine.length)
    saving += "" if at.clock == "modelled" else " (modelled)"
    if len(sites) == 1:
        return f"{waited}. Without that wait, at {line}, the step would be {saving}"
    return f"{waited}. {line} costs most: without it the step would be {saving}"


def _faster(change: float) -> str:
    return f"{duration(-change)} faster" if change < -0.5 else "no faster"


def _draw_phases(plot: Plot, at: Selection, zero: float, title: str, columns: list[str], top: float) -> None:
    """The host's phases or the device's. Between the two, one sees how far the host runs ahead."""
    phases = at.rows("phases").dropna(subset=columns).sort_values(columns)
    starts, ends = (plot.x((phases[column] - zero) / 1e3) for column in columns)
    plot.sheet.boxes(starts, ends, top, top + 18, PAPER, edge=GREY)
    free = plot.left
    for phase, start, end in zip(phases.phase, starts, ends, strict=True):
        fitting = [name for name in _PHASE_NAMES.get(phase, [phase]) if end - start > measure(name, 11) + 3]
        if start >= free and fitting:
            plot.sheet.text((start + end) / 2, top + 9, fitting[0], size=11, color=MUTED, align="center")
            free = end - 1
    if len(phases):
        plot.sheet.text(LEFT, top + 9, title, size=11, color=MUTED)


def _draw_lanes(plot: Plot, timeline: Timeline, top: float, pitch: float) -> None:
    """The host and the three kinds of stream. Tall lanes get names, and each stall shades those below."""
    tall, high = pitch > 14, pitch * 0.82
    waited = timeline.wait_end > timeline.wait_start
    waits = timeline.wait_start[waited] / 1e3, timeline.wait_end[waited] / 1e3
    if tall:
        tops = top + pitch * np.arange(4)
        plot.sheet.boxes(plot.left, plot.right, tops, tops + high, WASH)
        plot.stretches(*waits, top, top + 3 * pitch + high, tint(RED, 0.16))
        for name, y in zip(("host", *LANES), tops, strict=True):
            plot.sheet.text(LEFT, y + high / 2, name)
    plot.sheet.boxes(plot.x(0), plot.x(timeline.host_end / 1e3), top, top + high, RULE)
    plot.stretches(*waits, top, top + high, RED)
    for index, color in enumerate(_COLORS.values()):
        rows, y = timeline.lane == index, top + (index + 1) * pitch
        plot.stretches(timeline.start[rows] / 1e3, timeline.end[rows] / 1e3, y, y + high, color)


def _draw_others(plot: Plot, others: dict[int, Timeline], top: float) -> None:
    pitch = min(48, (plot.bottom - top) / len(others))
    for index, (rank, timeline) in enumerate(others.items()):
        y = top + index * pitch
        _draw_lanes(plot, timeline, y, pitch * 0.2)
        plot.sheet.text(LEFT, y + pitch * 0.4, f"rank {rank}", size=min(11, pitch), color=MUTED)


def _name_stalls(plot: Plot, timeline: Timeline, waits: pd.Series, names: list[str]) -> None:
    """Put its line above each stall in sight, the longest first, as far as there is room."""
    starts, ends = timeline.wait_start / 1e3, timeline.wait_end / 1e3
    seen = np.flatnonzero((ends >= plot.xlim[0]) & (starts <= plot.xlim[1]))
    middles = (plot.x(starts) + plot.x(ends)) / 2
    marks = np.unique(middles[seen].round())
    plot.sheet.rules(marks, marks, plot.top + 40, plot.top + 46, RED)
    taken: list[tuple[float, float]] = []
    for wait in seen[np.argsort(starts[seen] - ends[seen], kind="stable")][:60]:
        site = waits.iloc[wait]
        for text in (shorten(style.short_site(site), 150, 11), f"#{names.index(site) + 1}"):
            half = measure(text, 11) / 2 + 4
            x = float(np.clip(middles[wait], plot.left + half - 4, plot.right - half + 4))
            if all(x + half <= left or x - half >= right for left, right in taken):
                plot.sheet.text(x, plot.top + 32, text, size=11, color=RED, align="center")
                taken.append((x - half, x + half))
                break


def _draw_sites(
    sheet: Sheet, at: Selection, sites: pd.DataFrame, listed: list[str], changes: dict[str, float],
    without: str | None, top: float,
) -> None:  # fmt: skip
    part = f"the longest {len(listed)} of {len(sites)}" if len(sites) > len(listed) else ""
    sheet.title(LEFT, top, "Lines that wait", part, room=400)
    if sites.empty:
        reason = at.trace.info.lacks.get("syncs", "No line made the host wait for the device in this step.")
        sheet.notice(LEFT, top + 16, RIGHT - LEFT, 48, reason)
        return
    sheet.text(640, top, "host waits", size=11, color=MUTED)
    sheet.text(RIGHT - 6, top, "step without it (modelled)", size=11, color=MUTED, align="right")
    places = {site: place for place, site in enumerate(sites.index)}
    for row, site in enumerate(listed):
        y, found = top + 27 + row * 25, sites.iloc[places[site]]
        if site == without:
            sheet.card(LEFT - 4, y - 12, RIGHT - LEFT + 4, 24, PAPER, INK)
        sheet.text(LEFT, y, f"#{places[site] + 1}", color=RED, bold=True, room=34)
        used = sheet.text(60, y, style.short_site(site), bold=True, room=300) + 10
        code = ("(engine) " if found.by_engine else "") + (found.code or found.op)
        sheet.text(60 + used, y, code, color=MUTED, room=566 - used)
        end = 640 + 90 * found.total / (sites.total.max() or 1)
        sheet.boxes(640, end + 1, y - 7, y + 7, RED)
        sheet.text(end + 7, y, f"{duration(found.total)}, {found.times:,}×", room=860 - end)
        change = changes.get(site)
        saving = "not replayed" if change is None else _faster(change)
        sheet.text(RIGHT - 6, y, saving, color=INK if "s faster" in saving else MUTED, align="right")
