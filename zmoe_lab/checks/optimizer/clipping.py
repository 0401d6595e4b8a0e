"""The optimizer takes in the reduced gradient times min(1, limit / norm)."""

import numpy as np

from zmoe_lab.checks.finding import Findings, earliest, finding_at, recurrence
from zmoe_lab.checks.optimizer.common import clip_factor, engine_norms
from zmoe_lab.checks.requirements import NotCheckedError, need, need_all_ranks
from zmoe_lab.tables.evidence import Evidence
from zmoe_lab.tables.rounding import norm_tolerance


def check(evidence: Evidence) -> Findings:
    trace = evidence.trace
    need(trace, "norms")
    rows = engine_norms(trace)
    # Judge clipping by the norm that the engine reported, if any. The `norm` check judges that norm itself.
    norm = rows["claimed"].fillna(rows["true"])
    rows = rows.assign(norm=norm, wanted=clip_factor(rows["limit"], norm))
    rows = rows[np.isfinite(rows["wanted"]) & np.isfinite(rows["clip_factor"]) & ~np.isinf(rows["norm"])]
    if rows.empty:
        need_all_ranks(trace)
        raise NotCheckedError(trace.info.lacks.get("updates", "No step showed what the optimizer took in."))
    slack = norm_tolerance(trace.info) + (2e-6 / (rows["norm"] + 1e-6)).where(rows["wanted"] < 1, 0)
    # The factor that the true norm calls for is right too, whatever the engine reports.
    true_factor = clip_factor(rows["limit"], rows["true"])
    wrong = rows[
        ((rows["clip_factor"] - rows["wanted"]).abs() > slack * rows["wanted"])
        & ~((rows["clip_factor"] - true_factor).abs() <= slack * true_factor)
    ]
    if wrong.empty:
        return
    bad = earliest(wrong)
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
    if row["loss_scale"] > 1:
        message += (
            f", and divide by the loss scale that backward used ({row['loss_scale']:g}), not by the next one"
        )
    yield finding_at(bad, "clipping", "error", f"{message}.{recurrence(wrong)}", "norm_averaging")
