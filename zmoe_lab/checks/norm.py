"""The engine's norm counts every element of the model once, and is the same on all ranks."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from zmoe_lab.checks.finding import (
    Finding,
    NotCheckedError,
    again,
    first_step,
    need,
    need_all_ranks,
    ranks_of,
)
from zmoe_lab.tables.data import TraceData
from zmoe_lab.tables.evidence import Evidence, rank_list
from zmoe_lab.tables.rounding import gradient_rounding, norm_tolerance


def check(evidence: Evidence) -> Iterator[Finding]:
    trace = evidence.trace
    need(trace, "norms", otherwise="No optimizer step was recorded.")
    need_all_ranks(trace)
    rows, tolerance = trace.norms, norm_tolerance(trace.info)
    rows = rows[np.isfinite(rows["true"])]
    # An engine that keeps its norm to itself gives it away whenever it clips.
    clipped = (rows["limit"] > 0) & rows["clip_factor"].between(0, 1 - tolerance, inclusive="neither")
    rows = rows.assign(
        used=rows["reported"].fillna((rows["limit"] / rows["clip_factor"] - 1e-6).where(clipped))
    )
    rows = rows[rows["used"].notna()]
    if rows.empty:
        raise NotCheckedError(
            "No step has both a finite gradient and a norm that the engine reported or clipped by."
        )
    slack = tolerance * rows["true"] + 2e-6 * rows["reported"].isna() + gradient_rounding(trace.info).absolute
    wrong = rows[(rows["used"] - rows["true"]).abs() > slack]
    if wrong.empty:
        return
    step, bad = first_step(wrong)
    now = rows[rows["step"] == step]
    low, high, true = now["used"].min(), now["used"].max(), now["true"].iloc[0]
    if high - low > tolerance * true:
        message = (
            f"The ranks disagree on the gradient norm: from {low:.4g} to {high:.4g}, where the truth is "
            f"{true:.4g}. "
        )
    else:
        verb = "reports" if now["reported"].notna().all() else "clips by"
        message = f"The engine {verb} a gradient norm of {high:.4g} where the truth is {true:.4g}. "
    limit = now["limit"].iloc[0]
    if limit > 0 and max(high, true) > limit and true > 0:
        used = now["used"].iloc[int(np.argmax((now["used"] - true).abs()))]
        message += (
            f"Clipping therefore leaves the gradient {max(true, limit) / max(used, limit):.3g} times what it "
            "should be. "
        )
    message += _suspect(trace, now, tolerance)
    message += "Add up squares so that each element counts once, over all ranks, and take the root last."
    yield Finding("norm", "error", step, ranks_of(bad), message + again(wrong), "norm_averaging")


def _suspect(trace: TraceData, now: pd.DataFrame, tolerance: float) -> str:
    """Try the usual wrong formulas on the measured pieces."""
    now = now.set_index("rank")
    dense = (now["dense_sq"] / now["dense_copies"]).sum()
    experts = now["expert_sq"] / now["expert_copies"]
    holders = trace.parameters[trace.parameters["kind"] == "expert"].groupby("rank")["holders"].first()
    own = pd.Series({rank: experts.reindex(rank_list(holders.get(rank, ""))).sum() for rank in now.index})
    held = now["dense_sq"] + now["expert_sq"]
    formulas = {
        "each rank's norm with only its own experts in it": np.sqrt(dense + own),
        "the mean of the ranks' norms, although they hold different experts": np.sqrt(dense + own).mean(),
        "the norm of the dense gradients alone": np.sqrt(dense),
        "the norm with the experts' part averaged over the ranks": np.sqrt(dense + np.sqrt(own).mean() ** 2),
        "the norm with the experts' squares averaged over the ranks": np.sqrt(dense + own.mean()),
        "the norm of each rank's own shard": np.sqrt(held),
        "the mean of the shards' norms": np.sqrt(held).mean(),
        "the norm with every rank's copy counted": np.sqrt(held.sum()),
        "the square of the norm": now["true"] ** 2,
    }
    errors = {text: np.max(np.abs(now["used"] - value)) for text, value in formulas.items()}
    best = min(errors, key=lambda text: errors[text])
    if errors[best] <= 0.2 * tolerance * now["used"].max():
        return f"That is {best}. "
    edits = trace.edits
    if ((edits["what"] == "gradient") & (edits["step"] == now["step"].iloc[0])).any():
        return "A gradient was edited in this step, so the norm may date from before the edit. "
    return ""
