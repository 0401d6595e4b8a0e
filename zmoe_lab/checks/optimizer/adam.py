"""How far Adam moves a weight. Shared by the checks of the update and of the learning rate."""

import numpy as np
import pandas as pd

from zmoe_lab.tables.evidence import Evidence
from zmoe_lab.tables.rounding import FLOAT32

TINY = 1e-36  # below this, float32 kernels may flush to zero


def finite_updates(evidence: Evidence) -> pd.DataFrame:
    """A row per step, rank and element that Adam updated, with its group's settings."""
    trace = evidence.trace
    rows = evidence.updates.merge(trace.hyperparameters, on=["rank", "step", "group"])
    rows = rows.merge(trace.norms[["rank", "step", "clip_factor"]], on=["rank", "step"])
    state = ["consumed", "master_before", "m_before", "v_before", "m_after"]
    rows = rows[
        (rows["rule"] != "other")
        & np.isfinite(rows[state].to_numpy()).all(axis=1)
        & ~evidence.edited(rows, "weights", "step")
    ]
    return rows[rows["consumed"].abs() < 1e18]  # past this its square overflows, in any implementation


def change(rows: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """What Adam adds to each weight: from the moments, and from decoupled decay."""
    first = (1 - rows["beta1"] ** rows["count"]).where(rows["bias_correction"], 1.0)
    second = (1 - rows["beta2"] ** rows["count"]).where(rows["bias_correction"], 1.0)
    move = -rows["lr"] * rows["m_after"] / first / ((rows["v_after"] / second) ** 0.5 + rows["eps"])
    decay = -rows["lr"] * rows["weight_decay"] * rows["master_before"]
    return move, decay.where(rows["rule"] == "adamw", 0.0)


def weight_is_off(rows: pd.DataFrame) -> pd.Series:
    move, decay = change(rows)
    slack = 6 * FLOAT32 * rows["master_before"].abs() + 1e-5 * decay.abs() + TINY
    slack += (1e-5 + 4 * FLOAT32 / (1 - rows[["beta1", "beta2"]].max(axis=1))) * move.abs()
    return np.isfinite(move) & ~((rows["master_after"] - rows["master_before"] - move - decay).abs() <= slack)


def wrong_formula(bad: pd.DataFrame) -> str:
    """The usual mistake that explains these weights, with its remedy, or "" if none does."""
    updates = int(bad["count"].iloc[0])
    for shift in (1, -1, 2):
        if updates + shift > 0 and not weight_is_off(bad.assign(count=bad["count"] + shift)).any():
            return (
                f"The bias correction is that of step {updates + shift}, but this is update {updates}. Count "
                "only real updates: a dummy step that creates the optimizer's state must not count."
            )
    variants: dict[str, dict[str, str | bool]] = {
        "The bias correction is missing. Divide each moment by 1 - beta ** step.": {"bias_correction": False},
        "The weight decay is missing. AdamW takes it off the weight.": {"rule": "adam"},
        "The decay was taken off the weight, as in AdamW. Adam adds it to the gradient.": {"rule": "adamw"},
    }
    for text, settings in variants.items():
        if not weight_is_off(bad.assign(**settings)).any():
            return text
    return ""
