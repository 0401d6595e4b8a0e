"""When does each gradient leave, and does that overlap backward?"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from zmoe_lab.events import CONTROL_GROUP
from zmoe_lab.tables.data import TraceData
from zmoe_lab.tables.evidence import rank_list
from zmoe_lab.tables.words import count
from zmoe_lab.views import intervals, style
from zmoe_lab.views.bucket_details import draw_flush_list, draw_owners, kind_color
from zmoe_lab.views.lanes import launch_latency
from zmoe_lab.views.picture import Picture
from zmoe_lab.views.plot import Plot, span
from zmoe_lab.views.selection import Selection, choose, select, where
from zmoe_lab.views.sheet import LEFT, RIGHT, TOP, Sheet
from zmoe_lab.views.style import GREEN, GREY, INK, MUTED, PAPER, RED, RULE, tint

QUESTION = "Bucket flushes: when does each gradient leave, and does that overlap backward?"


@dataclass(frozen=True)
class Backward:
    """One backward pass on one rank. Times are microseconds."""

    micro: int
    flushes: pd.DataFrame
    fills: pd.DataFrame
    busy: tuple[np.ndarray, np.ndarray]  # the intervals in which backward was computing
    exact: bool  # if not, `busy` is all the time up to the last gradient


def micro_batches(at: Selection) -> list[int]:
    return sorted(at.rows("buckets").micro.unique().tolist())


def backward_pass(at: Selection, micro: int | None) -> Backward:
    micros = micro_batches(at)
    micro = choose("flush in micro-batch", micro, micros, max(micros, default=0))
    flushes, fills = where(at.rows("buckets"), micro=micro), where(at.rows("fills"), micro=micro)
    phase = where(at.rows("phases"), micro=micro, phase="backward")
    start, end = phase.start_us.min(), phase.end_us.max()
    kernels = at.rows("kernels")
    kernels = kernels[(kernels.stream != "host") & kernels.issue_us.between(start, end)]
    if len(kernels):
        starts, ends = kernels.start_us.to_numpy(), kernels.end_us.to_numpy()
        if at.trace.info.overlap_comm:  # a gap until the host launches the next kernel is backward's own time
            issues = kernels.issue_us.to_numpy()
            launched = issues + launch_latency(issues, starts)
            starts, ends = np.r_[starts, ends[:-1]], np.r_[ends, np.minimum(starts, launched)[1:]]
        busy = intervals.merged(starts, ends)
    else:
        arrivals = fills.time_us if len(fills) else flushes.flush_us
        busy = intervals.merged([np.fmin(start, arrivals.min())], [arrivals.max()])
        if not at.trace.info.overlap_comm:  # backward stands still for each collective
            busy = intervals.outside(busy, (flushes.start_us, flushes.end_us))
    mixed = flushes.bucket.map(fills.groupby("bucket").kind.nunique()) > 1  # as DeepSpeed's can be
    flushes = flushes.assign(kind=flushes.kind.mask(mixed, "mixed")).reset_index(drop=True)
    return Backward(micro, flushes, fills, busy, len(kernels) > 0 or not at.trace.info.overlap_comm)


def bucket_flushes(
    trace: TraceData, step: int | None = None, rank: int | None = None, *,
    micro: int | None = None, upto: int | None = None, bucket: int | None = None,
) -> Picture:  # fmt: skip
    """Buckets filling and leaving through one backward pass, by default the step's last.

    `upto` stops the pass after that many gradients. `bucket` is the one whose owners are shown.
    """
    at = select(trace, step, rank)
    if not micro_batches(at):
        return at.nothing(
            QUESTION, "buckets", "No gradient bucket was flushed. Did the run call `engine.backward`?"
        )
    run = backward_pass(at, micro)
    total = len(run.fills)
    upto = choose("gradient number", upto, list(range(1, total + 1)), total)
    newest = run.fills.iloc[upto - 1] if upto < total else None
    numbers = run.flushes.bucket.tolist()
    filling = newest.bucket if newest is not None and newest.bucket in numbers else numbers[0]
    chosen = numbers.index(choose("bucket", bucket, numbers, filling))
    arrived = run.fills.iloc[:upto]
    gone = ~run.flushes.bucket.isin(run.fills.bucket.iloc[upto:]).to_numpy()
    if newest is not None:
        gone &= ~(run.flushes.flush_us > arrived.time_us.max()).to_numpy() | (run.flushes.bucket == filling)

    sheet = Sheet(QUESTION, 660)
    _draw_timeline(sheet, at, run, upto, np.asarray(gone))
    draw_flush_list(sheet, run.flushes, np.asarray(gone), chosen, top=398)
    draw_owners(sheet, at, run.flushes.iloc[chosen], top=398)
    headline = _answer(at, run) if newest is None else _progress(run, arrived, int(gone.sum()))
    return sheet.finish(headline, at.footer(f"micro-batch {run.micro}", timed=True))


def _answer(at: Selection, run: Backward) -> str:
    flushes = run.flushes
    moved = f" ({style.size(flushes.bytes.sum())})" if (flushes.bytes >= 0).all() else ""
    sent = f"The gradients leave in {count(len(flushes), 'bucket')}{moved}"
    if all(len(rank_list(group)) == 1 for group in flushes.group_ranks.unique()):
        return f"{sent}, but each has one holder, so nothing travels and there is nothing to overlap"
    talking = intervals.covered(flushes.start_us, flushes.end_us)
    if not talking or not len(run.busy[0]):
        return f"{sent}. This trace does not say how long their collectives took"
    exposed = intervals.covered(*intervals.outside((flushes.start_us, flushes.end_us), run.busy))
    hidden = "overlaps backward" if run.exact else "comes before the last gradient"
    return (
        f"{sent}: {style.percent(1 - exposed / talking)} of their communication {hidden}, "
        f"and {style.duration(exposed)} ({at.clock}) does not"
    )


def _progress(run: Backward, arrived: pd.DataFrame, gone: int) -> str:
    newest = arrived.iloc[-1]
    held = where(arrived, bucket=newest.bucket).numel.sum()
    capacity = where(run.flushes, bucket=newest.bucket).capacity.max()
    room = f" (the limit is {capacity:,})" if capacity > 0 else ""
    return (
        f"Gradient {len(arrived)} of {len(run.fills)} brings bucket {newest.bucket} to "
        f"{held:,} elements{room}; {gone} of {len(run.flushes)} buckets sent. It is {newest.parameter}"
    )


def _draw_timeline(sheet: Sheet, at: Selection, run: Backward, upto: int, gone: np.ndarray) -> None:
    flushes = run.flushes
    # `flush_us` is the host's time, and the host can run far ahead of the device. So a flush may extend the
    # axis to the right, but not to the left.
    times = np.r_[run.fills.time_us, flushes.start_us, flushes.end_us, *run.busy]
    times = np.r_[times, np.maximum(flushes.flush_us.max(), np.nanmin(times, initial=np.inf))]
    sheet.title(LEFT, TOP + 2, "Backward, gradient by gradient", "a stripe is one parameter; ▼ is a flush")
    if not np.isfinite(times).any():
        sheet.notice(LEFT, TOP + 20, RIGHT - LEFT, 230, "This trace has no times for its buckets.")
        return
    zero = np.nanmin(times)
    limits = span((times - zero) / 1e3, margin=0.01)
    plot = Plot(sheet, 140, TOP + 22, RIGHT - 140, 204, limits)

    def ms(microseconds: object) -> np.ndarray:
        return (np.asarray(microseconds, float) - zero) / 1e3

    now = run.fills.time_us.iloc[:upto].max() if upto < len(run.fills) else np.inf
    sheet.text(LEFT, plot.top + 9, "backward")
    plot.stretches(ms(run.busy[0]), ms(run.busy[1]), plot.top, plot.top + 18, tint(GREEN))
    begun = run.busy[0] < now
    plot.stretches(
        ms(run.busy[0][begun]), ms(np.minimum(run.busy[1][begun], now)), plot.top, plot.top + 18, GREEN
    )

    calls = where(at.rows("collectives"), micro=run.micro, phase="backward")
    calls = calls[calls.op.isin(["all_to_all", "all_gather"]) & (calls.group != CONTROL_GROUP)]
    held_up = intervals.outside((calls.start_us, calls.end_us), run.busy)
    plot.stretches(ms(held_up[0]), ms(held_up[1]), plot.top + 5, plot.top + 13, GREY)

    fills = run.fills.assign(time_ms=ms(run.fills.time_us), arrived=np.arange(len(run.fills)) < upto)
    last_fill = flushes.bucket.map(fills.groupby("bucket").time_us.max())
    leaves = pd.Series(ms(np.fmax(flushes.flush_us, last_fill)), flushes.bucket).groupby(level=0).max()
    fills["level"] = fills.groupby("bucket").numel.cumsum()
    shared = (flushes.kind == "mixed").any()
    lanes = {"shared": fills} if shared else {str(kind): rows for kind, rows in fills.groupby("kind")}
    lane_height, wire = 136 / max(1, len(lanes)), plot.bottom - 32
    for row, (name, rows) in enumerate(lanes.items()):
        lane = Plot(sheet, plot.left, plot.top + 30 + row * lane_height, plot.width, lane_height - 12, limits)
        _draw_fills(lane, name, rows, leaves, flushes.capacity.max(), float(ms(now)))

    _draw_collectives(plot, flushes, gone, plot.x(ms(flushes.start_us)), plot.x(ms(flushes.end_us)), wire)
    exposed = intervals.outside((flushes.start_us[gone], flushes.end_us[gone]), run.busy)
    plot.stretches(ms(exposed[0]), ms(exposed[1]), wire + 24, wire + 29, RED)
    kinds = sorted({*fills.kind.unique(), *flushes.kind.unique()})
    legend = {kind: kind_color(kind) for kind in kinds} | {"not overlapped": RED}
    if len(held_up[0]):
        legend = {
            f"waits for {calls.op.iloc[0] if calls.op.nunique() == 1 else 'other ranks'}": GREY
        } | legend
    sheet.legend(RIGHT, TOP + 2, legend)
    plot.x_axis(f"{at.clock} time since backward began (ms)")
    if np.isfinite(now):
        plot.cursor(float(ms(now)), INK)


def _draw_collectives(
    plot: Plot, flushes: pd.DataFrame, gone: np.ndarray, starts: np.ndarray, ends: np.ndarray, top: float
) -> None:
    """Measured collectives can be in flight together, and then share the lane's height."""
    sheet = plot.sheet
    sheet.text(LEFT, top + 11, "collectives")
    tracks, free = np.zeros(len(flushes)), [0.0] * 6
    for index in np.argsort(starts):
        track = next((track for track, end in enumerate(free) if end <= starts[index] + 0.5), 0)
        tracks[index], free[track] = track, ends[index]
    high = 22 / (tracks.max() + 1)
    colors = [kind_color(kind) if sent else RULE for kind, sent in zip(flushes.kind, gone, strict=True)]
    tops = top + tracks * high
    sheet.boxes(starts, np.maximum(ends, starts + 2), tops, tops + high, colors, edge=PAPER)
    for name, start, end, y, color in zip(map(str, flushes.bucket), starts, ends, tops, colors, strict=True):
        if high >= 11 and end - start > 4 + 7 * len(name):
            sheet.text(
                (start + end) / 2, y + high / 2, name, size=11, color=style.ink_on(color), align="center"
            )


