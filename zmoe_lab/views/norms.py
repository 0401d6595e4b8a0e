"""How do per-rank norms become one clip factor?"""

import math

import numpy as np
import pandas as pd

from zmoe_lab.checks.optimizer.common import clip_factor
from zmoe_lab.events import CONTROL_GROUP
from zmoe_lab.tables.data import TraceData
from zmoe_lab.tables.evidence import rank_list
from zmoe_lab.tables.rounding import norm_tolerance
from zmoe_lab.tables.words import count
from zmoe_lab.views import style
from zmoe_lab.views.picture import Picture
from zmoe_lab.views.plot import Plot, span, step_span
from zmoe_lab.views.selection import Selection, select, where
from zmoe_lab.views.sheet import LEFT, RIGHT, TOP, Sheet
from zmoe_lab.views.style import GREEN, GREY, INK, KINDS, MUTED, PINK, RED, number, tint

QUESTION = "Norm averaging: how do per-rank norms become one clip factor?"
_MOST_REDUCTIONS = 4
_UNSEEN = {  # why a framework's norm comes with no collective
    "ddp": "Under DDP each rank holds the whole gradient, so its norm needs no reduction.",
    "fsdp2": "Under FSDP2, a sum of the shares is made in C++, where the tracer cannot see it.",
}
_EPSILON = 1e-6  # what engines add to the norm before dividing by it


def norm_averaging(trace: TraceData, step: int | None = None, rank: int | None = None) -> Picture:
    """Each rank's share of the squared norm, the reductions that join them, and the result."""
    at = select(trace, step, rank)
    if at.rows("norms").empty:
        return at.nothing(QUESTION, "norms", "No optimizer step finished, so no norm was taken.")
    rows = _judged(at.all_ranks("norms").sort_values("rank"), norm_tolerance(at.trace.info))
    row, wrong = where(rows, rank=at.rank).iloc[-1], rows[rows.norm_is_off | rows.clip_is_off]
    plain_mean = float(np.sqrt(rows.dense_sq.fillna(0) + rows.expert_sq.fillna(0)).mean())

    sheet = Sheet(QUESTION, 670)
    shares = Plot(sheet, 82, TOP + 46, 290, 196, ylim=(-len(rows) + 0.5, 0.5))
    _draw_shares(shares, at, rows)
    _draw_reductions(shares, at, rows["rank"].tolist())
    _draw_result(sheet, row, plain_mean)
    _draw_history(sheet, at, norm_tolerance(at.trace.info))
    headline = _fault(rows, wrong, at.rank) if len(wrong) else _answer(rows, row, plain_mean)
    return sheet.finish(headline, at.footer(), alarm=len(wrong) > 0)


def _judged(rows: pd.DataFrame, tolerance: float) -> pd.DataFrame:
    """With the norm that the engine `used`, the `right` clip factor, and whether each is off."""
    # If the engine reports no norm, a step that was clipped still shows it: norm = limit / clip factor.
    clipped = (rows.limit > 0) & (rows.clip_factor > 0) & (rows.clip_factor < 1 - tolerance)
    used = rows.reported.fillna((rows.limit / rows.clip_factor - _EPSILON).where(clipped))
    right = clip_factor(rows.limit, rows.true.fillna(used))
    return rows.assign(
        used=used,
        right=right,
        norm_is_off=(used - rows.true).abs() > tolerance * rows.true + 2 * _EPSILON,
        clip_is_off=(rows.clip_factor - right).abs() > 2 * tolerance * right,
    )


def _fault(rows: pd.DataFrame, wrong: pd.DataFrame, rank: int) -> str:
    row = wrong.iloc[int(np.argmax(wrong["rank"] == rank))]
    alike = len(wrong) == len(rows) and np.allclose(wrong.used, row.used, rtol=1e-3, equal_nan=True)
    who = "The engine" if alike else f"Rank {row['rank']}"
    clips = f"clips by {number(row.clip_factor)} where {number(row.right)} is right"
    if not row.norm_is_off:
        return f"{who} {clips} for a norm of {number(np.fmax(row.used, row.true))}"
    effect = f", so it {clips}" if row.clip_is_off else ""
    return f"{who} uses a norm of {number(row.used)}, but the true norm is {number(row.true)}{effect}"


