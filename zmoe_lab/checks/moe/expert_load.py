"""Few tokens are dropped, and the router has not collapsed onto some of its experts."""

from collections.abc import Iterator

import pandas as pd

from zmoe_lab.checks.finding import Finding, NotCheckedError, name_some, need, ranks_of
from zmoe_lab.tables.evidence import Evidence

_DROPS_TO_NOTE, _DROPS_TO_WARN = 0.1, 0.4
_STARVED = 0.05  # of an even share
_SETTLED = 10  # steps; a young router swings widely and recovers
_ENOUGH = 32  # choices per expert, below which an idle one may be chance


def check(evidence: Evidence) -> Iterator[Finding]:
    need(evidence.trace, "routing", otherwise="No MoE layer was called.")
    rows = evidence.trace.routing[evidence.trace.routing["training"]]
    if rows.empty:
        raise NotCheckedError("No MoE layer was called in training.")
    # A router is uneven until it has learnt, so judge the last quarter of the run.
    steps = rows["step"].drop_duplicates().sort_values()
    rows = rows[rows["step"] >= steps.iloc[3 * len(steps) // 4]]
    settled = len(steps) >= _SETTLED
    found = (list(_collapse(rows)) if settled else []) or list(_drops(rows))
    if not found and not settled:
        raise NotCheckedError(f"Few tokens are dropped, but it takes {_SETTLED} steps to judge the router.")
    yield from found


def _collapse(rows: pd.DataFrame) -> Iterator[Finding]:
    chosen = rows[["routed", "kept"]].max(axis=1).groupby([rows["layer"], rows["expert"]]).sum()
    even = chosen.groupby("layer").transform("mean")
    starved = chosen[(chosen < _STARVED * even) & (even >= _ENOUGH)]
    if len(starved):
        layer = str(starved.groupby("layer").size().idxmax())
        message = (
            f"The router of {layer} has collapsed: expert {name_some(map(str, starved[layer].index))} got "
            f"under {_STARVED:.0%} of an even share, and expert {chosen[layer].idxmax()} got "
            f"{chosen[layer].max() / chosen[layer].sum():.0%} of all choices. Add the balance loss to your "
            "loss, or raise its weight."
        )
        yield Finding("expert_load", "warning", int(rows["step"].min()), ranks_of(rows), message, "routing")


def _drops(rows: pd.DataFrame) -> Iterator[Finding]:
    every = (rows["tokens"] * rows["k"]).where(rows["expert"] == 0, 0)  # for a gate that does not count
    choices = rows["routed"].where(rows["routed"] >= 0, every).groupby(rows["layer"]).sum()
    dropped = (1 - rows.groupby("layer")["kept"].sum() / choices).fillna(0)
    if dropped.max() > _DROPS_TO_NOTE:
        message = (
            f"{dropped.idxmax()} drops {dropped.max():.0%} of its tokens' choices for lack of room. Raise "
            "`capacity_factor` or the weight of the balance loss, or set `drop_tokens=False`."
        )
        step, severe = int(rows["step"].min()), dropped.max() > _DROPS_TO_WARN
        yield Finding(
            "expert_load", "warning" if severe else "note", step, ranks_of(rows), message, "routing"
        )
