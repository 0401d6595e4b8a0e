"""Lay the working weights beside their masters, for the checks that compare the two."""

import pandas as pd

from zmoe_lab.checks.finding import NotCheckedError, need
from zmoe_lab.tables.evidence import Evidence
from zmoe_lab.tables.rounding import rounding


def beside_masters(evidence: Evidence) -> pd.DataFrame:
    """A row per step, owner and element. `stale_before` and `stale_after` say where the two differ."""
    need(evidence.trace, "weights", "updates", otherwise="No optimizer step was recorded.")
    rows = evidence.updates.merge(evidence.trace.weights, on=["rank", "step", "sample"])
    rows = rows[rows["master_before"].notna()]
    if rows.empty:
        raise NotCheckedError("No step showed the optimizer's master weights.")
    for when in ("before", "after"):
        rows[f"stale_{when}"] = differ(evidence, rows["tensor"], rows[when], rows[f"master_{when}"])
    return rows


def differ(evidence: Evidence, tensors: pd.Series, first: pd.Series, second: pd.Series) -> pd.Series:
    """Whether two weights are further apart than one step of their parameter's type."""
    steps = [rounding(dtype) for dtype in evidence.parameters["dtype"]]
    relative = pd.Series([2 * one.relative for one in steps]).to_numpy()[tensors]
    absolute = pd.Series([one.absolute for one in steps]).to_numpy()[tensors]
    return (first - second).abs() > relative * second.abs() + absolute
