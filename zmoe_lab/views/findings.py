"""Findings as HTML, for the dashboard and the report. Text takes the colour of the page's theme."""

from collections import Counter
from html import escape

from zmoe_lab.checks import Finding, Report
from zmoe_lab.checks.finding import Severity
from zmoe_lab.checks.report import title_of
from zmoe_lab.markup import prose_html
from zmoe_lab.tables.data import TraceData
from zmoe_lab.tables.words import count
from zmoe_lab.views import style
from zmoe_lab.views.catalog import VIEWS
from zmoe_lab.views.selection import describe, ranks_of, steps_of

_SEVERITIES: dict[Severity, str] = {"error": style.RED, "warning": style.ORANGE, "note": style.SKY}


def place_of(finding: Finding, trace: TraceData) -> tuple[str, int | None, int | None] | None:
    """The view, step and rank that show a finding, as far as the trace still holds them."""
    if finding.view not in VIEWS:
        return None
    ranks = ranks_of(trace)
    rank = next((rank for rank in finding.ranks if rank in ranks), None)
    return finding.view, finding.step if finding.step in steps_of(trace) else None, rank


def summary_html(trace: TraceData, report: Report, listed: int | None = None) -> str:
    """The tally. It opens into the list of checks, since "no findings" says little if few could run."""
    found = Counter(finding.severity for finding in report.findings)
    verdict = ", ".join(count(found[name], name) for name in _SEVERITIES if found[name]) or "No findings"
    if listed is not None and len(report.findings) > listed:
        verdict += f" (the first {listed} are listed)"
    statuses = Counter(outcome.status for outcome in report.checks.values())
    tally = ", ".join(f"{how_many} {status}" for status, how_many in statuses.most_common())
    steps = trace.steps.step.nunique() or len(steps_of(trace))
    run = ", ".join(filter(None, [describe(trace), count(steps, "step")]))
    checks = "".join(
        f"<li><b>{name}</b>, {outcome.status}: {prose_html(outcome.reason)}</li>"
        for name, outcome in report.checks.items()
    )
    notes = "".join(
        f'<div style="opacity:.75;line-height:1.4">{prose_html(note)}</div>' for note in report.remarks()
    )
    return (
        f'<details><summary style="cursor:pointer"><b style="font-size:1.15em">{verdict}</b> '
        f'<span style="opacity:.75">· checks: {tally} · {escape(run)}</span></summary>'
        f'<ul style="line-height:1.4">{checks}</ul></details>{notes}'
    )


def finding_html(finding: Finding) -> str:
    place = title_of(finding)
    followers = ", ".join(dict.fromkeys(other.check for other in finding.consequences))
    also = f" It also explains what these checks found: {followers}." if followers else ""
    return (
        f'<div style="border-left:4px solid {_SEVERITIES[finding.severity]};padding:2px 10px;'
        f'line-height:1.45;overflow-wrap:anywhere"><b>{finding.severity.capitalize()}</b> '
        f'<span style="opacity:.75">({escape(place)})</span> '
        f"{prose_html(finding.message)}{escape(also)}</div>"
    )
