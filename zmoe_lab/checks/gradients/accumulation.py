"""A window starts empty, and each of its micro-batches weighs the same."""

import numpy as np
import pandas as pd

from zmoe_lab.checks.finding import Finding, Findings, earliest, name_some, recurrence, step_of
from zmoe_lab.checks.gradients.common import dp_ranks_of, fit_weights, spell_weights, wrong_gradients
from zmoe_lab.checks.requirements import NotCheckedError
from zmoe_lab.tables.evidence import Evidence


def check(evidence: Evidence) -> Findings:
    _, wrong = wrong_gradients(evidence)
    if wrong.empty:
        return
    step, every = step_of(wrong), earliest(wrong)
    # Expert and dense gradients are reduced separately, so one fault may weigh them differently. If no one
    # set of weights fits both kinds, try each alone.
    kinds = [rows for _, rows in every.groupby("kind") if len(rows) < len(every)]
    for rows in (every, *kinds):
        names = rows["parameter"]
        if message := _uneven(evidence, step, names) or _carried_over(evidence, step, names):
            message += recurrence(wrong)
            yield Finding("accumulation", "error", step, dp_ranks_of(rows), message, "gradient_scaling")
            return
    raise NotCheckedError("The gradient is wrong in another way, so its micro-batches cannot be weighed.")


def _uneven(evidence: Evidence, step: int, names: pd.Series) -> str:
    weights = fit_weights(evidence, step, names, "micro")
    if weights is None or len(weights) < 2:
        return ""
    lost = [str(micro) for micro, weight in weights.items() if abs(weight) < 0.02]
    now = evidence.reductions[evidence.reductions["step"] == step]
    size = np.linalg.norm(now["reduced"]) / np.linalg.norm(now["wanted"])
    message = (
        f"The micro-batches of one window reach the optimizer with weights {spell_weights(weights)}, "
        f"where all should be 1. {f'Micro-batch {name_some(lost)} never arrived. ' if lost else ''}That "
        f"leaves {size:.2f} times the true gradient's size at the watched elements, in "
        f"{name_some(names)}. Add every micro-batch to the running sum, wherever that sum is kept."
    )
    if len(weights) > (planned := evidence.trace.info.accumulation_steps or len(weights)):
        message += (
            f" The window had {len(weights)} micro-batches where the config says {planned}: raise "
            "`gradient_accumulation_steps`, or mark the last one with `set_gradient_accumulation_boundary`."
        )
    return message


def _carried_over(evidence: Evidence, step: int, names: pd.Series) -> str:
    weights = fit_weights(evidence, step, names, "micro", carry=True)
    if weights is None or not weights.get(-1):
        return ""
    return (
        f"The gradient still holds {weights[-1]:.2g} times that of step {step - 1}, in "
        f"{name_some(names)}. Clear the gradients when a window ends, so that the next one starts empty."
    )
