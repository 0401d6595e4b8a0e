"""Ranks skip a step together or not at all, and not so often that training stalls."""

import numpy as np

from zmoe_lab.checks.finding import Finding, Findings, earliest, finding_at, recurrence, step_of
from zmoe_lab.checks.optimizer.common import optimizer_ran
from zmoe_lab.checks.requirements import need
from zmoe_lab.tables.evidence import Evidence
from zmoe_lab.tables.words import count, name_ranks

_SHARE = "Share the overflow flag between all ranks before deciding."


def check(evidence: Evidence) -> Findings:
    trace = evidence.trace
    need(trace, "norms", "steps")
    rows = trace.steps.merge(trace.norms[["rank", "step", "true"]], on=["rank", "step"])
    skipped = rows[rows["skipped"]]
    if skipped.empty:
        return
    # A rank that never finished the step counts as not skipping it if its optimizer ran.
    rows = rows.merge(optimizer_ran(trace), how="left", indicator=True)
    went_on = rows[~rows["skipped"] & (~rows["unfinished"] | (rows["_merge"] == "both"))]
    split = went_on[went_on["step"].isin(skipped["step"])]
    if not split.empty:
        now = rows[rows["step"] == step_of(split)]
        skippers, others = now[now["skipped"]], earliest(split)
        message = (
            f"The ranks disagree on skipping: {name_ranks(skippers['rank'])} skipped this step, while "
            f"{name_ranks(others['rank'])} applied it. Their weights and collectives part ways from here. "
            f"{_SHARE}"
        )
        yield finding_at(now, "skipped_steps", "error", message, "norm_averaging")
        return

    # A rank that does not skip may hang in its next collective before its optimizer runs. The only sign is
    # then that the others skipped and went on without it.
    last = int(skipped["step"].max())
    through = skipped[(skipped["step"] == last) & ~skipped["unfinished"]]
    stuck = set(trace.info.ranks) - set(skipped.loc[skipped["step"] == last, "rank"])
    if stuck and len(through) and not trace.endings["how"].isin(["stopped", "running"]).all():
        message = (
            f"The ranks seem to disagree on skipping: {name_ranks(through['rank'])} skipped this step and "
            f"went on, while {name_ranks(stuck)} never left it. {_SHARE}"
        )
        yield Finding("skipped_steps", "error", last, tuple(trace.info.ranks), message, "norm_averaging")
        return

    if len(needless := skipped[np.isfinite(skipped["true"])]):
        first = earliest(needless)
        message = (
            "The step was skipped although its gradient is finite, with a norm of "
            f"{first['true'].iloc[0]:.4g}. Check what the overflow test reads, and that the norm's sum of "
            f"squares does not itself overflow.{recurrence(needless)}"
        )
        yield finding_at(first, "skipped_steps", "warning", message, "norm_averaging")
        return

    first = earliest(skipped)
    numbers, total = np.unique(skipped["step"]), rows["step"].nunique()
    message = f"{len(numbers):,} of {count(total, 'step')} had a non-finite gradient and changed nothing. "
    scales = skipped.groupby("step")["loss_scale"].first()
    in_a_row = len(numbers) >= 10 and numbers[-10] == rows["step"].max() - 9
    if (scales == 1).all() or (in_a_row and scales.iloc[-10:].nunique() == 1):
        message += "The loss scale cannot mend that: look for a bad batch, or a loss that diverges."
        yield finding_at(first, "skipped_steps", "warning", message, "norm_averaging")
    else:
        message += (
            f"That is how the loss scale finds its level (now {rows['loss_scale'].iloc[-1]:g}), and is "
            "harmless if it stays rare."
        )
        yield finding_at(first, "skipped_steps", "note", message, "norm_averaging")
