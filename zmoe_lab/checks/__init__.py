"""Say what is wrong with a run, from the tables of its trace alone.

The files here are the machinery. `diagnosis` lists the checks and runs them. A check yields what `finding`
defines, or gives up through `requirements`, and `report` shows the result and its `coverage`.

The folders hold the checks, grouped by what they look at: `loop`, `gradients`, `optimizer`, `weights`,
`distributed`, `moe` and `performance`. Each file with a function `check(evidence)` is one check. Its name is
the check's name, and its docstring is the rule that the report shows.
"""

from zmoe_lab.checks.diagnosis import diagnose
from zmoe_lab.checks.finding import Finding
from zmoe_lab.checks.report import Report

__all__ = ["Finding", "Report", "diagnose"]