def _answer(rows: pd.DataFrame, row: pd.Series, plain_mean: float) -> str:
    norm = row.true if math.isnan(row.reported) else row.reported
    if not math.isfinite(norm):
        return "This step has no finite norm, so it has no clip factor either"
    if row.clip_factor < 0.9995:
        effect = f"so clipping multiplies by {number(row.clip_factor)}"
    else:
        effect = (
            f"against a limit of {number(row.limit)}: no clipping" if row.limit > 0 else "and clipping is off"
        )
    if len(rows) == 1:
        return f"One rank's share makes a norm of {number(norm)}, {effect}"
    return (
        f"The shares of {len(rows)} ranks add up to a norm of {number(norm)}, {effect}. "
        f"A plain mean of the ranks' norms would give {number(plain_mean)}"
    )


def _draw_shares(plot: Plot, at: Selection, rows: pd.DataFrame) -> None:
    """What a rank holds, split into the part that counts and the part that its copies repeat."""
    sheet = plot.sheet
    place = "the host" if set(rows.device) <= {"cpu", "host"} else "the device"
    sheet.title(
        LEFT, TOP, "1  Each rank's share", f"held on {place}" if rows.device.iloc[0] else "", room=350
    )
    held = {kind: np.nan_to_num(rows[f"{kind}_sq"].to_numpy(), posinf=0) for kind in KINDS}
    plot.xlim = span(sum(held.values()), margin=0.03)
    ys, half = plot.y(-np.arange(len(rows))), min(15, 0.38 * plot.height / len(rows))
    reached, legend = np.zeros(len(rows)), {}
    for kind, color in KINDS.items():
        copies = np.maximum(1, rows[f"{kind}_copies"].to_numpy())
        counted = reached + held[kind] / copies
        sheet.boxes(plot.x(reached), plot.x(counted), ys - half, ys + half, color)
        sheet.boxes(plot.x(counted), plot.x(reached + held[kind]), ys - half, ys + half, tint(color, 0.3))
        reached = reached + held[kind]
        if held[kind].any():
            legend[kind + (f" ÷ {copies.max()} copies" if copies.max() > 1 else "")] = color
    sheet.legend(plot.right, TOP + 24, legend)
    every = math.ceil(len(rows) / 16)
    for y, rank in list(zip(ys, rows["rank"], strict=True))[::every]:
        sheet.text(plot.left - 6, y, f"rank {rank}", size=11, bold=rank == at.rank, align="right")
    plot.x_axis("squared norm of the gradient it holds")


def _reductions(at: Selection) -> list[pd.DataFrame]:
    """The recorded collectives that made the norm: each item is the ranks' n-th."""
    calls = where(at.all_ranks("collectives"), phase="step")
    named = calls[calls.label == "norm"]
    if named.empty:  # another engine does not say what a call is for, but a norm is a few numbers
        named = calls[(calls.op == "all_reduce") & calls.numel.between(1, 4) & (calls.group != CONTROL_GROUP)]
        named = named[~named.dtype.str.contains("int|bool")]
    return [group for _, group in named.groupby(named.groupby("rank").cumcount())]


def _draw_reductions(shares: Plot, at: Selection, ranks: list[int]) -> None:
    sheet, left, width = shares.sheet, 410, 250
    reductions = _reductions(at)
    more = (
        f"first {_MOST_REDUCTIONS} of {len(reductions)}"
        if len(reductions) > _MOST_REDUCTIONS
        else "as recorded"
    )
    sheet.title(left, TOP, "2  Reductions", more, room=width + 20)
    if not reductions:
        reason = _UNSEEN.get(at.trace.info.source, "No reduction was recorded in this step.")
        reason = "One rank needs no reduction." if len(ranks) == 1 else reason
        sheet.notice(left, shares.top, width, shares.height, at.trace.info.lacks.get("collectives", reason))
        return
    height = dict(zip(ranks, shares.y(-np.arange(len(ranks))), strict=True))
    sheet.rules(shares.right + 8, left + width, list(height.values()), list(height.values()), style.RULE)
    pitch = width / min(len(reductions), _MOST_REDUCTIONS)
    for column, calls in enumerate(reductions[:_MOST_REDUCTIONS]):
        middle = left + pitch * (column + 0.5)
        groups = [[height[r] for r in rank_list(text) if r in height] for text in calls.group_ranks.unique()]
        groups = [group for group in groups if group]
        interleaved = len(groups) > 1 and max(groups[0]) > min(groups[1])
        gap = min(14, (pitch - 16) / len(groups)) if interleaved else 0
        for index, group in enumerate(groups):
            x = middle + gap * (index - (len(groups) - 1) / 2)
            sheet.line([x, x], [min(group), max(group)], PINK, 3)
            sheet.dots([x] * len(group), group, PINK, min(12, 0.8 * shares.height / len(ranks), gap or 12))
        call = (
            calls[calls["rank"] == at.rank].iloc[0] if at.rank in calls["rank"].to_numpy() else calls.iloc[0]
        )
        members = rank_list(call.group_ranks)
        over = style.rank_set(members) if pitch > 110 else count(len(members), "rank")
        sheet.text(middle, TOP + 24, call.op, size=11, align="center", room=pitch - 3)
        sheet.text(middle, shares.bottom + 13, over, size=11, align="center", room=pitch - 3)
        place = f"on {call.device}" if call.device else ""
        sheet.text(middle, shares.bottom + 29, place, size=11, color=MUTED, align="center", room=pitch - 3)
    sheet.arrow(left + width + 4, left + width + 30, shares.top + shares.height / 2)


