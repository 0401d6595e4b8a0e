"""Each view as a matplotlib figure.

`trace` may also be a `Run`, or the result of a case, whose broken run is then drawn beside the fixed one.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from zmoe_lab.prune import PruningReport
from zmoe_lab.tables.data import TraceData
from zmoe_lab.views.catalog import VIEWS, scenes_for
from zmoe_lab.views.drawing.page import draw
from zmoe_lab.views.drawing.picture import Picture
from zmoe_lab.views.scenes import comparison
from zmoe_lab.views.scenes import pruning as pruning_scene
from zmoe_lab.views.scenes.selection import ViewSource, choose, report_of, sources_of
from zmoe_lab.views.scenes.state import ViewState
from zmoe_lab.views.scenes.timeline.view import whole_site

_NOUNS = {"bucket": "bucket", "dense": "dense parameter", "expert": "expert parameter"}


def bucket_flushes(
    trace: TraceData, step: int | None = None, rank: int | None = None, *,
    micro: int | None = None, upto: int | None = None, bucket: int | None = None,
) -> Picture:  # fmt: skip
    """Buckets filling and leaving through one backward pass, by default the step's last.

    `upto` stops the pass after that many gradients. `bucket` is the one whose owners are shown.
    """
    return _figure("bucket_flushes", trace, step, rank, micro=micro, upto=upto, bucket=bucket)


def gradient_scaling(
    trace: TraceData, step: int | None = None, rank: int | None = None, *,
    dense: str | None = None, expert: str | None = None,
) -> Picture:  # fmt: skip
    """Each sum and division between the loss and the optimizer, for a dense and an expert parameter.

    `dense` and `expert` name them. By default each is the one furthest from its expected factor.
    """
    return _figure("gradient_scaling", trace, step, rank, dense=dense, expert=expert)


def norm_averaging(trace: TraceData, step: int | None = None, rank: int | None = None) -> Picture:
    """Each rank's share of the squared norm, the reductions that join them, and the result."""
    return _figure("norm_averaging", trace, step, rank)


def updates(trace: TraceData, step: int | None = None, rank: int | None = None) -> Picture:
    """The loss, the learning rates, each update against Adam's rule, and the parameters that do not move."""
    return _figure("updates", trace, step, rank)


def sync_timeline(
    trace: TraceData, step: int | None = None, rank: int | None = None, *,
    zoom: tuple[float, float] | None = None, without: str | None = None,
) -> Picture:  # fmt: skip
    """The host and the device's streams through one step, all ranks on one clock, and the lines that wait.

    `zoom` is a range of milliseconds. `without` is a `site` of the `syncs` table, or its end such as
    "gate.py:41": the step is then replayed without that wait.
    """
    return _figure("sync_timeline", trace, step, rank, zoom=zoom, without=without)


def memory(trace: TraceData, step: int | None = None, rank: int | None = None) -> Picture:
    """A rank's device and host memory through one step, beside the formula for its model states."""
    return _figure("memory", trace, step, rank)


def routing(
    trace: TraceData, step: int | None = None, rank: int | None = None, *, layer: str | None = None
) -> Picture:
    """Load, drops and traffic of one MoE layer (by default the one that drops most), and all over time."""
    return _figure("routing", trace, step, rank, layer=layer)


def compare(
    *runs: TraceData, names: Sequence[str] | None = None, step: int | None = None, rank: int | None = None
) -> Picture:
    """Two to four traces or runs: their curves, and one step's memory, time and traffic on one rank.

    The step is by default the last that all of them finished.
    """
    sources = [source for run in runs for source in sources_of(run)]
    if not 2 <= len(sources) <= len(comparison.COLORS):
        raise ValueError(f"`compare` takes 2 to {len(comparison.COLORS)} runs, and was given {len(sources)}.")
    names = [str(name) for name in names] if names is not None else comparison.names_of(sources)
    if len(names) != len(sources):
        raise ValueError(f"`names` has {len(names)} entries for {len(sources)} runs.")
    return draw([comparison.scene(sources, names, step, rank)])


def pruning(report: PruningReport, layer: str | None = None) -> Picture:
    """Draw `Pruner.report()`. `layer` is the one to single out; by default the sparsest."""
    if not isinstance(report, PruningReport):
        raise TypeError(f"pruning draws what pruner.report() returns, not a {type(report).__name__}.")
    return draw([pruning_scene.scene(report, layer)])


def _figure(view: str, shown: Any, step: int | None, rank: int | None, **options: Any) -> Picture:
    sources = sources_of(shown)
    state = checked_state(view, sources, step, rank, **options)
    return draw(scenes_for(sources, state), state)


def checked_state(
    name: str, sources: list[ViewSource], step: int | None, rank: int | None, **options: Any
) -> ViewState:
    """The state that a view's arguments ask for. A choice that the first run lacks raises a ValueError."""
    view, source = VIEWS[name], sources[0]
    if step is None and len(sources) > 1:  # a case is about the step in which its fault first shows
        step = next((one.step for one in report_of(source).errors if one.step in source.steps), None)
    at = source.select(step, rank)
    options = {option: value for option, value in options.items() if value is not None}
    if (zoom := options.pop("zoom", None)) is not None and not -math.inf < zoom[0] < zoom[1] < math.inf:
        raise ValueError(f"`zoom` is (start, end) in milliseconds, with start before end, not {zoom!r}.")
    state = ViewState(
        name, at.step, at.rank, zoom={} if zoom is None else {"time": (float(zoom[0]), float(zoom[1]))}
    )
    if not options:
        return state
    if "without" in options:
        options["without"] = whole_site(at, options["without"])
    scene = view.scene(at, **{option: value for option, value in options.items() if option == view.variant})
    if scene.empty:
        return state
    offered = {control.name: [value for _, value in control.options] for control in scene.controls}
    picked: dict[str, list[Any]] = {}
    for option, value in options.items():
        if option == "upto" and scene.player:
            options[option] = choose("gradient number", value, [*range(1, len(scene.player.times) + 1)], None)
            if options[option] < len(scene.player.times):
                picked["parameter"] = [scene.player.parameters[options[option] - 1]]
        else:
            options[option] = choose(_NOUNS.get(option, option), value, offered.get(option, []), None)
    return replace(state, options=options, picked=picked)
