"""A pruner sees whole parameters, and the zeros that it claims are there."""

from collections.abc import Iterator

from zmoe_lab.checks.finding import Finding, first_step, name_some, need, ranks_of
from zmoe_lab.tables.evidence import Evidence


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
        # The next step begins with the pruned weights. Could chance have hidden every zero from the samples?
        weights = evidence.weights.drop_duplicates(["step", "element"])
        seen = (weights["before"] == 0).groupby([weights["step"] - 1, weights["tensor"]]).agg(["any", "size"])
        rows = rows.assign(tensor=evidence.names.get_indexer(rows["parameter"])).merge(seen.reset_index())
        rows = rows.assign(log_chance=rows["size"] * -(rows["zeros"] / rows["numel"])).drop_duplicates(
            ["step", "tensor"]
        )
        steps = rows.groupby("step")
        absent = rows[
            ~steps["any"].transform("any").astype(bool) & (steps["log_chance"].transform("sum") < -14)
        ]
        if absent.empty:
            return
        step, bad = first_step(absent)
        message = (
            f"The pruner masked {bad['zeros'].sum():,} elements of {name_some(bad['parameter'])}, but a step "
            f"later none of the {bad['size'].sum()} watched ones is zero. Apply the mask to the masters, "
            "after every update."
        )
    yield Finding("pruning", "error", step, ranks_of(bad), message)
