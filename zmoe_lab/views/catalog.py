"""Every view that has a tab, and the scenes that a choice of view, step and rank comes to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zmoe_lab.views.scenes import memory
from zmoe_lab.views.scenes.buckets import view as buckets
from zmoe_lab.views.scenes.buckets.backward import micro_batches
from zmoe_lab.views.scenes.norms import view as norms
from zmoe_lab.views.scenes.routing import view as routing
from zmoe_lab.views.scenes.scaling import view as scaling
from zmoe_lab.views.scenes.scene import Chart, Panel, Scale, Scene
from zmoe_lab.views.scenes.selection import Selection, ViewSource, choose
from zmoe_lab.views.scenes.state import ViewState
from zmoe_lab.views.scenes.stops import with_stops
from zmoe_lab.views.scenes.timeline import view as timeline
from zmoe_lab.views.scenes.updates import view as updates


@dataclass(frozen=True)
class View:
    title: str
    scene: Callable[..., Scene]
    table: str  # the table that it needs rows in
    # One option may call for another scene, and has these values. Any other only chooses within the scene.
    variant: str = ""
    variants: Callable[[Selection], list[Any]] = lambda at: []


VIEWS = {
    "bucket_flushes": View("Bucket flushes", buckets.scene, "buckets", "micro", micro_batches),
    "gradient_scaling": View("Gradient scaling", scaling.scene, "scaling"),
    "norm_averaging": View("Norm averaging", norms.scene, "norms"),
    "updates": View("Updates", updates.scene, "updates"),
    "sync_timeline": View("Sync timeline", timeline.scene, "kernels", "without", timeline.replayable_sites),
    "memory": View("Memory", memory.scene, "memory"),
    "routing": View("Routing", routing.scene, "routing", "layer", routing.layers_of),
}


def name_of(view: str | Callable[..., Any]) -> str:
    """The name of a view, given as its name or as its function."""
    return choose("view", getattr(view, "__name__", view), list(VIEWS), "")


def variant_of(state: ViewState) -> Any:
    return next(iter(state.wanted(VIEWS[state.view].variant)), None)


@np.errstate(all="ignore")  # a trace may hold infinities and NaNs, which are drawn as gaps
def scenes_for(sources: Sequence[ViewSource], state: ViewState) -> list[Scene]:
    """A scene for each run. One that lacks the step, rank or variant shows its nearest or its default."""
    view, variant, scenes = VIEWS[state.view], variant_of(state), []
    for source in sources:
        at = source.nearest(state.step, state.rank)
        options = {view.variant: variant} if variant is not None and variant in view.variants(at) else {}
        scene = replace(with_stops(view.scene(at, **options), at), name=source.name)
        if not source.gives_verdicts:
            scene = replace(scene, question=view.title, headline=scene.question, alarm=False)
        scenes.append(scene)
    return _on_common_scales(scenes) if len(scenes) > 1 else scenes


def _on_common_scales(scenes: list[Scene]) -> list[Scene]:
    """Side by side, equal lengths should mean equal amounts."""
    charts = [panel for scene in scenes for panel in scene.panels if isinstance(panel, Chart)]

    def widened(scale: Scale, peers: list[Scale]) -> Scale:
        peers = [peer for peer in peers if peer.label == scale.label and peer.grid == scale.grid]
        if not scale.grid or scale.low > scale.high:
            return scale
        widest = max(peers, key=lambda peer: peer.high - peer.low)
        if scale.ticks is not None and scale.zoom:  # its ticks name this run's own marks
            return scale
        return replace(widest, low=min(peer.low for peer in peers), high=max(peer.high for peer in peers))

    def common(panel: Panel) -> Panel:
        if not isinstance(panel, Chart):
            return panel
        peers = [chart for chart in charts if chart.title == panel.title]
        across = [chart.x for chart in charts if chart.x.zoom == panel.x.zoom] if panel.x.zoom else [panel.x]
        return replace(panel, x=widened(panel.x, across), y=widened(panel.y, [peer.y for peer in peers]))

    return [replace(scene, panels=[*map(common, scene.panels)]) for scene in scenes]
