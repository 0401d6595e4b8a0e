"""A bucket fills before it is flushed."""

from collections.abc import Iterator

from zmoe_lab.checks.finding import Finding, NotCheckedError, first_step, need, ranks_of
from zmoe_lab.tables.evidence import Evidence


def check(evidence: Evidence) -> Iterator[Finding]:
    need(evidence.trace, "buckets", otherwise="No bucket was flushed.")
    rows = evidence.trace.buckets[evidence.trace.buckets["capacity"] > 0]
    if rows.empty:
        raise NotCheckedError("This engine has no bucket size to fill.")
    # DeepSpeed has one queue for both kinds of gradient.
    queue = ["rank", "step", "micro"] + (
        [] if evidence.trace.info.source == "deepspeed" else ["kind", "group_ranks"]
    )
    following = rows.groupby(queue)[["numel", "group_ranks"]].shift(-1)
    fits = rows["numel"] + following["numel"] <= rows["capacity"]
    # A bucket may also have to leave because the next gradient goes to other ranks.
    early = rows[(rows["reason"] == "full") & fits & (following["group_ranks"] == rows["group_ranks"])]
    early = early[early.groupby(queue)["numel"].transform("size") >= 2]  # one may be a change of type
    if early.empty:
        return
    step, bad = first_step(early)
    row = bad.iloc[0]
    one_pass = rows[(rows["rank"] == row["rank"]) & (rows["step"] == step) & (rows["micro"] == row["micro"])]
    needless = int(((bad["rank"] == row["rank"]) & (bad["micro"] == row["micro"])).sum())
    message = (
        f"{needless} of the {len(one_pass)} flushes of a backward pass left as full although the whole next "
        f"bucket would have fitted in too. They hold {bad['numel'].mean():,.0f} of {row['capacity']:,} "
        "elements on average, and each pays a collective's latency. Reset the count of filled elements "
        "after each flush."
    )
    yield Finding("bucket_fill", "warning", step, ranks_of(bad), message, "bucket_flushes")
