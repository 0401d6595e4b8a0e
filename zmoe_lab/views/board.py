"""The dashboard: the findings, then a tab per view, with one step and rank for all."""

from collections.abc import Callable

import ipywidgets as widgets

from zmoe_lab.checks import Finding, diagnose
from zmoe_lab.tables.data import TraceData
from zmoe_lab.views.catalog import VIEWS, name_of
from zmoe_lab.views.findings import finding_html, place_of, summary_html
from zmoe_lab.views.panels import Panel, Shell
from zmoe_lab.views.picture import Picture
from zmoe_lab.views.selection import Selection, select

_MOST_FINDINGS = 30


class Dashboard(Shell):
    def __init__(self, trace: TraceData, step: int | None, rank: int | None, view: str | None) -> None:
        super().__init__(trace, step, rank)
        self._summary = widgets.HTML()
        self._findings = widgets.VBox(
            layout={"max_height": "210px", "overflow": "hidden auto", "margin": "0 0 8px"}
        )
        self._listed: list[Finding] = []
        self._tabs = widgets.Tab(
            [Panel(name, self._changed) for name in VIEWS], titles=[v.title for v in VIEWS.values()]
        )
        self._following = widgets.Label(layout={"display": "none"})
        self.children = [self._summary, self._findings, self._following, self._selectors, self._tabs]
        self._list_findings()
        self._tabs.observe(self._changed, "selected_index")

        # Unless told where, open on the worst finding, or else on the first view that has something to show.
        faults = (place_of(found, self.trace) for found in self._listed if found.severity == "error")
        fault = next(filter(None, faults), None)
        if fault and (view, step, rank) == (None, None, None):
            self.show(*fault)
        else:
            filled = (name for name, entry in VIEWS.items() if len(self.trace.tables[entry.table]))
            self.show(view or next(filled, next(iter(VIEWS))))

    def show(
        self, view: str | Callable[..., Picture], step: int | None = None, rank: int | None = None
    ) -> None:
        """Open a view's tab, at `step` and `rank` if they are given."""
        name, at = name_of(view), select(self.trace, step, rank)
        # A zoom or a choice made earlier could hide what there is to see at that step.
        cleared = {} if step is None else {control.argument: None for control in VIEWS[name].controls}
        with self._redrawing(**cleared):
            self._offer(self.step if step is None else at.step, self.rank if rank is None else at.rank)
            self._tabs.selected_index = list(VIEWS).index(name)

    def update(self, trace: TraceData) -> None:
        self._renew(trace, running=False)

    def follow(self, trace: TraceData) -> None:
        """Update from a running cell. A busy kernel cannot answer clicks, so every tab is drawn now."""
        self._renew(trace, running=True)
        for panel in self._tabs.children:
            if panel is not self._panel():
                panel.draw(Selection(self.trace, self.step, self.rank), {})

    def _renew(self, trace: TraceData, running: bool) -> None:
        super().update(trace)
        self._list_findings()
        self._following.value = f"Following the run, now at step {self.step}. The controls come when it ends."
        self._following.layout.display = None if running else "none"
        for controls in (self._selectors, *(panel.row for panel in self._tabs.children)):
            controls.layout.display = "none" if running else None

    def _panel(self) -> Panel:
        return self._tabs.children[self._tabs.selected_index or 0]

    def _preface(self) -> str:
        return self._summary.value + "".join(map(finding_html, self._listed))

    def _list_findings(self) -> None:
        report = diagnose(self.trace)
        self._summary.value = summary_html(self.trace, report, _MOST_FINDINGS)
        if report.findings[:_MOST_FINDINGS] != self._listed:
            self._listed, old = report.findings[:_MOST_FINDINGS], self._findings.children
            self._findings.children = [self._row(finding) for finding in self._listed]
            for row in old:  # the kernel keeps every widget until it is closed
                for part in (*row.children, row):
                    part.close()

    def _row(self, finding: Finding) -> widgets.HBox:
        parts = [widgets.HTML(finding_html(finding), layout={"flex": "1 1 0"})]
        if place := place_of(finding, self.trace):
            button = widgets.Button(description="Show", tooltip=VIEWS[place[0]].title)
            button.layout = {"width": "72px", "flex": "none"}
            button.on_click(lambda _: self.show(*(place_of(finding, self.trace) or place)))
            parts.append(button)
        return widgets.HBox(parts, layout={"align_items": "center", "flex": "none"})


def dashboard(
    trace: TraceData, step: int | None = None, rank: int | None = None, *, view: str | None = None
) -> Dashboard:
    """The findings and every view. `.update(trace)` shows a newer trace, and `.show(view)` opens a tab."""
    return Dashboard(trace, step, rank, view)
