"""Two runs on the same axes."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from zmoe_lab.events import CONTROL_GROUP
from zmoe_lab.tables.data import TraceData
from zmoe_lab.views import footprint, style
from zmoe_lab.views.lanes import timelines
from zmoe_lab.views.picture import Picture
from zmoe_lab.views.plot import Plot, span, step_span
from zmoe_lab.views.selection import Selection, as_trace, describe, last_step, select, steps_of, where
from zmoe_lab.views.sheet import LEFT, RIGHT, TOP, Sheet
from zmoe_lab.views.style import BLUE, GREEN, MUTED, ORANGE, PINK, number

_COLORS = (BLUE, ORANGE, GREEN, PINK)
_COLUMN = 328
Figures = dict[str, float]


def compare(
    *runs: TraceData, names: Sequence[str] | None = None, step: int | None = None, rank: int | None = None
) -> Picture:
    """Two to four traces or runs: their curves, and one step's memory, time and traffic on one rank.

    The step is by default the last that all of them finished.
    """
    if not 2 <= len(runs) <= len(_COLORS):
        raise ValueError(f"`compare` takes 2 to {len(_COLORS)} runs, and was given {len(runs)}.")
    traces = [as_trace(run) for run in runs]
    names = [str(name) for name in names] if names is not None else _names(traces)
    if len(names) != len(traces):
        raise ValueError(f"`names` has {len(names)} entries for {len(traces)} runs.")
    if step is None:
        shared = set.intersection(*({s for s in steps_of(t) if s <= (last_step(t) or 0)} for t in traces))
        step = max(shared, default=None)
    chosen = [select(trace, step, rank) for trace in traces]

    sheet = Sheet("Compare: how do these runs differ?", 660)
    pitch = (RIGHT - LEFT) / len(traces)
    for index, (name, trace) in enumerate(zip(names, traces, strict=True)):
        x = LEFT + index * pitch
        sheet.boxes(x, x + 14, TOP - 11, TOP + 3, _COLORS[index])
        sheet.title(x + 21, TOP - 4, name, describe(trace), room=pitch - 34)
    curves = {
        ("Loss", "mean over ranks"): [trace.steps.groupby("step").loss.mean() for trace in traces],
        ("Gradient norm", "the engine's, L2"): [
            trace.norms.groupby("step").reported.first() for trace in traces
        ],
        ("Scaling", "worst measured ÷ expected"): [_worst_ratio(trace.scaling) for trace in traces],
    }
    for column, ((title, unit), series) in enumerate(curves.items()):
        _draw_curves(Plot(sheet, 68 + column * _COLUMN, TOP + 48, 252, 156), title, unit, series)
    memory, time, traffic = ([measure(at) for at in chosen] for measure in (_memory, _time, _traffic))
    clocks = " and ".join(sorted({at.clock for at in chosen}))
    _draw_bars(sheet, LEFT, "Memory", "the most in a step", memory, timed=False)
    _draw_bars(sheet, LEFT + _COLUMN, "Time", clocks, time, timed=True)
    _draw_bars(sheet, LEFT + 2 * _COLUMN, "Traffic", "tensor bytes in a step", traffic, timed=False)

    ratios = curves["Scaling", "worst measured ÷ expected"]
    headline = _answer(names, chosen, ratios, [m | t for m, t in zip(memory, time, strict=True)], traffic)
    steps = " and ".join(dict.fromkeys(str(at.step) for at in chosen))
    return sheet.finish(headline, f"the bars show step {steps}, rank {chosen[0].rank} · time is {clocks}")


def _names(traces: list[TraceData]) -> list[str]:
    """What sets each run apart, or else letters."""
    words = [describe(trace).split(", ") for trace in traces]
    names = [", ".join(word for word in mine if not all(word in other for other in words)) for mine in words]
    return (
        names if all(names) and len(set(names)) == len(names) else [f"Run {c}" for c in "ABCD"[: len(traces)]]
    )


def _worst_ratio(scaling: pd.DataFrame) -> pd.Series:
    ends = scaling.groupby("step").ratio.agg(["min", "max"])
    return ends["max"].where(ends["max"] * ends["min"] >= 1, ends["min"])


def _memory(at: Selection) -> Figures:
    rows = at.rows("memory")
    if rows.empty:
        return {}
    device = where(rows, place="device")
    most = footprint.held(device).max().fillna(0)
    return {
        "device peak": footprint.peak(device),
        **{kind: most[kind] for kind in (*footprint.STATES, "activations")},
        "host": footprint.peak(where(rows, place="host")),
    }


def _time(at: Selection) -> Figures:
    found = timelines(at, [at.rank])
    if not found:
        return {}
    timeline = found[at.rank][0]
    durations = np.bincount(timeline.lane, timeline.end - timeline.start, minlength=3)
    lanes = dict(zip(("compute", "collectives", "copies"), durations, strict=True)) if durations.any() else {}
    waits = {} if "syncs" in at.trace.info.lacks else {"host waits": at.rows("syncs").duration_us.sum()}
    return {"step": timeline.length, **waits, **lanes}


def _traffic(at: Selection) -> Figures:
    calls, copies = at.rows("collectives"), at.rows("transfers")
    calls = calls[(calls.group != CONTROL_GROUP) & (calls.bytes > 0)]
    moved = pd.concat(
        [calls.groupby("op").bytes.sum(), copies[copies.bytes > 0].groupby("direction").bytes.sum()]
    )
    return {str(name): nbytes for name, nbytes in moved.items()}


def _answer(
    names: list[str],
    chosen: list[Selection],
    ratios: list[pd.Series],
    costs: list[Figures],
    traffic: list[Figures],
) -> str:
    """The headline, which compares the first run with the last. A fault comes before a cost."""

    def pair(values: Sequence[float]) -> tuple[float, float]:
        return values[0], values[-1]

    norms = [at.rows("norms") for at in chosen]
    facts = [
        (
            "gradients scaled",
            pair([r.get(at.step, math.nan) for r, at in zip(ratios, chosen, strict=True)]),
            "{}×",
        ),
        ("norm ÷ true norm", pair([(rows.reported / rows.true).mean() for rows in norms]), "{}"),
        ("device peak", pair([cost.get("device peak", math.nan) for cost in costs]), style.size),
        (f"{chosen[0].clock} step", pair([cost.get("step", math.nan) for cost in costs]), style.duration),
        ("traffic", pair([sum(moved.values()) if moved else math.nan for moved in traffic]), style.size),
        ("loss", pair([at.all_ranks("steps").loss.mean() for at in chosen]), "{}"),
    ]
    known = [(name, a, b, word) for name, (a, b), word in facts if not math.isnan(a + b)]
    if chosen[0].clock != chosen[-1].clock:
        known = [fact for fact in known if fact[3] is not style.duration]
    parts = [
        f"{name} " + " → ".join(word(v) if callable(word) else str(word).format(number(v)) for v in (a, b))
        for name, a, b, word in known
        if not math.isclose(a, b, rel_tol=0.01)
    ]
    if not known:
        return f"{names[0]} and {names[-1]} have no recorded figure in common"
    if not parts:
        return f"{names[0]} and {names[-1]} agree to 1% in " + ", ".join(fact[0] for fact in known)
    return f"From {names[0]} to {names[-1]}: " + ", ".join(parts[:3])


def _draw_curves(plot: Plot, title: str, unit: str, series: list[pd.Series]) -> None:
    if not any(np.isfinite(values).any() for values in series):
        plot.sheet.title(plot.left - 44, plot.top - 18, title)
        plot.sheet.notice(plot.left - 44, plot.top, plot.width + 44, plot.height, "No run recorded this.")
        return
    plot.xlim, plot.ylim = step_span(*(values.index for values in series)), span(*series)
    plot.y_axis(title, unit)
    for index, values in enumerate(series):  # later curves are thinner, so that equal ones all show
        plot.curve(values.index, values, _COLORS[index], width=1.6 + 2.4 * (1 - index / (len(series) - 1)))
    plot.x_axis("step", whole=True)


def _draw_bars(sheet: Sheet, left: float, title: str, note: str, runs: list[Figures], timed: bool) -> None:
    top, height, word = 396, 224, style.duration if timed else style.size
    sheet.title(left, top - 14, title, note, room=_COLUMN - 32)
    totals = {name: max(run.get(name, 0) for run in runs) for run in runs for name in run}
    names = [name for name, most in totals.items() if most > 0][: height // (12 * len(runs) + 4)]
    if not names:
        sheet.notice(left, top, _COLUMN - 32, height, "No run recorded this.")
        return
    plot = Plot(sheet, left + 100, top, 126, height, (0, max(totals.values())))
    pitch = min(height / len(names), 18 * len(runs) + 10)
    thick = (pitch - 4) / len(runs) if pitch < 14 * len(runs) + 8 else (pitch - 8) / len(runs)
    for row, name in enumerate(names):
        sheet.text(left, top + row * pitch + thick * len(runs) / 2, name, room=96)
        for index, run in enumerate(runs):
            y, value = top + row * pitch + index * thick, run.get(name, 0 if run and not timed else math.nan)
            end = plot.x(np.nan_to_num(value))
            sheet.boxes(plot.left, end, y, y + thick - 1, _COLORS[index])
            sheet.text(
                end + 5, y + thick / 2, word(value) if value >= 0 else style.UNRECORDED, size=11, color=MUTED
            )
