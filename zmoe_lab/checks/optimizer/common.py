"""The norm that the engine went by, for the checks of the norm and of clipping."""

import numpy as np
import pandas as pd

from zmoe_lab.tables.data import TraceData


def clip_factor(limit: pd.Series, norm: pd.Series) -> pd.Series:
    """What a gradient with this norm should be multiplied by."""
    return (limit / (norm + 1e-6)).clip(upper=1).where(limit > 0, 1.0)


def engine_norms(trace: TraceData) -> pd.DataFrame:
    """`norms` with `loss_scale`, and `claimed`: the reported norm, without the loss scale.

    Some engines report the norm of the scaled gradient and still clip rightly. Those rows are `scaled`.
    """
    rows = trace.norms.merge(trace.steps[["rank", "step", "loss_scale"]], on=["rank", "step"], how="left")
    reported, unscaled = rows["reported"], rows["reported"] / rows["loss_scale"]

    def distance(first: pd.Series, second: pd.Series) -> pd.Series:
        return (first / second).transform(np.log).abs()

    as_reported, as_unscaled = (
        distance(clip_factor(rows["limit"], norm), rows["clip_factor"]) for norm in (reported, unscaled)
    )
    nearer = distance(unscaled, rows["true"]) < distance(reported, rows["true"])
    # With ranks missing the true norm is unknown, and only the clipping can tell.
    scaled = (nearer & ~(as_reported < as_unscaled)) | (rows["true"].isna() & (as_unscaled < as_reported))
    return rows.assign(scaled=scaled, claimed=unscaled.where(scaled, reported))
