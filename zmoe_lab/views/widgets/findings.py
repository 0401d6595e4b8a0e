"""Findings as HTML, and where each one's Show button leads."""

import re
from collections import Counter
from dataclasses import replace
from html import escape

import numpy as np

from zmoe_lab.checks import Finding
from zmoe_lab.checks.finding import Severity
from zmoe_lab.checks.report import title_of
from zmoe_lab.markup import prose_html
from zmoe_lab.tables.words import count
from zmoe_lab.views import style
from zmoe_lab.views.catalog import VIEWS
from zmoe_lab.views.scenes.selection import Selection, ViewSource, report_of, whole
from zmoe_lab.views.scenes.state import ViewState
from zmoe_lab.views.scenes.timeline.lanes import timelines
from zmoe_lab.views.scenes.timeline.view import window

_SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
_SITE = re.compile(r"\S*[/\\](\S+:\d+)")


def state_of(finding: Finding, source: ViewSource) -> ViewState:
    """The view, step and rank that show a finding, with its evidence picked."""
    picked: dict[str, list] = {name: list(values) for name, values in finding.evidence.items()}
    ranks = [rank for rank in picked.pop("rank", finding.ranks) if rank in source.ranks]
    at = source.nearest(finding.step, min(ranks, default=0))
    sentence = re.split(r"(?<=\.) (?=[A-Z`])", finding.message)[0].removesuffix(".")
    caption = _SITE.sub(lambda site: style.short_site(site[0]), sentence).replace("`", "")
    state = ViewState(
        finding.view, at.step, at.rank, picked=picked, check=finding.check, urgent=finding.severity != "note"
    )
    if finding.check == "stragglers":  # the timeline's own headline names the rank
        return replace(state, picked={name: values[:1] for name, values in picked.items()})
    if finding.check == "collectives":
        return replace(state, caption=caption, zoom=_around_calls(at, picked.get("collective", [])))
    waits = at.all_ranks("syncs")
    waits = waits[
        np.isin(waits.site, picked.get("site", [])) & np.isfinite(waits.start_us + waits.duration_us)
    ]
    if finding.check != "syncs" or not waits:
        return replace(state, caption=caption)
    longest = waits[waits.duration_us.argmax()]
    at = source.nearest(at.step, int(longest.rank))
    if at.rank not in timelines(source, at.step):
        return state
    zoom = window(at, longest.start_us, longest.start_us + longest.duration_us)
    return replace(state, rank=at.rank, options={"without": longest.site}, zoom={"time": zoom})


def _around_calls(at: Selection, rows: list) -> dict[str, tuple[float, float]]:
    calls = whole(at.source, "collectives")[np.array(rows, int)].where(rank=at.rank)
    calls = calls[np.isfinite(calls.start_us + calls.end_us)]
    if not calls or at.rank not in timelines(at.source, at.step):
        return {}
    return {"time": window(at, calls.start_us[0], calls.end_us[0])}


def findings_html(source: ViewSource, buttons: bool = False, after: dict[int, str] | None = None) -> str:
    """The tally, then a line for each finding that opens into its whole message.

    The tally opens into the list of checks, since "no findings" says little if few could run. `after` is more
    HTML for some findings, by their place.
    """
    report = report_of(source)
    found = Counter(finding.severity for finding in report.findings)
    verdict = ", ".join(count(found[name], name) for name in _SEVERITIES if found[name]) or "No findings"
    statuses = Counter(outcome.status for outcome in report.checks.values())
    tally = ", ".join(f"{how_many} {status}" for status, how_many in statuses.most_common())
    steps = count(source.trace.steps.step.nunique() or len(source.steps), "step")
    run = ", ".join(filter(None, [source.description, steps]))
    checks = "".join(
        f"<li><b>{name}</b>, {outcome.status}: {prose_html(outcome.reason)}</li>"
        for name, outcome in report.checks.items()
    )
    name = f"{escape(source.name)}: " if source.name else ""
    remarks = " ".join(map(prose_html, report.remarks()))
    rows = "".join(
        _finding_html(finding, place if buttons else None) + (after or {}).get(place, "")
        for place, finding in enumerate(report.findings)
    )
    return (
        f'<details class="zl-tally"><summary><b>{name}{verdict}</b> <span>· checks: {tally} · {escape(run)}'
        f'</span></summary><ul>{checks}</ul></details><p class="zl-remarks">{remarks}</p>{rows}'
    )


def _finding_html(finding: Finding, place: int | None) -> str:
    followers = ", ".join(dict.fromkeys(other.check for other in finding.consequences))
    also = f" It also explains what these checks found: {followers}." if followers else ""
    title, button = escape(title_of(finding)), ""
    if place is not None:
        name = f"Show {title} in {VIEWS[finding.view].title}"
        button = f'<button type="button" data-finding="{place}" aria-label="{name}">Show</button>'
    return (
        f'<div class="zl-finding zl-{finding.severity}"><p><b>{finding.severity.capitalize()}</b> '
        f"<span>({title})</span> {prose_html(finding.message)}{escape(also)}</p>{button}</div>"
    )
