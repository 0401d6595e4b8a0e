"""What a rank holds between steps does not keep growing."""

from zmoe_lab.checks.finding import Finding, Findings
from zmoe_lab.checks.requirements import NotCheckedError, need
from zmoe_lab.tables.evidence import Evidence
from zmoe_lab.tables.schema import MEMORY_KINDS

_WARM_UP, _FEWEST = 2, 4  # steps to ignore, as they allocate the optimizer's state, and steps needed after
_LEAST_PER_STEP = 4096  # bytes; a list of losses grows too, harmlessly


def check(evidence: Evidence) -> Findings:
    need(evidence.trace, "memory", otherwise="No memory was recorded.")
    rows = evidence.trace.memory
    rows = rows[rows["moment"] == "after step"]
    rows = rows[rows["step"] >= rows["step"].min() + _WARM_UP]
    if rows["step"].nunique() < _FEWEST:
        raise NotCheckedError(f"It needs at least {_WARM_UP + _FEWEST} steps.")
    growing = []
    for _, own in rows.groupby(["rank", "place"]):
        held = own[list(MEMORY_KINDS)].clip(lower=0)
        rises = (held.sum(axis=1).diff() / own["step"].diff()).dropna()
        if len(rises) >= _FEWEST - 1 and rises.quantile(0.2) >= _LEAST_PER_STEP:
            growing.append((rises.median(), (held.iloc[-1] - held.iloc[0]).idxmax(), own.iloc[0]))
    if growing:
        rate, kind, row = max(growing, key=lambda one: one[0])
        message = (
            f"On rank {row['rank']}, {row['place']} memory grows by {rate / 1024:,.0f} KiB a step, under "
            f"`{kind}`. Something keeps tensors from earlier steps, often a list of outputs or losses. Keep "
            "`.item()` or `.cpu()` instead."
        )
        ranks = tuple(sorted({int(first["rank"]) for _, _, first in growing}))
        yield Finding("memory_growth", "warning", int(row["step"]), ranks, message, "memory")
    elif (rows["activations"] < 0).all():
        raise NotCheckedError("Model state does not grow. Only `lab` and GPUs keep an account of the rest.")
