"""A pruner sees whole parameters, and the zeros that it claims are there."""

from collections.abc import Iterator

import pandas as pd

from zmoe_lab.checks.finding import Finding, first_step, name_some, need, ranks_of
from zmoe_lab.tables.evidence import Evidence

_DUE = 14  # zeros expected among the watched elements; seeing none then has a chance of one in a million


def check(evidence: Evidence) -> Iterator[Finding]:
    trace = evidence.trace
    need(trace, "pruning", otherwise="Nothing was pruned.")
    rows = trace.pruning.merge(
        evidence.parameters[["parameter", "numel"]], on="parameter", suffixes=("", "_whole")
    )
    rows = rows.drop_duplicates(["rank", "step", "parameter"], keep="last")
    if len(partial := rows[rows["numel"] != rows["numel_whole"]]):
        step, bad = first_step(partial)
        message = (
            f"The pruner saw {bad['numel'].iloc[0]:,} of the {bad['numel_whole'].iloc[0]:,} elements of "
            f"{bad['parameter'].iloc[0]}. At ZeRO stage 3 a parameter's shape, data and gradient are "
            "placeholders: use `safe_get_full_fp32_param`, `safe_get_full_grad` and "
            "`safe_set_full_fp32_param`."
        )
    elif len(split := rows[rows.groupby(["step", "parameter"])["zeros"].transform("nunique") > 1]):
        step, bad = first_step(split)
        message = (
            f"The ranks disagree on the mask of {name_some(bad['parameter'])}. Choose the threshold from the "
            "scores of the whole parameter, not from each rank's shard."
        )
    else:
        if (absent := _without_zeros(evidence, rows)).empty:
            return
        step, bad = first_step(absent)
        message = (
            f"The pruner masked {bad['zeros'].sum():,} elements of {name_some(bad['parameter'])}, but a step "
            f"later none of the {bad['size'].sum()} watched ones is zero. Apply the mask to the masters, "
            "after every update."
        )
    yield Finding("pruning", "error", step, ranks_of(bad), message)


def _without_zeros(evidence: Evidence, rows: pd.DataFrame) -> pd.DataFrame:
    """The rounds after which no watched element is zero, unless chance could have hidden them all."""
    weights = evidence.weights.drop_duplicates(["step", "element"])
    seen = (
        (weights["before"] == 0)
        .groupby([weights["step"], weights["tensor"]])
        .agg(["any", "size"])
        .reset_index()
    )
    rows = rows.assign(tensor=evidence.names.get_indexer(rows["parameter"])).drop_duplicates(
        ["step", "tensor"]
    )
    # A round falls before its step's update or after it, so its zeros show at this step or the next.
    shown_at_once = rows.merge(seen[seen["any"]], on=["step", "tensor"])["step"]
    rows = rows[~rows["step"].isin(shown_at_once)].merge(
        seen.assign(step=seen["step"] - 1), on=["step", "tensor"]
    )
    due = (rows["size"] * rows["zeros"] / rows["numel"]).groupby(rows["step"]).transform("sum")
    return rows[~rows["step"].isin(rows.loc[rows["any"], "step"]) & (due > _DUE)]
