"""What was this gradient multiplied by, and is that right?"""

import math

import numpy as np
import pandas as pd

from zmoe_lab.checks.gradients.common import wrong_gradients
from zmoe_lab.tables.data import TraceData
from zmoe_lab.tables.evidence import Evidence, rank_list
from zmoe_lab.tables.words import count
from zmoe_lab.views import style
from zmoe_lab.views.picture import Picture
from zmoe_lab.views.plot import Plot, step_span
from zmoe_lab.views.selection import Selection, choose, select, where
from zmoe_lab.views.sheet import LEFT, RIGHT, TOP, Sheet
from zmoe_lab.views.style import GREEN, GREY, INK, KINDS, MUTED, PAPER, RED, RULE, WASH, fraction, tint

QUESTION = "MoE gradient scaling: what was this gradient multiplied by, and is that right?"
_CHAIN_LEFT, _CARD, _GAP, _ROW = 164, 116, 16, 148
_STAGES = ("backward", "all-to-all", "division", "reduction", "accumulation")


def gradient_scaling(
    trace: TraceData, step: int | None = None, rank: int | None = None, *,
    dense: str | None = None, expert: str | None = None,
) -> Picture:  # fmt: skip
    """Each sum and division between the loss and the optimizer, for a dense and an expert parameter.

    `dense` and `expert` name them. By default each is the one furthest from its expected factor.
    """
    at = select(trace, step, rank)
    rows = at.all_ranks("scaling")
    if rows.empty:
        return at.nothing(QUESTION, "scaling", "No optimizer step finished, so no gradient was measured.")
    # The checks decide which rows are wrong, so that the picture and `diagnose` always agree.
    scaled, misdirected = (rows.index.isin(found.index) for found in wrong_gradients(Evidence(at.trace)))
    distance = np.fmax((rows.ratio - 1).abs(), rows.residual)
    rows = rows.assign(wrong=scaled | misdirected, misdirected=misdirected, distance=distance)

    sheet = Sheet(QUESTION, 680)
    sheet.text(LEFT, TOP, "who holds it", size=11, color=MUTED)
    for column, stage in enumerate((*_STAGES, "the optimizer gets")):
        middle = _CHAIN_LEFT + column * (_CARD + _GAP) + (_CARD if stage in _STAGES else 152) / 2
        sheet.text(middle, TOP, stage, size=11, color=MUTED, align="center")
    for index, (kind, name) in enumerate({"dense": dense, "expert": expert}.items()):
        top = TOP + 24 + index * _ROW
        row = _example(at, where(rows, kind=kind), kind, name)
        if row is None:
            sheet.notice(
                LEFT, top - 6, RIGHT - LEFT, _ROW - 20, f"This run has no {kind} parameter with a gradient."
            )
        else:
            _draw_path(sheet, at, row, top)
    _draw_ratios(sheet, at, rows)
    return sheet.finish(_answer(rows), at.footer("every factor is measured"), alarm=bool(rows.wrong.any()))


def _example(at: Selection, rows: pd.DataFrame, kind: str, name: str | None) -> pd.Series | None:
    if name is not None:
        rows = where(rows, parameter=choose(f"{kind} parameter", name, rows.parameter.tolist(), None))
    if rows.empty:
        return None
    held = {text: at.rank in rank_list(text) for text in rows.holders.unique()}
    order = (
        -rows.distance.where(rows.wrong, 0).round(2),
        ~rows.holders.map(held),
        rows.ratio.isna(),
        ~rows.wrong,
    )
    return rows.iloc[np.lexsort(order)[0]]


