"""What an exercise's check says."""

from dataclasses import dataclass
from html import escape
from typing import Literal

from zmoe_lab.markup import prose_html

Status = Literal["solved", "not yet solved", "not right yet"]
# Mid-tones, legible on a light and on a dark page.
_COLOURS = {"solved": "#2c9159", "not yet solved": "#808080", "not right yet": "#b87700"}


class Mistake(Exception):
    """Ends a check early, on a rank or off it. The argument is the hint."""


@dataclass(frozen=True)
class Trial:
    """One run of an answer."""

    setting: str  # such as "4 ranks, ep=2"
    measured: str
    hint: str = ""  # empty if it passed


@dataclass(frozen=True, repr=False)
class Verdict:
    exercise: str
    status: Status
    hint: str = ""
    trials: tuple[Trial, ...] = ()
    details: str = ""  # the error, if the answer raised one or hung

    @property
    def solved(self) -> bool:
        return self.status == "solved"

    def __repr__(self) -> str:
        rows = [f"  {'✗' if trial.hint else '✓'} {trial.setting}: {trial.measured}" for trial in self.trials]
        parts = [f"Exercise {self.exercise}: {self.status}", self.hint, *rows, self.details]
        return "\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        colour = _COLOURS[self.status]
        parts = [
            f'<b style="color:{colour}">{self.status.capitalize()}</b> · {prose_html(f"`{self.exercise}`")}'
        ]
        if self.hint:
            parts.append(f'<div style="margin-top:6px">{prose_html(self.hint)}</div>')
        if self.trials:
            parts.append(f'<table style="margin:6px 0 0">{"".join(map(_row, self.trials))}</table>')
        if self.details:
            parts.append(f'<pre style="margin:8px 0 0;font-size:90%">{escape(self.details)}</pre>')
        style = f"border-left:4px solid {colour};padding:6px 12px"
        return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(parts)}</div>'


def _row(trial: Trial) -> str:
    mark, status = ("✗", "not right yet") if trial.hint else ("✓", "solved")
    cells = [
        f'<b style="color:{_COLOURS[status]}">{mark}</b>',
        prose_html(trial.setting),
        prose_html(trial.measured),
    ]
    return "<tr>" + "".join(f'<td style="text-align:left">{cell}</td>' for cell in cells) + "</tr>"
