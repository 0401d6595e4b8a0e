"""Compare the working weights, which the forward pass uses, with the optimizer's master weights."""

import numpy as np
import pandas as pd

from zmoe_lab.checks.requirements import NotCheckedError, need
from zmoe_lab.tables.evidence import Evidence
from zmoe_lab.tables.rounding import rounding


def weights_and_masters(evidence: Evidence) -> pd.DataFrame:
    """A row per step, rank and element. `stale_before` and `stale_after` mark where the two differ."""
    need(evidence.trace, "weights", "updates")
    rows = evidence.updates.merge(evidence.trace.weights, on=["rank", "step", "sample"])
    rows = rows[rows["master_before"].notna()]
    if rows.empty:
        raise NotCheckedError("No step showed the optimizer's master weights.")
    for when in ("before", "after"):
        rows[f"stale_{when}"] = differ(evidence, rows["tensor"], rows[when], rows[f"master_{when}"])
    return rows


def differ(evidence: Evidence, tensors: pd.Series, first: pd.Series, second: pd.Series) -> pd.Series:
    """Whether two weights differ by more than rounding to their parameter's type can explain."""
    errors = [rounding(dtype) for dtype in evidence.parameters["dtype"]]
    relative = np.array([2 * one.relative for one in errors])[tensors]
    absolute = np.array([one.absolute for one in errors])[tensors]
    return (first - second).abs() > relative * second.abs() + absolute
