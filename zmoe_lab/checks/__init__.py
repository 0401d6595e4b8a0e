"""Say what is wrong with a run, from the tables of its trace alone.

The files here are the machinery. `diagnosis` lists the checks and runs them. A check yields what `finding`
defines, or gives up through `requirements`, and `report` shows the result.

The folders hold the checks, grouped by what they look at: `gradients`, `optimizer`, `weights`, `distributed`,
`moe` and `performance`. Each file in them but `common` is one check. Its name is the check's name, its
docstring is the rule that the report shows, and its function `check(evidence)` yields the findings.
"""

from zmoe_lab.checks.diagnosis import diagnose
from zmoe_lab.checks.finding import Finding
from zmoe_lab.checks.report import Report

__all__ = ["Finding", "Report", "diagnose"]
