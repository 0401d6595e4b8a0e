"""The optimizer takes in the reduced gradient times min(1, limit / norm)."""

from collections.abc import Iterator

import numpy as np

from zmoe_lab.checks.finding import (
    Finding,
    NotCheckedError,
    again,
    first_step,
    need,
    need_all_ranks,
    ranks_of,
)
from zmoe_lab.tables.evidence import Evidence
from zmoe_lab.tables.rounding import norm_tolerance


def check(evidence: Evidence) -> Iterator[Finding]:
    trace = evidence.trace
    need(trace, "norms", otherwise="No optimizer step was recorded.")
    rows = trace.norms
    # Against the engine's own norm where there is one: whether that is right is the `norm` check's matter.
    norm = rows["reported"].fillna(rows["true"])
    wanted = (rows["limit"] / (norm + 1e-6)).clip(upper=1).where(rows["limit"] > 0, 1.0)
    rows = rows.assign(norm=norm, wanted=wanted)
    rows = rows[np.isfinite(rows["wanted"]) & np.isfinite(rows["clip_factor"]) & ~np.isinf(rows["norm"])]
    if rows.empty:
        need_all_ranks(trace)
        raise NotCheckedError("No step showed what the optimizer took in.")
    slack = (norm_tolerance(trace.info) + (2e-6 / (rows["norm"] + 1e-6)).where(rows["wanted"] < 1, 0)) * rows[
        "wanted"
    ]
    wrong = rows[(rows["clip_factor"] - rows["wanted"]).abs() > slack]
    if wrong.empty:
        return
    step, bad = first_step(wrong)
    row = bad.iloc[0]
    message = f"The optimizer took in {row['clip_factor']:.4g} times the reduced gradient, "
    if row["limit"] > 0:
        message += (
            f"where a norm of {row['norm']:.4g} and a limit of {row['limit']:.4g} call for "
            f"{row['wanted']:.4g}. The norm after clipping is {row['norm'] * row['clip_factor']:.4g} instead "
            f"of {row['norm'] * row['wanted']:.4g}. "
        )
        if np.isclose(row["clip_factor"], max(1, row["limit"] / (row["norm"] + 1e-6)), rtol=0.01):
            message += "That is the larger of 1 and limit / norm. "
        message += "Multiply by the smaller of 1 and limit / norm"
    else:
        message += "although clipping is off. Pass the gradient on as it is"
    scales = trace.steps.loc[trace.steps["step"] == step, "loss_scale"]
    if (scales > 1).any():
        message += (
            f", and divide by the loss scale that backward used ({scales.max():g}), not by the next one"
        )
    yield Finding("clipping", "error", step, ranks_of(bad), f"{message}.{again(wrong)}", "norm_averaging")
