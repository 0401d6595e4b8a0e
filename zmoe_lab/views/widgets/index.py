"""What the browser needs besides the scenes: the views, steps and ranks to choose from, and the findings."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from zmoe_lab.views import style
from zmoe_lab.views.catalog import VIEWS, variant_of
from zmoe_lab.views.scenes.selection import ViewSource, report_of
from zmoe_lab.views.scenes.state import ViewState
from zmoe_lab.views.widgets.findings import findings_html, state_of
from zmoe_lab.views.widgets.terms import TERMS


def key_of(state: ViewState) -> str:
    """Names the scenes that a state needs. `state.js` makes the same name."""
    variant = variant_of(state)
    return f"{state.view}|{state.step}|{state.rank}|{'' if variant is None else variant}"


def index_of(sources: Sequence[ViewSource], views: Sequence[str], findings: bool) -> dict[str, Any]:
    """Steps, ranks and findings are those of the first run."""
    first = sources[0]
    return {
        "views": [{"name": one, "title": VIEWS[one].title, "variant": VIEWS[one].variant} for one in views],
        "steps": first.steps or [0],
        "ranks": first.ranks or [0],
        "findings": findings_html(first, buttons=True) if findings else "",
        "shown": [asdict(state_of(one, first)) for one in report_of(first).findings] if findings else [],
        "terms": TERMS,
        "colors": {"ink": style.INK, "muted": style.MUTED, "grey": style.GREY, "rule": style.RULE,
                   "paper": style.PAPER, "alarm": style.RED},
        "dark": style.DARK,
    }  # fmt: skip


def opening_state(sources: Sequence[ViewSource]) -> ViewState:
    """The first error, or else the first view that has something to show. A case opens on any finding."""
    first = sources[0]
    report = report_of(first)
    if found := report.errors or (report.findings if len(sources) > 1 else []):
        return state_of(found[0], first)
    at = first.select(None, None)
    # Two runs of which neither is wrong differ in their speed.
    return ViewState("sync_timeline" if len(sources) > 1 else first_filled_view(first), at.step, at.rank)


def first_filled_view(source: ViewSource) -> str:
    filled = (name for name, view in VIEWS.items() if len(source.trace.tables[view.table]))
    return next(filled, next(iter(VIEWS)))
