"""Findings as HTML, for the dashboard and the report. Text takes the colour of the page's theme."""

from collections import Counter
from html import escape
from typing import Any

from zmoe_lab.tables.data import TraceData
from zmoe_lab.views import style
from zmoe_lab.views.catalog import VIEWS
from zmoe_lab.views.selection import describe, ranks_of, steps_of

_SEVERITIES = {"error": style.RED, "warning": style.ORANGE, "note": style.SKY}


def place_of(finding: Any, trace: TraceData) -> tuple[str, int | None, int | None] | None:
    """The view, step and rank that show a finding, as far as the trace still holds them."""
    if finding.view not in VIEWS:
        return None
    ranks = ranks_of(trace)
    rank = next((rank for rank in finding.ranks if rank in ranks), None)
    return finding.view, finding.step if finding.step in steps_of(trace) else None, rank


def summary_html(trace: TraceData, findings: list[Any], listed: int | None = None) -> str:
    found = Counter(finding.severity for finding in findings)
    verdict = ", ".join(style.count(found[name], name) for name in _SEVERITIES if found[name]) or "No findings"
    if listed is not None and len(findings) > listed:
        verdict += f" (the first {listed} are listed)"
    run = ", ".join(filter(None, [describe(trace), style.count(len(steps_of(trace)), "step")]))
    notes = "".join(f'<div style="opacity:.75;line-height:1.4">{escape(note)}</div>' for note in trace.info.notes)
    return f'<b style="font-size:1.15em">{verdict}</b> <span style="opacity:.75">· {escape(run)}</span>{notes}'


def finding_html(finding: Any) -> str:
    step = f"step {finding.step}" if finding.step is not None and finding.step >= 0 else ""
    place = ", ".join(filter(None, [finding.check, step, style.rank_set(finding.ranks) if finding.ranks else ""]))
    return (
        f'<div style="border-left:4px solid {_SEVERITIES[finding.severity]};padding:2px 10px;line-height:1.45;'
        f'overflow-wrap:anywhere"><b>{finding.severity.capitalize()}</b> '
        f'<span style="opacity:.75">({escape(place)})</span> {escape(finding.message)}</div>'
    )
