"""Flush n holds the same parameters, in the same order, on every rank that takes part in it."""

from zmoe_lab.checks.distributed.common import first_disagreement, number_calls
from zmoe_lab.checks.finding import Findings, finding_at, name_some
from zmoe_lab.checks.requirements import need, need_peers
from zmoe_lab.tables.evidence import Evidence
from zmoe_lab.tables.words import name_ranks

_KEYS = ["step", "micro", "group_ranks"]


def check(evidence: Evidence) -> Findings:
    trace = evidence.trace
    need(trace, "buckets", otherwise="No bucket was flushed.")
    need_peers(trace)
    # Ranks hold different experts, under different names, so compare each parameter's place in the model.
    parameters = trace.parameters
    keys = zip(parameters["rank"], parameters["parameter"], strict=True)
    place = dict(zip(keys, parameters.groupby("rank").cumcount(), strict=True))
    contents = trace.buckets[["rank", "members"]].drop_duplicates()
    contents["places"] = [
        str([place.get((rank, name), name) for name in members.split("\n")])
        for rank, members in zip(contents["rank"], contents["members"], strict=True)
    ]
    clash = first_disagreement(number_calls(trace.buckets.merge(contents), _KEYS), _KEYS, ["places"])
    if clash.empty:
        return
    versions = [
        (rows["rank"], rows["members"].iloc[0].split("\n")) for _, rows in clash.groupby("places", sort=False)
    ]
    shared = 0  # how many members the versions have in common at their start
    while (
        all(len(names) > shared for _, names in versions)
        and len({names[shared] for _, names in versions}) == 1
    ):
        shared += 1
    sides = "; ".join(
        f"{name_some(names[shared:]) or 'nothing more'} on {name_ranks(ranks)}"
        for ranks, names in versions[:4]
    )
    row = clash.iloc[0]
    message = (
        f"Flush {row['position']} of micro-batch {row['micro']} holds different gradients on different "
        f"ranks{f', from its member {shared} on' if shared else ''}: {sides}. The collective adds up "
        "unrelated gradients, or hangs. Pack buckets in one order fixed for all ranks, not in the order in "
        "which each rank's gradients arrive."
    )
    yield finding_at(clash, "bucket_contents", "error", message, "bucket_flushes")
