"""A bucket fills before it is flushed."""

from zmoe_lab.checks.finding import Findings, earliest, finding_at
from zmoe_lab.checks.requirements import NotCheckedError, need
from zmoe_lab.tables.evidence import Evidence


def check(evidence: Evidence) -> Findings:
    need(evidence.trace, "buckets", otherwise="No bucket was flushed.")
    rows = evidence.trace.buckets[evidence.trace.buckets["capacity"] > 0]
    if rows.empty:
        raise NotCheckedError("This engine has no bucket size to fill.")
    # DeepSpeed has one queue for both kinds of gradient.
    queue = ["rank", "step", "micro"]
    if evidence.trace.info.source != "deepspeed":
        queue += ["kind", "group_ranks"]
    following = rows.groupby(queue)[["numel", "group_ranks"]].shift(-1)
    fits = rows["numel"] + following["numel"] <= rows["capacity"]
    # A bucket may also have to leave because the next gradient goes to other ranks.
    early = rows[(rows["reason"] == "full") & fits & (following["group_ranks"] == rows["group_ranks"])]
    # A single early flush may only mean that the next gradient has another dtype.
    early = early[early.groupby(queue)["numel"].transform("size") >= 2]
    if early.empty:
        return
    bad = earliest(early)
    row, keys = bad.iloc[0], ["rank", "step", "micro"]
    needless, flushes = ((some[keys] == row[keys]).all(axis=1).sum() for some in (bad, rows))
    message = (
        f"{needless} of the {flushes} flushes of a backward pass left as full although the whole next "
        f"bucket would have fitted in too. They hold {bad['numel'].mean():,.0f} of {row['capacity']:,} "
        "elements on average, and each pays a collective's latency. Reset the count of filled elements "
        "after each flush."
    )
    yield finding_at(bad, "bucket_fill", "warning", message, "bucket_flushes")