def _draw_result(sheet: Sheet, row: pd.Series, plain_mean: float) -> None:
    left = 704
    sheet.title(left, TOP, "3  One norm", "the root of the sum")
    implied = math.isnan(row.reported) and not math.isnan(row.used)
    bars = [
        ("the engine's" + ", told by its clipping" * implied, row.used, RED if row.norm_is_off else GREEN),
        ("true: each element counted once", row.true, INK),
        ("a plain mean of the ranks' norms", plain_mean, GREY),
    ]
    plot = Plot(sheet, left, TOP + 20, 206, 150, span([value for _, value, _ in bars], margin=0))
    for index, (name, value, color) in enumerate(bars):
        y, end = plot.top + 8 + index * 50, plot.x(value) if math.isfinite(value) else left
        sheet.text(left, y, name)
        sheet.boxes(left, end, y + 11, y + 29, color)
        sheet.text(end + 6, y + 20, "not recorded" if math.isnan(value) else number(value), bold=True)
    color = RED if row.clip_is_off else GREY if math.isnan(row.clip_factor + row.right) else GREEN
    sheet.card(left, TOP + 188, RIGHT - left, 76, tint(color, 0.14), color)
    middle = (left + RIGHT) / 2
    factor = "no clip factor" if math.isnan(row.clip_factor) else f"clip factor {number(row.clip_factor)}"
    sheet.text(middle, TOP + 214, factor, size=19, bold=True, align="center", room=RIGHT - left - 8)
    rule = f"min(1, limit {number(row.limit)} ÷ norm)" if row.limit > 0 else "clipping is off"
    note = f"{number(row.right)} would be right" if row.clip_is_off else rule
    sheet.text(middle, TOP + 243, f"measured; {note}", align="center", room=RIGHT - left - 8)


def _draw_history(sheet: Sheet, at: Selection, tolerance: float) -> None:
    rows = _judged(where(at.trace.norms, rank=at.rank), tolerance)
    limit = rows.limit.max()
    steps, highest = step_span(rows.step), span(rows.used, rows.true)[1]
    near = bool(0 < limit < 3 * highest)
    norms = Plot(sheet, 68, 446, 520, 146, steps, span(rows.used, rows.true, [limit] * near))
    norms.y_axis("Over steps", "L2 norm")
    norms.cursor(at.step)
    norms.curve(rows.step, rows.used, GREEN, 4)
    norms.curve(rows.step, rows.true, INK, 1.2)
    if near:
        norms.level(limit, RED)
    entries = {"the engine's": GREEN, "true": INK} | ({"clipping limit": RED} if near else {})
    sheet.legend(norms.right, norms.top - 18, entries)
    norms.x_axis("step", whole=True)

    clips = Plot(sheet, 676, 446, 300, 146, steps, span(rows.clip_factor, [1]))
    clips.y_axis(
        "Clip factor", f"clipped in {(rows.clip_factor < 0.9995).sum():,} of {count(len(rows), 'step')}"
    )
    clips.cursor(at.step)
    clips.curve(rows.step, rows.clip_factor, GREEN)
    clips.x_axis("step", whole=True)
