"""Ranks that hold the same parameter hold the same values."""

from collections.abc import Iterator

from zmoe_lab.checks.finding import (
    Finding,
    NotCheckedError,
    again,
    first_step,
    name_some,
    need,
    need_peers,
    ranks_of,
)
from zmoe_lab.checks.weights.common import differ
from zmoe_lab.tables.evidence import Evidence
from zmoe_lab.tables.words import name_ranks


def check(evidence: Evidence) -> Iterator[Finding]:
    need(evidence.trace, "weights", otherwise="No optimizer step was recorded.")
    need_peers(evidence.trace)
    rows = evidence.weights
    copies = rows.groupby(["step", "element"])
    if (copies["rank"].transform("size") < 2).all():
        raise NotCheckedError("No weight is held by two ranks of this trace.")
    for when in ("before", "after"):
        rows = rows.assign(**{f"gap_{when}": 0.0})
        usual = copies[when].transform("median")
        rows.loc[differ(evidence, rows["tensor"], rows[when], usual), f"gap_{when}"] = (
            rows[when] - usual
        ).abs()
    wrong = rows[(rows["gap_before"] > 0) | (rows["gap_after"] > 0)]
    if wrong.empty:
        return
    step, bad = first_step(wrong)
    when = "before" if bad["gap_before"].any() else "after"
    bad = bad[bad[f"gap_{when}"] > 0]
    same = rows[(rows["step"] == step) & rows["element"].isin(bad["element"])].groupby("element")[when]
    advice = {
        "before": "Start all ranks from the same weights, and make any edit on all of them.",
        "after": (
            "They agreed before it: check that all ranks apply the same update, and that the new weights "
            "reach all."
        ),
    }
    message = (
        f"{when.capitalize()} the step, the copies of {name_some(evidence.names[bad['tensor']])} differ "
        f"between ranks by up to {(same.max() - same.min()).max():.3g} (see {name_ranks(bad['rank'])}). "
        f"{advice[when]}"
    )
    yield Finding("replicas", "error", step, ranks_of(bad), message + again(wrong))
