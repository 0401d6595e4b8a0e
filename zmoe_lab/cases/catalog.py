"""All the cases, by name."""

import pandas as pd

from zmoe_lab.cases import gradients, norms, routing, scripts, weights
from zmoe_lab.cases.case import Case

CASES = {case.name: case for module in (gradients, norms, routing, weights, scripts) for case in module.CASES}

# A seed picks by position, and lessons rely on its answer. So a new case does not join this list.
SUSPECTS = (
    "4957", "6546", "7967", "7839", "7418", "2343", "5606", "8475", "3816",
    "5150", "5241", "5578", "7986", "1492", "503", "5104", "5156", "4141",
)  # fmt: skip


def get(name: str | int) -> Case:
    """The case named after this issue or pull request, such as "4957"."""
    key = str(name).removeprefix("#")
    if key not in CASES:
        raise ValueError(
            f"There is no case {name!r}. The cases are {', '.join(CASES)}; see zl.cases.gallery()."
        )
    return CASES[key]


def gallery() -> pd.DataFrame:
    """Every case, with the check that names it and its source."""
    rows = [(case.name, case.title, case.check, case.url) for case in CASES.values()]
    return pd.DataFrame(rows, columns=["name", "title", "check", "url"]).set_index("name")
