"""Ask for a prediction, and keep the rest of the cell's output hidden until the student has chosen.

The questions are in `predictions.toml`, so that no answer stands in the cell. The page does all the work,
with no script, so a saved question still asks when its kernel is gone.
"""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from zmoe_lab.course.prose import styled
from zmoe_lab.markup import prose_html


@dataclass(frozen=True, repr=False)
class Question:
    question: str
    options: list[str]
    answer: str  # one of the options
    reason: str

    def __repr__(self) -> str:
        return "\n".join([f"Predict: {self.question}", *(f"  - {option}" for option in self.options)])

    def _repr_html_(self) -> str:
        options = "".join(
            f'<label class="zl-option{" zl-right" * (option == self.answer)}">'
            f'<input type="radio" name="choice"> {prose_html(option)}</label>'
            for option in self.options
        )
        return styled(
            f'<form class="zl-predict"><p><b>Predict.</b> {prose_html(self.question)}</p>{options}'
            '<p class="zl-before">Choose one to see the result.</p>'
            '<p class="zl-after"><b class="zl-yes">Yes.</b><b class="zl-no">Not quite.</b> '
            f"{prose_html(self.reason)}</p></form>"
        )


@cache
def predictions() -> dict[str, Question]:
    text = files(__package__).joinpath("predictions.toml").read_text(encoding="utf-8")
    return {name: Question(**entry) for name, entry in tomllib.loads(text).items()}


def predict(name: str) -> None:
    """Ask a lesson's question. Call it first in the cell whose output answers it."""
    from IPython.display import display

    if name not in predictions():
        raise ValueError(f"There is no prediction {name!r}. Choose from {', '.join(predictions())}.")
    display(predictions()[name])
