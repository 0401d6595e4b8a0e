"""The views in a notebook. The browser draws them, and asks the kernel only for scenes that it lacks."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets

from zmoe_lab.tables.data import TraceData
from zmoe_lab.views import figures
from zmoe_lab.views.catalog import VIEWS, name_of, scenes_for
from zmoe_lab.views.drawing.packing import pack, script, stylesheet
from zmoe_lab.views.drawing.page import draw
from zmoe_lab.views.drawing.picture import Picture
from zmoe_lab.views.scenes.scene import Panel, Scene
from zmoe_lab.views.scenes.selection import ViewSource, choose, sources_of
from zmoe_lab.views.scenes.state import ViewState
from zmoe_lab.views.widgets.findings import findings_html
from zmoe_lab.views.widgets.index import first_filled_view, index_of, key_of, opening_state
from zmoe_lab.views.widgets.still import WithStill


class Board(anywidget.AnyWidget):
    """The kernel's end of `widget.js`."""

    _esm = script("widget.js")
    _css = stylesheet("board.css")
    index = traitlets.Bytes().tag(sync=True)
    opening = traitlets.Dict().tag(sync=True)  # the state that comes with the index
    scenes = traitlets.Dict().tag(sync=True)  # by `key_of`: those that came with the index


class Dashboard(WithStill):
    """Runs side by side, with one view, step and rank for all. With several views it lists the findings."""

    def __init__(self, sources: Sequence[ViewSource], state: ViewState, views: Sequence[str]) -> None:
        super().__init__()
        self._views, self._version = views, 0
        self.on_still: Callable[[], None] = self.renew_still  # a widget around this one keeps the picture
        self._texts = "", ""
        self._sources, self._state = sources, state
        self._board = Board()
        self._board.on_msg(lambda _, message, buffers: self._hear(message))
        self._load(sources, state)
        self.children = [self._board]

    @property
    def trace(self) -> TraceData:
        return self._sources[0].trace

    @property
    def step(self) -> int:
        return self._state.step

    @property
    def rank(self) -> int:
        return self._state.rank

    @property
    def figure(self) -> Picture:
        """What is shown now."""
        return draw(scenes_for(self._sources, self._state), self._state)

    def show(
        self, view: str | Callable[..., Picture], step: int | None = None, rank: int | None = None
    ) -> None:
        """Open a view's tab, at `step` and `rank` if they are given."""
        name, at = name_of(view), self._sources[0].select(step, rank)
        choose("view in this widget called", name, list(self._views), None)
        # A zoom or a choice made earlier could hide what there is to see at that step.
        kept = replace(self._state, caption="") if step is None else ViewState(step=at.step)
        self._state = replace(kept, view=name, rank=self.rank if rank is None else at.rank)
        self._send_scenes(self._state, show=True)
        self.on_still()

    def update(self, trace: TraceData) -> None:
        """Show a newer trace, or another run. A selection on the last step moves on with it."""
        self.update_sources(sources_of(trace))
        self.on_still()

    def follow(self, trace: TraceData) -> None:
        """Update from a running cell. A busy kernel cannot answer clicks, so every tab is sent now."""
        self.update_sources(sources_of(trace), running=True)

    def between(self, above: str, below: str) -> "Dashboard":
        """This dashboard with HTML above and below it, also in its still picture."""
        self._texts = above, below
        self.children = [widgets.HTML(above), self._board, widgets.HTML(below)]
        return self

    def update_sources(self, sources: Sequence[ViewSource], running: bool = False) -> None:
        for source in sources:
            source.gives_verdicts = self._sources[0].gives_verdicts
        following = self.step == self._sources[0].last_step
        at = sources[0].nearest(sources[0].last_step if following else self.step, self.rank)
        self._load(sources, replace(self._state, step=at.step, rank=at.rank, caption=""), running)

    def _load(self, sources: Sequence[ViewSource], state: ViewState, running: bool = False) -> None:
        index = index_of(sources, self._views, findings=self._lists_findings(sources))
        states = [replace(state, view=name) for name in self._views] if running else [state]
        scenes = {key_of(one): pack(scenes_for(sources, one)) for one in states}
        self._sources, self._state, self._version = sources, state, self._version + 1
        with self._board.hold_sync():
            self._board.index = pack(index | {"running": running, "version": self._version})
            self._board.scenes = scenes
            self._board.opening = asdict(state)

    def _hear(self, message: dict[str, Any]) -> None:
        """The browser sends a state whose scenes are "wanted" now or "ahead", or at which it has "paused"."""
        if message["version"] != self._version:  # it is about a trace that has since been replaced
            return
        if message["why"] != "ahead":
            self._state = ViewState(**message["state"])
        if message["why"] == "paused":
            self.on_still()
        else:
            self._send_scenes(ViewState(**message["state"]))

    def _send_scenes(self, state: ViewState, show: bool = False) -> None:
        answer = {"key": key_of(state), "show": show and asdict(state), "version": self._version}
        # The browser asks for nothing more until it is answered, so it is answered even if this fails.
        text = "JupyterLab's log console has the traceback."
        scenes = [Scene("", "This view could not be drawn", "", [Panel("", text=text)], alarm=True)]
        try:
            scenes = scenes_for(self._sources, state)
        finally:
            self._board.send(answer, [pack(scenes)])

    def _around(self) -> tuple[str, str]:
        above, below = self._texts
        return above + (findings_html(self._sources[0]) if self._lists_findings(self._sources) else ""), below

    def _lists_findings(self, sources: Sequence[ViewSource]) -> bool:
        return len(self._views) > 1 and sources[0].gives_verdicts

    def __repr__(self) -> str:
        return f"<Dashboard at step {self.step}, rank {self.rank}>"


def dashboard(
    trace: TraceData,
    step: int | None = None,
    rank: int | None = None,
    *,
    view: str | None = None,
    findings: bool = True,
) -> Dashboard:
    """The findings and every view. `.update(trace)` shows a newer trace, and `.show(view)` opens a tab.

    With `findings=False` no headline judges the run either, so that a student can.
    """
    sources = sources_of(trace)
    for source in sources:
        source.gives_verdicts = findings
    if findings and (view, step, rank) == (None, None, None):
        return Dashboard(sources, opening_state(sources), list(VIEWS))
    name = first_filled_view(sources[0]) if view is None else name_of(view)
    return Dashboard(sources, figures.checked_state(name, sources, step, rank), list(VIEWS))


def widget(
    view: str | Callable[..., Picture], trace: TraceData, step: int | None = None, rank: int | None = None,
    **options: Any,
) -> Dashboard:  # fmt: skip
    """One view with its controls. `view` is its name or its function, and `options` are that function's."""
    name, sources = name_of(view), sources_of(trace)
    inspect.signature(getattr(figures, name)).bind(trace, **options)  # a TypeError for an unknown option
    return Dashboard(sources, figures.checked_state(name, sources, step, rank, **options), [name])
