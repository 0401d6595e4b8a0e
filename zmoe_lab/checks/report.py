"""What `diagnose` returns, as text and as HTML."""

import re
import textwrap
from dataclasses import dataclass, field
from html import escape
from typing import Literal

from zmoe_lab.checks.coverage import Coverage
from zmoe_lab.checks.finding import Finding
from zmoe_lab.markup import prose_html
from zmoe_lab.tables.words import count, name_ranks

# Mid-tones, to be legible on a light and on a dark page. The word beside each says the same.
_COLOURS = {
    "error": "#d6453d",
    "warning": "#b87700",
    "note": "#3d7fc9",
    "passed": "#2c9159",
    "not checked": "#808080",
}


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "failed", "not checked"]
    reason: str  # what must hold, or why that could not be checked


@dataclass(frozen=True, repr=False)
class Report:
    findings: list[Finding]  # the leading one first
    checks: dict[str, Outcome]
    notes: list[str]  # on the trace itself, such as missing ranks
    coverage: Coverage = field(default_factory=Coverage)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def _headline(self) -> str:
        severities = [finding.severity for finding in self.findings]
        found = [
            count(severities.count(one), one) for one in ("error", "warning", "note") if one in severities
        ]
        statuses = [outcome.status for outcome in self.checks.values()]
        tally = ", ".join(
            f"{statuses.count(one)} {one}" for one in ("passed", "failed", "not checked") if one in statuses
        )
        return f"{', '.join(found) or 'No findings'}. Checks: {tally}."

    def remarks(self) -> list[str]:
        """What the headline leaves out: how much was checked, and what the trace lacks."""
        return [*filter(None, [str(self.coverage)]), *self.notes]

    def __str__(self) -> str:
        lines = [self._headline(), *self.remarks()]
        for finding in self.findings:
            lines += ["", f"{finding.severity.upper()} {title_of(finding)}", _indent(finding.message)]
            if finding.consequences:
                names = ", ".join(one.check for one in finding.consequences)
                lines.append(_indent(f"As a consequence: {names}."))
        lines.append("")
        for name, outcome in self.checks.items():
            why = f": {outcome.reason}" if outcome.status == "not checked" else ""
            lines.append(f"{name:<19}{outcome.status}{why}")
        # A trace may come from anyone, so replace control characters, which a terminal would act on.
        return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", "\n".join(lines))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        cell = '<td style="text-align:left;vertical-align:top;padding:2px 12px 2px 0">'
        rows = "".join(
            f"<tr>{cell}<code>{escape(name)}</code></td>{cell}{_badge(outcome.status)}</td>"
            f"{cell}{prose_html(outcome.reason)}</td></tr>"
            for name, outcome in self.checks.items()
        )
        return (
            f'<div style="max-width:60em;line-height:1.45"><p><b>{escape(self._headline())}</b></p>'
            + "".join(f"<p>{prose_html(note)}</p>" for note in self.remarks())
            + "".join(map(_card, self.findings))
            + f"<details><summary>All {len(self.checks)} checks</summary><table>{rows}</table></details>"
            + "</div>"
        )


def title_of(finding: Finding) -> str:
    step = f"step {finding.step}" if finding.step >= 0 else ""
    return ", ".join(filter(None, [finding.check, step, name_ranks(finding.ranks) if finding.ranks else ""]))


def _indent(text: str) -> str:
    return textwrap.fill(
        text, 100, initial_indent="  ", subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


def _badge(word: str) -> str:
    return f'<b style="color:{_COLOURS.get(word, _COLOURS["error"])};white-space:nowrap">{word}</b>'


def _card(finding: Finding) -> str:
    text = f"{_badge(finding.severity)} <b>{escape(title_of(finding))}</b><br>{prose_html(finding.message)}"
    if finding.view:
        text += f" See <code>zl.views.{escape(finding.view)}</code>."
    if finding.consequences:
        items = "".join(
            f"<li><b>{escape(title_of(one))}</b>: {prose_html(one.message)}</li>"
            for one in finding.consequences
        )
        summary = count(len(finding.consequences), "consequence")
        text += f"<details><summary>{summary}</summary><ul>{items}</ul></details>"
    border = f"border-left:4px solid {_COLOURS[finding.severity]}"
    return f'<div style="{border};padding:4px 12px;margin:10px 0;overflow-wrap:anywhere">{text}</div>'
