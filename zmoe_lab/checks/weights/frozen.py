"""Every parameter that has a gradient moves."""

from collections.abc import Iterator

import pandas as pd

from zmoe_lab.checks.finding import Finding, again, first_step, name_some, ranks_of
from zmoe_lab.checks.weights.common import beside_masters
from zmoe_lab.tables.evidence import Evidence
from zmoe_lab.tables.rounding import FLOAT32


def check(evidence: Evidence) -> Iterator[Finding]:
    rows = beside_masters(evidence)
    rows = rows[rows["master_after"].notna() & ~evidence.edited(rows, "weights", "step")]
    rows = rows.merge(evidence.trace.steps.loc[~evidence.trace.steps["skipped"], ["rank", "step"]])
    rows = rows.merge(evidence.trace.hyperparameters, on=["rank", "step", "group"])
    still = _throughout(rows, rows["after"] == rows["before"])
    cut_off = rows[still & rows["stale_after"] & ~rows["stale_before"]]
    # Adam moves a weight by about the learning rate, unless the gradient is tiny or has just turned round.
    push = rows["m_after"].abs() / ((rows["v_after"] / (1 - rows["beta2"])) ** 0.5 + rows["eps"])
    untouched = rows["m_after"].isna() | (rows["m_after"] == rows["m_before"])
    push = rows["lr"] * push.mask(untouched, 1.0 * (rows["reduced"].abs() > 1e-6))
    pushed = (rows["rule"] != "other") & (push > 16 * FLOAT32 * rows["master_before"].abs())
    idle = rows[_throughout(rows, rows["master_after"] == rows["master_before"]) & pushed]

    if not cut_off.empty:
        step, bad = first_step(cut_off)
        message = (
            f"The model's {name_some(evidence.names[bad['tensor']])} did not move, although the optimizer "
            f"moved its master by up to {(bad['master_after'] - bad['master_before']).abs().max():.3g}, so "
            "it will never learn. It has been cut off from the buffer that receives the new weights: do not "
            "cast it or replace its `.data` after `initialize`, but cast a copy in `forward`."
        )
        yield Finding("frozen", "error", step, ranks_of(bad), message + again(cut_off))
    elif not idle.empty:
        step, bad = first_step(idle)
        message = (
            f"The optimizer left {name_some(evidence.names[bad['tensor']])} unchanged, despite a gradient of "
            f"up to {bad['reduced'].abs().max():.3g} and a learning rate of {bad['lr'].max():.3g}. Check "
            "that it is stepped."
        )
        yield Finding("frozen", "error", step, ranks_of(bad), message + again(idle))
    yield from _outside_the_optimizer(evidence)


def _throughout(rows: pd.DataFrame, holds: pd.Series) -> pd.Series:
    """Whether it holds for all of the parameter's watched elements on that rank, in that step."""
    return holds.groupby([rows["rank"], rows["step"], rows["tensor"]]).transform("all").astype(bool)


def _outside_the_optimizer(evidence: Evidence) -> Iterator[Finding]:
    info, stepped = evidence.trace.info, evidence.updates[evidence.updates["group"] >= 0]
    if len(info.ranks) != info.world_size or "updates" in info.lacks:
        return
    rows = evidence.gradients
    everyone = stepped.groupby("step")["rank"].nunique() == stepped["rank"].nunique()
    rows = rows[
        rows["step"].isin(everyone.index[everyone]) & ~rows["tensor"].isin(stepped["tensor"].unique())
    ]
    if not rows.empty:
        message = (
            f"Autograd computes a gradient for {name_some(evidence.names[rows['tensor'].unique()])}, which "
            "the optimizer does not hold. Give it to the optimizer, or set `requires_grad` to False and "
            "save the work."
        )
        yield Finding("frozen", "warning", int(rows["step"].min()), ranks_of(rows), message)
