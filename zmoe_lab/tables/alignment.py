"""Put the ranks on one clock, and work out who waited for whom in each collective.

A measured rank counts from its own zero, and the clocks of hosts differ. But a blocking collective ends at
about the same moment on all its ranks, and that ties their clocks together.
"""

import numpy as np
import pandas as pd

from zmoe_lab.events import CONTROL_GROUP
from zmoe_lab.tables.data import TraceData
from zmoe_lab.tables.matching import match_calls

_ROUNDING_US = 0.01


def clock_offsets(trace: TraceData) -> dict[int, float]:
    """Microseconds to add to each rank's times. The lowest aligned rank keeps its clock.

    A measured rank that no chain of collectives ties to the others is absent.
    """
    return _offsets(trace, match_calls(trace))


def joint_calls(trace: TraceData, *, control: bool = False) -> pd.DataFrame:
    """The rows of `trace.collectives` that were matched over at least two ranks, with these columns added.

    `call` is the same on all ranks of one call. `arrived_us` is when the rank was ready for it, `ready_us`
    when the `last_rank` was, and `done_us` when it ended, all on the common clock. `waited_us` is the time
    from `arrived_us` to `ready_us`.

    `control` adds the calls of the engine's control group, and changes no other row. Those are where hosts
    wait for a late one.
    """
    rows = match_calls(trace)
    offset = rows["rank"].map(_offsets(trace, rows)).astype(float)
    # A collective starts when its own rank's stream reaches it, so its span includes the wait for peers.
    rows = rows.assign(arrived_us=rows["start_us"] + offset, done_us=rows["end_us"] + offset)[offset.notna()]
    modelled = trace.info.clock == "modelled"
    if not control:
        rows = rows[(trace.collectives["group"] != CONTROL_GROUP).to_numpy()[rows["row"]]]

    calls = rows.groupby("call", sort=False)
    ready, first_done = calls["arrived_us"].transform("max"), calls["done_us"].transform("min")
    last_rank = rows["rank"].where(rows["arrived_us"] == ready).groupby(rows["call"]).transform("min")
    rows = rows.assign(ready_us=ready, last_rank=last_rank.astype(int), waited_us=ready - rows["arrived_us"])
    # If a rank left before the last one came, it did not wait. The root of a broadcast may do so, and so may
    # any rank where the model has no waiting: on host tensors, and in traces of release 0.1.0.
    held = (first_done >= ready - _ROUNDING_US) | (rows["blocking"] & (not modelled))
    rows = rows[held & (calls["rank"].transform("size") > 1)]
    added = ("call", "arrived_us", "ready_us", "done_us", "last_rank", "waited_us")
    return trace.collectives.iloc[rows["row"]].assign(**{name: rows[name].to_numpy() for name in added})


def _offsets(trace: TraceData, rows: pd.DataFrame) -> dict[int, float]:
    ranks = sorted({*trace.info.ranks, *map(int, rows["rank"].unique())})
    modelled = trace.info.clock == "modelled"
    if modelled:  # calls on host tensors do not wait for their peers there
        rows = rows[(trace.collectives["device"] != "cpu").to_numpy()[rows["row"]]]
    # Each rank starts as a cluster of its own. Links join the clusters, the best supported link first.
    clusters = {rank: {rank: 0.0} for rank in ranks}
    for first, second, difference in _links(rows[rows["blocking"]]):
        kept, joining = clusters[first], clusters[second]
        if kept is not joining:
            shift = kept[first] + difference - joining[second]
            kept.update({rank: offset + shift for rank, offset in joining.items()})
            clusters.update(dict.fromkeys(joining, kept))
    # Modelled ranks share a zero, so they need no link. Only release 0.1.0 gave each rank its own.
    aligned = list(clusters.values()) if modelled else sorted(clusters.values(), key=len, reverse=True)[:1]
    offsets: dict[int, float] = {}
    for cluster in aligned:
        if min(cluster) not in offsets:
            zero = cluster[min(cluster)]
            offsets |= {rank: offset - zero for rank, offset in cluster.items()}
    return dict(sorted(offsets.items()))


def _links(rows: pd.DataFrame) -> list[tuple[int, int, float]]:
    """Pairs of ranks that share calls, with how far the first one's clock is ahead. Most calls first."""
    first = rows.groupby("call", sort=False)[["rank", "start_us", "end_us"]].transform("first")
    pairs = pd.DataFrame(
        {
            "first": first["rank"],
            "second": rows["rank"],
            "ends": first["end_us"] - rows["end_us"],
            "least": first["start_us"] - rows["end_us"],
            "most": first["end_us"] - rows["start_us"],
        }
    )
    links = (
        pairs[pairs["first"] != pairs["second"]]
        .groupby(["first", "second"], as_index=False)
        .agg(ends=("ends", "median"), least=("least", "max"), most=("most", "min"), calls=("ends", "size"))
        .sort_values("calls", ascending=False, kind="stable")
    )
    # A host may notice the end of a call late, which skews the median. But no rank's call can have ended
    # before the other's began, and that bounds the difference, unless the clocks drift.
    bounded = np.clip(links["ends"], links["least"], links["most"])
    difference = bounded.where(links["least"] <= links["most"], links["ends"])
    return list(zip(links["first"].tolist(), links["second"].tolist(), difference.tolist(), strict=True))
