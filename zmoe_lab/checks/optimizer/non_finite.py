"""The optimizer never applies an infinity or a NaN."""

from collections.abc import Iterator

import numpy as np

from zmoe_lab.checks.finding import Finding, NotCheckedError, first_step, name_some, need, ranks_of
from zmoe_lab.tables.evidence import Evidence
from zmoe_lab.tables.words import name_ranks


def check(evidence: Evidence) -> Iterator[Finding]:
    trace = evidence.trace
    need(trace, "norms", otherwise="No optimizer step was recorded.")
    rows = trace.norms.merge(trace.steps, on=["rank", "step"])
    applied = rows[(rows["device"] != "") & ~np.isfinite(rows["share_sq"]) & ~rows["skipped"]]
    # A rank that stopped inside the step counts only if its optimizer had run.
    ran = trace.updates.dropna(subset=["master_after", "consumed"], how="all")
    applied = applied[~applied["unfinished"] | applied["step"].isin(ran["step"])]
    weights = evidence.weights.merge(trace.steps[["rank", "step", "unfinished"]], on=["rank", "step"])
    spoiled = weights[
        np.isfinite(weights["before"]) & ~np.isfinite(weights["after"]) & ~weights["unfinished"]
    ]

    if not applied.empty and (spoiled.empty or applied["step"].min() <= spoiled["step"].min()):
        step, bad = first_step(applied)
        seen = evidence.updates[
            (evidence.updates["step"] == step) & ~np.isfinite(evidence.updates["reduced"])
        ]
        where = f" (in {name_some(evidence.names[seen['tensor']])})" if len(seen) else ""
        norm = bad["reported"].iloc[0]
        claim = f", and the engine reported a norm of {norm:.4g}" if np.isfinite(norm) else ""
        message = (
            f"The reduced gradient is not finite on {name_ranks(bad['rank'])}{where}, yet the step was not "
            f"skipped{claim}. Test for this in every precision, bf16 and fp32 included, and skip on all "
            "ranks."
        )
        yield Finding("non_finite", "error", step, ranks_of(bad), message, "norm_averaging")
    elif not spoiled.empty:
        step, bad = first_step(spoiled)
        message = (
            f"This step made {name_some(evidence.names[bad['tensor']])} non-finite. Go back to an earlier "
            "checkpoint, and check the learning rate and the optimizer's eps."
        )
        yield Finding("non_finite", "error", step, ranks_of(bad), message)
    elif not ((rows["device"] != "") | rows["skipped"]).any():
        raise NotCheckedError(trace.info.lacks.get("updates", "No reduced gradient was recorded."))
