"""A view as a widget: the step and rank selection, the view's own controls, and its picture."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ipywidgets as widgets

from zmoe_lab.tables.data import TraceData
from zmoe_lab.views import controls
from zmoe_lab.views.catalog import VIEWS, name_of
from zmoe_lab.views.picture import WIDTH, Picture
from zmoe_lab.views.selection import Selection, last_step, ranks_of, select, steps_of
from zmoe_lab.views.still import WithStill


class Panel(widgets.VBox):
    """One view's controls and picture. It draws only when asked to, so a hidden tab costs nothing."""

    def __init__(self, name: str, changed: Callable[[Any], None]) -> None:
        self.view = VIEWS[name]
        self.controls = {control.argument: controls.build(control, changed) for control in self.view.controls}
        self.image = widgets.Image(
            format="png", layout={"width": "100%", "max_width": f"{WIDTH}px", "margin": "6px 0 0"}
        )
        self.figure = Picture()
        self.row = widgets.HBox(
            [control.box for control in self.controls.values()], layout={"flex_flow": "row wrap"}
        )
        super().__init__([widgets.Label("Drawing… If a cell is running, this waits for it to end.")])

    def draw(self, at: Selection, wanted: dict[str, Any]) -> None:
        chosen: dict[str, Any] = {}
        for spec in self.view.controls:
            control = self.controls[spec.argument]
            value = wanted.get(spec.argument, control.value if self.image.value else None)
            control.fit(spec.extent(at, chosen), value)
            chosen[spec.argument] = control.value
        step, rank = (at.step, at.rank) if steps_of(at.trace) else (None, None)
        self.figure = self.view.draw(at.trace, step, rank, **(chosen | wanted))
        self.image.value = self.figure.png()
        self.children = [self.row, self.image]


class Shell(WithStill):
    """What a single view and the dashboard share: a trace and a selection."""

    def __init__(self, trace: TraceData, step: int | None, rank: int | None) -> None:
        super().__init__()
        at = select(trace, step, rank)
        self.trace, self._changing = at.trace, False
        self._step = widgets.SelectionSlider(
            options=[0],
            description="Step",
            style=controls.AUTO_WIDTH,
            continuous_update=False,
            layout={"width": "440px"},
        )
        self._rank = widgets.Dropdown(
            description="Rank", style=controls.AUTO_WIDTH, layout={"width": "120px"}
        )
        self._selectors = widgets.HBox([self._step, self._rank], layout={"flex_flow": "row wrap"})
        self._offer(at.step, at.rank)
        self._step.observe(self._changed, "value")
        self._rank.observe(self._changed, "value")

    @property
    def step(self) -> int:
        return self._step.value

    @property
    def rank(self) -> int:
        return self._rank.value

    @property
    def figure(self) -> Picture:
        """What is shown now."""
        return self._panel().figure

    def update(self, trace: TraceData) -> None:
        """Show a newer trace, or another run. A selection on the last step moves on with it."""
        newest = select(trace, None, None)
        following = self.step == (last_step(self.trace) or 0)
        with self._redrawing():
            self.trace = newest.trace
            self._offer(newest.step if following else self.step, self.rank)

    def _panel(self) -> Panel:
        raise NotImplementedError

    def _offer(self, step: int, rank: int) -> None:
        steps, ranks = steps_of(self.trace) or [0], ranks_of(self.trace) or [0]
        self._step.options, self._rank.options = steps, ranks
        self._step.value = step if step in steps else steps[-1]
        self._rank.value = rank if rank in ranks else ranks[0]
        self._step.disabled, self._rank.disabled = len(steps) < 2, len(ranks) < 2

    @contextmanager
    def _redrawing(self, **wanted: Any) -> Iterator[None]:
        """Change any number of controls, then draw once."""
        self._changing = True
        try:
            yield
            self._panel().draw(Selection(self.trace, self.step, self.rank), wanted)
        finally:
            self._changing = False

    def _changed(self, _: Any = None, **wanted: Any) -> None:
        if not self._changing:
            with self._redrawing(**wanted):
                pass

    def _png(self) -> bytes:
        return bytes(self._panel().image.value)  # drawn already

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at step {self.step}, rank {self.rank}>"


class ViewWidget(Shell):
    def __init__(
        self, name: str, trace: TraceData, step: int | None, rank: int | None, **options: Any
    ) -> None:
        super().__init__(trace, step, rank)
        self._only = Panel(name, self._changed)
        self.children = [self._selectors, self._only]
        self._changed(**options)

    def _panel(self) -> Panel:
        return self._only


def widget(
    view: str | Callable[..., Picture], trace: TraceData, step: int | None = None, rank: int | None = None,
    **options: Any,
) -> ViewWidget:  # fmt: skip
    """One view with its controls. `view` is its name or its function, and `options` are that function's."""
    return ViewWidget(name_of(view), trace, step, rank, **options)
