"""One rank's step: the host, and the device's three kinds of stream."""

from dataclasses import replace

import numpy as np

from zmoe_lab.events import CONTROL_GROUP, LATE_CHECK
from zmoe_lab.views import style
from zmoe_lab.views.scenes import intervals
from zmoe_lab.views.scenes.scene import Boxes, Chart, Labels, Mark, Quantity, Rows, Scale, lanes, rules
from zmoe_lab.views.scenes.selection import Selection, ViewSource, where, whole
from zmoe_lab.views.scenes.stops import stops_in
from zmoe_lab.views.scenes.timeline import rows
from zmoe_lab.views.scenes.timeline.lanes import LANES, TABLES, Timeline, beginnings, timelines, waits_of
from zmoe_lab.views.style import BLUE, GREEN, GREY, INK, MUTED, ORANGE, PINK, RED, RULE, WASH, tint

GUTTER = 98
_COLORS = (GREEN, PINK, BLUE)
_PITCH, _HIGH, _HOST = 23, 19, 36
_MOST_LABELS, _MOST_STRETCHES = 400, 3000


def chart(at: Selection, x: Scale) -> Chart:
    timeline, begins = timelines(at.source, at.step)[at.rank], beginnings(at.source, at.step)[at.rank]
    shift = begins - timeline.zero  # from the rank's clock to the chart's
    names = {name: _HOST + _PITCH * row + _HIGH / 2 for row, name in enumerate(("host", *LANES))}
    waits, own = waits_of(at.source, at.step, at.rank), at.rows("kernels").where(stream="host")
    marks = _host(timeline, begins, _HOST, rows.wait_rows(at.source, waits, timeline))
    spans = (own.start_us + shift) / 1e3, (own.end_us + shift) / 1e3
    marks.insert(-1, Boxes(*spans, _HOST, _HOST + _HIGH, MUTED, rows.kernel_rows(own), own.name))
    marks += _messages(at, shift)
    for lane, table in enumerate(TABLES):
        marks += _lane(at.source, timeline, lane, begins)
        if table in ("kernels", *at.trace.info.lacks) and not (timeline.lane == lane).any():
            marks.append(Labels(x.low, names[LANES[lane]], style.UNRECORDED, align="left"))

    height = _HOST + 4 * _PITCH
    sides = {"host is in": ("", 0), "device is in": ("device_", height)}
    for name, (prefix, top) in list(sides.items())[: 1 if at.trace.info.device == "cpu" else 2]:
        if (phases := _phases(at, prefix, shift, top, begins + timeline.host_end)) is not None:
            marks.append(phases)
            names[name], height = top + 8, max(height, top + 19)
    longest = np.argsort(-waits.duration_us, kind="stable")[:_MOST_LABELS]
    middles = (begins + (timeline.wait_start + timeline.wait_end) / 2) / 1e3
    sites = [style.short_site(site) for site in waits.site[longest]]
    marks += [
        rules(middles, middles, _HOST - 4, _HOST, RED),
        Labels(middles[longest], _HOST - 11, sites, RED),
    ]
    marks += stopped(at.source, at.step, at.rank, _HOST, _HOST + 3 * _PITCH + _HIGH)
    legend = {"host runs Python": RULE, "host computes": MUTED, "host waits": RED, "waits for a rank": ORANGE}
    return Chart(
        f"Rank {at.rank}",
        x=x,
        y=lanes(height, names),
        marks=marks,
        height=height,
        gutter=GUTTER,
        legend=legend,
    )


def replayed_chart(at: Selection, x: Scale, timeline: Timeline, site: str) -> Chart:
    begins = beginnings(at.source, at.step)[at.rank]
    marks = _host(timeline, begins, 0, None)
    for lane, color in enumerate(_COLORS):
        work, top = timeline.lane == lane, _PITCH * (lane + 1)
        starts, ends = intervals.coarse(
            *intervals.merged(timeline.start[work], timeline.end[work]), _MOST_STRETCHES
        )
        marks.append(Boxes((begins + starts) / 1e3, (begins + ends) / 1e3, top, top + _HIGH, color))
    finish, height = (begins + timeline.finish) / 1e3, 4 * _PITCH
    marks.append(rules(finish, finish, 0, height, INK, 1.5))
    y = lanes(height, {name: _PITCH * row + _HIGH / 2 for row, name in enumerate(("host", *LANES))})
    note = f"without the wait at {style.short_site(site)} (modelled)"
    return Chart("Replayed", note, x=x, y=y, marks=marks, height=height, gutter=GUTTER)