def _draw_fills(
    lane: Plot, name: str, fills: pd.DataFrame, leaves: pd.Series, capacity: int, now: float
) -> None:
    """Each gradient is a stripe that lies in its bucket from its arrival until the bucket leaves."""
    sheet, fullest = lane.sheet, max(1, fills.level.max())
    in_sight = 0 < capacity <= 4 * fullest
    lane.ylim = (0, max(fullest, capacity) if in_sight else fullest)
    middle = lane.top + lane.height / 2
    sheet.text(LEFT, middle - 15, f"{name} bucket", room=110)
    scale = f"limit {capacity:,}" if in_sight else f"up to {fullest:,}"
    sheet.text(LEFT, middle + 1, scale, size=11, color=MUTED, room=112)
    sheet.text(LEFT, middle + 15, "elements", size=11, color=MUTED)
    sheet.line([lane.left, lane.right], [lane.bottom] * 2, GREY)
    left = lane.x(fills.time_ms)
    right = np.fmax(lane.x(fills.bucket.map(leaves)), left)
    left = np.minimum(left, right - 3)  # the gradient that fills a bucket leaves at once
    tops, bottoms = lane.y(fills.level), lane.y(fills.level - fills.numel)
    sheet.boxes(left, right, tops, bottoms, RULE)
    so_far = np.where(fills.arrived, np.minimum(right, np.maximum(lane.x(now), left + 3)), np.nan)
    stripe = np.cumsum(tops - bottoms < -1.5)  # one too thin to see takes its neighbour's shade
    shades = {kind: (tint(kind_color(kind), 0.6), kind_color(kind)) for kind in fills.kind.unique()}
    colors = [shades[kind][number % 2] for kind, number in zip(fills.kind.tolist(), stripe, strict=True)]
    sheet.boxes(left, so_far, tops, bottoms, colors)
    departures = np.unique(right[fills.arrived & (right <= lane.x(now))])
    sheet.rules(departures, departures, lane.top + 2, lane.bottom + 5, INK)
    sheet.dots(departures, np.full(len(departures), lane.bottom + 5), INK, marker="v")
    if in_sight:
        lane.level(capacity, MUTED)
