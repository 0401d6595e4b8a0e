"""A window starts empty, and each of its micro-batches weighs the same."""

from collections.abc import Iterator

import numpy as np

from zmoe_lab.checks.finding import Finding, again, first_step, name_some
from zmoe_lab.checks.gradient_fit import fit_sources, holders_of, spell_weights, wrong_gradients
from zmoe_lab.tables.evidence import Evidence


def check(evidence: Evidence) -> Iterator[Finding]:
    _, wrong = wrong_gradients(evidence)
    if wrong.empty:
        return
    step, rows = first_step(wrong)
    names = rows["parameter"]
    if (weights := fit_sources(evidence, step, names, "micro")) is not None and len(weights) > 1:
        lost = [str(micro) for micro, weight in weights.items() if abs(weight) < 0.02]
        now = evidence.reductions[evidence.reductions["step"] == step]
        size = np.linalg.norm(now["reduced"]) / np.linalg.norm(now["wanted"])
        message = (
            f"The micro-batches of one window reach the optimizer with weights {spell_weights(weights)}, "
            f"where all should be 1. {f'Micro-batch {name_some(lost)} never arrived. ' if lost else ''}That "
            f"leaves {size:.2f} times the true gradient's size at the watched elements, in "
            f"{name_some(names)}. Add every micro-batch to the running sum, wherever that sum is kept."
        )
    elif (weights := fit_sources(evidence, step, names, "micro", carry=True)) is not None and weights.get(-1):
        message = (
            f"The gradient still holds {weights[-1]:.2g} times that of step {step - 1}, in "
            f"{name_some(names)}. Clear the gradients when a window ends, so that the next one starts empty."
        )
    else:
        return  # something else is wrong, which `gradient_direction` reports
    yield Finding("accumulation", "error", step, holders_of(rows), message + again(wrong), "gradient_scaling")