def _host(timeline: Timeline, begins: float, top: float, about: Rows | None) -> list[Mark]:
    """The lanes' backgrounds and the host's lane. Each wait shades the lanes below."""
    tops = top + _PITCH * np.arange(4)
    starts, ends = (begins + timeline.wait_start) / 1e3, (begins + timeline.wait_end) / 1e3
    ends = np.where((ends > starts) | (about is not None), ends, np.nan)  # a replay's removed waits
    return [
        Boxes(-np.inf, np.inf, tops, tops + _HIGH, WASH),
        Boxes(starts, ends, top, tops[-1] + _HIGH, tint(RED, 0.16), least=0),
        Boxes(begins / 1e3, (begins + timeline.host_end) / 1e3, top, top + _HIGH, RULE),
        Boxes(starts, ends, top, top + _HIGH, RED, about, least=1.5),
    ]


def _messages(at: Selection, shift: float) -> list[Mark]:
    """The engine's messages between hosts. One for which the host does not stop is drawn thin."""
    calls = rows.joint(at.source)[at.rows("collectives").where(group=CONTROL_GROUP).index]
    tops = np.where(calls.label == LATE_CHECK, _HOST + _HIGH - 4, _HOST)
    about = replace(rows.collective_rows(calls), title="The hosts check that they agree")
    spans = (calls.start_us + shift) / 1e3, (calls.end_us + shift) / 1e3
    return [Boxes(*spans, tops, _HOST + _HIGH, ORANGE, about, least=1.5)]


def _lane(source: ViewSource, timeline: Timeline, lane: int, begins: float) -> list[Mark]:
    work, top = timeline.lane == lane, _HOST + _PITCH * (lane + 1)
    starts, ends = (begins + timeline.start[work]) / 1e3, (begins + timeline.end[work]) / 1e3
    if LANES[lane] != "communication":
        table = whole(source, TABLES[lane])[timeline.row[work]]
        about = rows.kernel_rows(table) if LANES[lane] == "compute" else rows.transfer_rows(table)
        return [Boxes(starts, ends, top, top + _HIGH, _COLORS[lane], about, about.title)]
    calls = rows.joint(source)[timeline.row[work]]
    ready = np.minimum(ends, starts + calls.waited_us / 1e3)
    return [
        Boxes(starts, ends, top, top + _HIGH, PINK, rows.collective_rows(calls), rows.names_of(calls)),
        Boxes(starts, ready, top + _HIGH - 5, top + _HIGH, ORANGE, least=0),
    ]


def _phases(at: Selection, prefix: str, shift: float, top: float, host_end: float) -> Boxes | None:
    """The host's phases or the device's. Between the two, one sees how far the host runs ahead."""
    phases = at.rows("phases")
    starts, ends = (getattr(phases, prefix + edge) + shift for edge in ("start_us", "end_us"))
    if np.isnan(starts).all():
        return None
    names = np.where(phases.phase == "step", "optimizer step", phases.phase)
    about = Rows(names, {"micro-batch": phases.micro, "duration": Quantity(ends - starts, "microseconds")})
    return Boxes(
        starts / 1e3, np.where(np.isnan(ends), host_end, ends) / 1e3, top, top + 16, WASH, about, names, GREY
    )


def stopped(source: ViewSource, step: int, rank: int, top: float, bottom: float) -> list[Mark]:
    """If the rank crashed or hung in this step, a band from its last move to the end of the chart."""
    if (ended := stops_in(source, step)).empty or (ended := where(ended, rank=rank)).empty:
        return []
    row, timeline = ended.iloc[0], timelines(source, step)[rank]
    last = timeline.host_end
    if row.call >= 0:
        last = np.fmax(last, source.trace.collectives.issue_us[row.call] - timeline.zero)
    fields = {"in": row.collective, "tensor on": row.device, "line": row.site, "error": row.error}
    words = "still running" if row.how == "running" else "✗ stopped"
    about = Rows(
        f"Rank {rank}: {words.removeprefix('✗ ')}", fields, {"collective": row.call, "site": row.site}
    )
    start = (beginnings(source, step)[rank] + last) / 1e3
    label = f"{words} in {row.collective.split()[0]}" if row.collective else words
    return [Boxes([start], np.inf, top, bottom, tint(RED, 0.25), about, label, RED, least=4)]
