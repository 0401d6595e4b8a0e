"""Add a profile's waits, copies and kernels to a step's rows, and give those rows the GPU's own times."""

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate
from math import inf
from typing import Any

from zmoe_lab.tables.data import TraceData
from zmoe_lab.tracing.assembly.chunk import Row, StepRows
from zmoe_lab.tracing.probes.timeline import runs_on_gpu, widen

# What NCCL may run for a call, besides the operation of the same name.
_RUNS_AS = {"barrier": "all_reduce", "all_gather": "broadcast", "reduce_scatter": "reduce"}


def add_profile(rows: StepRows, seen: TraceData, start_us: float) -> None:
    """The profile began at `start_us` on the trace's clock."""

    def shifted(table: str) -> list[Any]:
        frame = seen.tables[table]
        moments = {
            name: frame[name] + start_us for name in ("issue_us", "start_us", "end_us") if name in frame
        }
        return frame.assign(**moments).to_dict("records")

    phases = [phase for phase in rows.single["phases"] if "end_us" in phase]
    for table, moment in (("syncs", "start_us"), ("transfers", "issue_us"), ("kernels", "issue_us")):
        for row in shifted(table):
            around = next((one for one in phases if one["start_us"] <= row[moment] <= one["end_us"]), {})
            rows.add(table, **row | {"phase": around.get("phase", ""), "micro": around.get("micro", -1)})

    launched = [row for row in shifted("kernels") if row["issue_us"] >= start_us]  # not NaN
    launched.sort(key=lambda row: row["issue_us"])
    _time_phases(phases, launched)
    _time_fills(rows.single["fills"], launched, shifted("steps")[-1]["end_us"])
    _time_collectives(rows, [row for row in shifted("collectives") if row["device"] == "cuda"], start_us)


def _time_phases(phases: list[Row], kernels: list[Row]) -> None:
    """The device is in a phase from the first to the last kernel that the host launched in it."""
    for phase in phases:
        if own := [one for one in kernels if phase["start_us"] <= one["issue_us"] <= phase["end_us"]]:
            phase["device_start_us"] = min(one["start_us"] for one in own)
            phase["device_end_us"] = max(one["end_us"] for one in own)


def _time_fills(fills: list[Row], kernels: list[Row], end_us: float) -> None:
    """A gradient exists once the kernels that were launched before its hook ran have ended."""
    kernels = [one for one in kernels if one["stream"] == "compute"]
    launches = [one["issue_us"] for one in kernels]
    drained = list(accumulate((one["end_us"] for one in kernels), max))
    for fill in fills:
        if fill.get("issue_us", inf) <= end_us and (before := bisect_right(launches, fill["issue_us"])):
            fill["time_us"] = drained[before - 1]


def _time_collectives(rows: StepRows, kernels: list[Row], start_us: float) -> None:
    """A kernel belongs to the last call that began before its launch.

    Counting would not do. A group of one rank launches no kernel, and C++ launches some that have no call.
    """
    calls = [row for row in rows.single["collectives"] if runs_on_gpu(row) and row["issue_us"] >= start_us]
    issued = [row["issue_us"] for row in calls]
    buckets = defaultdict(list)
    for bucket in rows.single["buckets"]:
        buckets[f"bucket {bucket['bucket']}"].append(bucket)
    for kernel in kernels:
        before = bisect_right(issued, kernel["issue_us"]) if kernel["issue_us"] >= start_us else 0
        if before and "end_us" not in (call := calls[before - 1]) and _could_launch(call, kernel):
            widen(call, kernel)
            flushed = [one for one in buckets[call["label"]] if one["flush_us"] <= call["issue_us"]]
            if flushed:
                widen(flushed[-1], kernel)


def _could_launch(call: Row, kernel: Row) -> bool:
    if call["op"] == kernel["op"] == "all_reduce":
        return kernel["numel"] == call["numel"] or -1 in (kernel["numel"], call["numel"])
    return kernel["op"] in (call["op"], _RUNS_AS.get(call["op"]), "send_recv", "unknown")