def _answer(rows: pd.DataFrame) -> str:
    known = rows[rows.ratio.notna() | rows.wrong]
    if known.empty:
        return "No factor can be measured at this step: every gradient is zero or not finite"
    expected = fraction(known.expected.median())
    if not rows.wrong.any():
        kinds = ", dense and expert," if known.kind.nunique() > 1 else ""
        return f"All {len(known):,} measured gradients{kinds} were multiplied by {expected}, which is right"
    parts = []
    for kind in sorted(known.kind.unique()):
        group = where(known, kind=kind)
        wrong = group[group.wrong]
        some = f"{len(wrong)} of {len(group)} {kind}" if 0 < len(wrong) < len(group) else kind
        if wrong.empty:
            parts.append(f"{kind} gradients are right")
        elif wrong.misdirected.mean() > 0.5:
            parts.append(f"{some} gradients are not a multiple of the sum over their holders")
        else:
            got = f"got {fraction(wrong.measured.median())} where {expected} is right"
            parts.append(f"{some} gradients {got} ({wrong.ratio.median():.4g}× the true gradient)")
    answer = "; ".join(sorted(parts, key=lambda part: part.endswith("are right")))
    return answer[0].upper() + answer[1:]


def _draw_path(sheet: Sheet, at: Selection, row: pd.Series, top: float) -> None:
    color, holders = KINDS[row.kind], rank_list(row.holders)
    world = at.trace.info.world_size or max(holders, default=0) + 1
    peers = max(1, world // max(1, len(holders))) if row.kind == "expert" else 1
    used = sheet.text(LEFT, top, row.kind.capitalize(), size=14, bold=True) + 10
    sheet.text(LEFT + used, top, row.parameter, color=MUTED, room=RIGHT - LEFT - used, keep_end=True)
    _draw_rank_grid(
        sheet, world, peers if peers > 1 else at.trace.info.ep_size or 1, holders, color, top + 16
    )

    seed = 1.0 if math.isnan(row.seed) else row.seed
    scale = 1.0 if math.isnan(row.loss_scale) else row.loss_scale
    micros = max(1, int(row.micro_batches))
    divisor = seed / row.measured if 0 < abs(row.measured) < math.inf else math.nan
    stages = [  # what is done, in words, how many losses are then in the sum, and each one's weight
        (f"× {fraction(seed)}", "from one loss" if scale == 1 else "with loss scale", 1, seed),
        (f"Σ {peers}", f"{count(peers, 'rank')}' tokens", peers, seed) if peers > 1 else None,
        (f"÷ {style.number(divisor)}", "in all, measured", peers, row.measured),
        (f"Σ {len(holders)}", style.rank_set(holders), peers * len(holders), row.measured),
        (f"Σ {micros}", "micro-batch" + "es" * (micros > 1), peers * len(holders) * micros, row.measured),
    ]
    y = top + 18
    for column, stage in enumerate(stages):
        x = _CHAIN_LEFT + column * (_CARD + _GAP)
        if stage is None:
            sheet.line([x, x + _CARD], [y + 32] * 2, MUTED, 1.4)
            sheet.text(x + _CARD / 2, y + 46, "none", size=11, color=MUTED, align="center")
        else:
            sign, words, terms, weight = stage
            suspect = row.wrong and not row.misdirected and sign.startswith("÷")
            sheet.card(x, y, _CARD, 64, tint(color, 0.16), RED if suspect else "none")
            middle, room = x + _CARD / 2, _CARD - 6
            sheet.text(
                middle,
                y + 23,
                sign,
                size=19,
                bold=True,
                align="center",
                room=room,
                color=RED if suspect else INK,
            )
            sheet.text(middle, y + 48, words, size=11, align="center", room=room)
            sheet.text(middle, y + 77, count(terms, "loss", "losses"), size=11, color=MUTED, align="center")
            sheet.text(
                middle, y + 91, f"× {fraction(weight)}", size=11, color=MUTED, align="center", room=room
            )
        sheet.arrow(x + _CARD, x + _CARD + _GAP, y + 32)
    _draw_verdict(sheet, at, row, y)


def _draw_verdict(sheet: Sheet, at: Selection, row: pd.Series, y: float) -> None:
    left = _CHAIN_LEFT + len(_STAGES) * (_CARD + _GAP)
    width = RIGHT - left
    middle, unknown = left + width / 2, math.isnan(row.ratio) and not row.wrong
    color = GREY if unknown else RED if row.wrong else GREEN
    sheet.card(left, y, width, 64, tint(color, 0.14), color)
    verdict = "no gradient" if unknown else f"{'✗' if row.wrong else '✓'} {fraction(row.measured)}"
    sheet.text(middle, y + 23, verdict, size=19, bold=True, align="center", room=width - 6)
    sheet.text(middle, y + 48, f"expected {fraction(row.expected)}", size=11, align="center", room=width - 6)
    notes = []
    if row.misdirected:
        notes.append(f"{style.percent(row.residual)} is unexplained")
    if (clip := at.rows("norms").clip_factor.min()) < 0.999:
        notes.append(f"then clipped × {style.number(clip)}")
    for line, note in enumerate(notes):
        sheet.text(middle, y + 77 + 14 * line, note, size=11, color=MUTED, align="center", room=width)


def _draw_rank_grid(sheet: Sheet, world: int, ep: int, holders: list[int], color: str, top: float) -> None:
    """A row per expert-parallel group, so that a column holds the same experts."""
    columns = ep if ep > 1 else math.ceil(math.sqrt(world))
    lines = math.ceil(world / columns)
    wide, high = min(34, 124 / columns), min(34, (84 if lines <= 4 else 96) / lines)
    ranks = np.arange(world)
    x, y = LEFT + ranks % columns * wide, top + ranks // columns * high
    colors = np.where(np.isin(ranks, holders), color, RULE).tolist()
    sheet.boxes(
        x, x + wide, y, y + high * (0.88 if ep > 1 else 1), colors, edge=PAPER if world <= 256 else "none"
    )
    if wide >= 15 and high >= 12 and world <= 64:
        for rank in range(world):
            ink, middle = style.ink_on(colors[rank]), y[rank] + high * (0.44 if ep > 1 else 0.5)
            sheet.text(
                x[rank] + wide / 2,
                middle,
                str(rank),
                size=min(12, high - 2, wide - 5),
                color=ink,
                align="center",
            )
    if ep > 1:
        sheet.text(LEFT, top + lines * high + 7, "a row is an ep group", size=11, color=MUTED)


def _times(power: float) -> str:
    return f"{fraction(2**power)}×"


def _draw_ratios(sheet: Sheet, at: Selection, rows: pd.DataFrame) -> None:
    def powers(ratios: pd.Series) -> np.ndarray:
        return np.log2(np.clip(ratios.to_numpy(), 2.0**-9, 2.0**9))

    # The rows of other ranks' experts come last, but belong beside this rank's.
    held = at.trace.parameters
    place = held.groupby("rank").cumcount().groupby(held.parameter).min()
    rows = rows.sort_values("parameter", key=lambda names: names.map(place), kind="stable")
    history = at.trace.scaling.groupby(["kind", "step"]).ratio.agg(["min", "max"])
    reach = np.nanmax([1.0, *np.abs(powers(history["min"])), *np.abs(powers(history["max"]))]) * 1.25
    each = Plot(sheet, 68, 462, 520, 140, step_span([0, len(rows) - 1]), (-reach, reach))
    over = Plot(sheet, 676, 462, 300, 140, step_span(at.trace.scaling.step), (-reach, reach))
    each.y_axis("Every parameter", "measured ÷ expected; 1× is right", whole=True, word=_times)
    over.y_axis("Over steps", "lowest and highest ratio", whole=True, word=_times)
    for plot in (each, over):
        sheet.boxes(plot.left, plot.right, plot.y(0) - 6, plot.y(0) + 6, WASH)
        plot.level(0)
    over.cursor(at.step)
    kinds = {kind: color for kind, color in KINDS.items() if (rows.kind == kind).any()}
    for kind, color in kinds.items():
        places = np.flatnonzero(rows.kind == kind)
        size, marker = (8 if len(rows) < 100 else 5), ("o" if kind == "dense" else "D")
        sheet.dots(each.x(places), each.y(powers(rows.ratio)[places]), color, size, marker)
        for end in ("min", "max"):
            ratios = history.loc[kind][end]
            over.curve(ratios.index, powers(ratios), color, width=4 if kind == "dense" else 1.6)
    sheet.legend(each.right, each.top - 18, kinds)
    each.x_axis("parameter, in the model's order", whole=True)
    over.x_axis("step", whole=True)
