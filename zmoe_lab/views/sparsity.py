"""Which weights did pruning take?"""

import math
from collections import Counter

import numpy as np

from zmoe_lab.prune import PruningReport
from zmoe_lab.tables.words import count
from zmoe_lab.views import style
from zmoe_lab.views.picture import Picture
from zmoe_lab.views.plot import Plot, span, step_span
from zmoe_lab.views.sheet import LEFT, RIGHT, TOP, Sheet
from zmoe_lab.views.style import BLUE, GREY, INK, MUTED, ORANGE, RULE, WASH

_QUESTION = "Which weights did pruning take?"
_SCORES = {"magnitude": "|w|", "snip": "|w·g|", "snip_momentum": "|w·g| with momentum"}
_MOST_BARS = 14
_MIDDLE, _LOWER = 560, 410  # where the right column and the lower row start


def pruning(report: PruningReport, layer: str | None = None) -> Picture:
    """Draw `Pruner.report()`. `layer` is the one to single out; by default the sparsest."""
    if not isinstance(report, PruningReport):
        raise TypeError(f"pruning draws what pruner.report() returns, not a {type(report).__name__}.")
    names = list(report.shapes)
    if layer is not None and layer not in names and (layer := f"{layer}.weight") not in names:
        raise ValueError(f"The pruner has no layer {layer!r}. It has {', '.join(names[:3])} and so on.")
    footer = f"{_SCORES[report.criterion]} · {report.pattern} · {report.scope} scope"
    if not report.rounds:
        return Sheet(_QUESTION, 140).finish("This pruner has not pruned yet.", footer)

    sheet = Sheet(_QUESTION, 720)
    sizes = np.array([math.prod(report.shapes[name]) for name in names])
    shares = np.array([[one.zeros[name] for name in names] for one in report.rounds]) / sizes
    overall, last = shares @ sizes / sizes.sum(), shares[-1]
    picked = int(last.argmax()) if layer is None else names.index(layer)

    _history(sheet, [one.step for one in report.rounds], shares, overall, picked)
    _layers(sheet, names, last, picked)
    _scores(sheet, report, names[picked])
    _mask(sheet, report.masks.get(names[picked]), names[picked])
    low, high = style.percent(last.min()), style.percent(last.max())
    spread = "the same share in every layer" if low == high else f"from {low} to {high} of a layer"
    headline = f"{style.percent(overall[-1])} of {sizes.sum():,} weights are pruned, {spread}."
    return sheet.finish(headline, f"{footer} · {count(len(names), 'layer')}")


def _history(sheet: Sheet, steps: list[int], shares: np.ndarray, overall: np.ndarray, picked: int) -> None:
    plot = Plot(sheet, LEFT + 44, TOP + 20, 450, 205, step_span(steps), (0, 1))
    plot.y_axis("Sparsity", "after each pruning", word="{:.0%}".format)
    plot.x_axis("optimizer steps", whole=True)
    for column in shares.T:
        plot.curve(steps, column, RULE if len(steps) > 1 else GREY, 1)
    plot.curve(steps, shares[:, picked], ORANGE)
    plot.curve(steps, overall, INK)
    sheet.legend(plot.right, plot.top - 18, {"all": INK, "picked": ORANGE, "others": RULE})


def _layers(sheet: Sheet, names: list[str], shares: np.ndarray, picked: int) -> None:
    shown = list(range(len(names)))
    if len(names) > _MOST_BARS:
        order, half = np.argsort(-shares, kind="stable").tolist(), _MOST_BARS // 2
        shown = sorted({*order[:half], *order[1 - half :], picked}, key=order.index)
    sheet.title(
        _MIDDLE, TOP + 2, "By layer", "" if len(shown) == len(names) else "the sparsest and the densest"
    )
    left, width = _MIDDLE + 225, RIGHT - _MIDDLE - 270
    for row, index in enumerate(shown):
        y, is_picked = TOP + 26 + 17 * row, index == picked
        name = names[index].removesuffix(".weight")
        sheet.text(left - 8, y, name, size=11, bold=is_picked, align="right", room=215, keep_end=True)
        sheet.boxes(left, left + width, y - 6, y + 6, WASH)
        sheet.boxes(left, left + width * shares[index], y - 6, y + 6, ORANGE if is_picked else GREY)
        sheet.text(RIGHT, y, style.percent(shares[index]), size=11, color=MUTED, align="right")


def _scores(sheet: Sheet, report: PruningReport, name: str) -> None:
    """The scores that competed with this layer's."""
    counts: Counter[tuple[float, float]] = Counter()
    for other in report.scores if report.scope == "global" else [name]:
        counts.update(report.scores[other])
    if not counts:
        sheet.title(LEFT, _LOWER - 18, "Scores", "nothing was left to score")
        return
    edges, heights = np.array(sorted(counts)), np.array([counts[key] for key in sorted(counts)])
    limit = report.rounds[-1].thresholds[name]
    # The lowest scores trail off over many decades, so they share the first bar.
    first = int(np.searchsorted(heights.cumsum(), 0.002 * heights.sum()))
    first = min(max(first, int(edges[0, 0] == 0)), len(heights) - 1)
    edges, heights = edges[first:], np.concatenate([[heights[: first + 1].sum()], heights[first + 1 :]])
    lows, highs = np.log10(np.maximum(edges[:, 0], edges[:, 1] / 2)), np.log10(edges[:, 1])
    heights = heights / heights.sum() / (highs - lows)

    plot = Plot(
        sheet,
        LEFT + 44,
        _LOWER,
        450,
        225,
        span(lows, highs, zero=False, margin=0.02),
        span(heights, margin=0.15),
    )
    whose = "all layers" if report.scope == "global" else "this layer"
    plot.y_axis("Scores at the last pruning", f"of what {whose} had left, share per decade")
    plot.x_axis(
        f"log₁₀ of {_SCORES[report.criterion]}" + ("" if report.pattern == "unstructured" else ", per tile")
    )
    cut = math.log10(limit) if limit > 0 else plot.xlim[0]
    split = plot.x(np.clip(cut, lows, highs))
    sheet.boxes(plot.x(lows), split, plot.y(heights), plot.bottom, GREY)
    sheet.boxes(split, plot.x(highs), plot.y(heights), plot.bottom, BLUE)
    plot.cursor(cut, INK)
    on_right = plot.x(cut) < plot.left + 150
    x, words = plot.x(cut) + (6 if on_right else -6), f"threshold {style.number(limit)}"
    sheet.text(x, plot.top + 7, words, size=11, bold=True, align="left" if on_right else "right")
    sheet.legend(plot.right, plot.top + 7, {"pruned": GREY, "kept": BLUE})


def _mask(sheet: Sheet, pruned: np.ndarray | None, name: str) -> None:
    sheet.title(_MIDDLE, _LOWER - 18, "Mask", "removed" if pruned is None else name)
    if pruned is None:
        return
    outputs, inputs = pruned.shape
    cell = min(240 / outputs, (RIGHT - _MIDDLE) / inputs, 24)
    sheet.boxes(_MIDDLE, _MIDDLE + cell * inputs, _LOWER, _LOWER + cell * outputs, RULE)
    rows, columns = np.nonzero(~pruned)
    x, y = _MIDDLE + cell * columns, _LOWER + cell * rows
    sheet.boxes(x, x + cell, y, y + cell, BLUE)
    words = f"Blue is kept. The first {outputs} outputs run down, the first {inputs} inputs across."
    sheet.text(_MIDDLE, _LOWER + cell * outputs + 14, words, size=11, color=MUTED, room=RIGHT - _MIDDLE)
