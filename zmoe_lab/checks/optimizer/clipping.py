"""The optimizer takes in the reduced gradient times min(1, limit / norm)."""

import numpy as np
import pandas as pd

from zmoe_lab.checks.finding import Findings, earliest, finding_at, recurrence
from zmoe_lab.checks.optimizer.common import clip_factor, engine_norms
from zmoe_lab.checks.requirements import NotCheckedError, need, need_all_ranks
from zmoe_lab.tables.evidence import Evidence
from zmoe_lab.tables.rounding import norm_tolerance


def check(evidence: Evidence) -> Findings:
    trace = evidence.trace
    need(trace, "norms")
    if found := [*_scaled_by_hand(evidence)]:
        yield from found
        return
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
        # A loop of the user's own, with no engine, has no accumulation steps on record.
        if trace.info.accumulation_steps is None and np.isclose(row["clip_factor"], 1, rtol=0.01):
            message += (
                "Clip after the window's last backward pass and before the step, and give it a new "
                "`model.parameters()` each time"
            )
        else:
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


def _scaled_by_hand(evidence: Evidence) -> Findings:
    """A loop that clips with code of its own. Its limit is unknown, but all ranks must use one factor."""
    trace = evidence.trace
    rows = evidence.updates[evidence.updates["accumulated"].abs() > 1e-6]
    rows = rows.merge(trace.steps.loc[~trace.steps["skipped"], ["rank", "step", "loss_scale"]])
    yield from _cut_off_while_scaled(rows)
    rows = rows.assign(factor=rows["reduced"] / rows["accumulated"])
    rows = rows.groupby(["step", "rank"], as_index=False).agg(
        low=("factor", "min"), high=("factor", "max"), loss_scale=("loss_scale", "max")
    )
    slack = 1 + norm_tolerance(trace.info)
    rows = rows[(rows["low"] > 0) & (rows["high"] <= slack * rows["low"])]  # one factor for the whole rank
    steps = rows.groupby("step")
    split = rows[steps["low"].transform("max") > slack * steps["high"].transform("min")]
    scaled = rows[(rows["loss_scale"] >= 256) & (rows["high"] * rows["loss_scale"] < 30)]
    if not split.empty:
        now = earliest(split)
        message = (
            f"After backward, the loop multiplies each rank's gradient by a factor of its own, from "
            f"{now['low'].min():.4g} to {now['high'].max():.4g}. That is what clipping by the norm of the "
            "local shards does, and it turns the gradient. Sum the squares over all ranks first, or pass "
            f"the sharded parameters themselves to `clip_grad_norm_`.{recurrence(split)}"
        )
        yield finding_at(now, "clipping", "error", message, "norm_averaging")
    elif not scaled.empty:
        row = scaled.iloc[0]
        message = (
            f"After backward, the loop multiplies the gradient by {row['high']:.3g}, about one over the loss "
            f"scale of {row['loss_scale']:g}, which the step also takes out. If that is clipping, call "
            f"`scaler.unscale_(optimizer)` before it.{recurrence(scaled)}"
        )
        yield finding_at(earliest(scaled), "clipping", "warning", message, "norm_averaging")


def _cut_off_while_scaled(rows: pd.DataFrame) -> Findings:
    """Clipping by value leaves many elements at its limit. A limit of about 1 was meant for unscaled ones."""
    size = rows["reduced"].abs()
    at_limit = (size == size.groupby(rows["step"]).transform("max")) & (size < rows["accumulated"].abs())
    many = at_limit.groupby(rows["step"]).transform("sum") >= 5
    wrong = rows[
        at_limit & many & (rows["loss_scale"] >= 256) & (size * rows["loss_scale"]).between(0.05, 10)
    ]
    if not wrong.empty:
        row = wrong.iloc[0]
        message = (
            f"The loop cuts the gradient's elements off at {abs(row['reduced']):.3g}, which is "
            f"{abs(row['reduced']) * row['loss_scale']:.3g} over the loss scale. Call "
            f"`scaler.unscale_(optimizer)` before you clip by value.{recurrence(wrong)}"
        )
        yield finding_at(earliest(wrong), "clipping", "warning", message, "norm_averaging")
