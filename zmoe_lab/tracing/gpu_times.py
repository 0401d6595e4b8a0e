"""On CUDA, only `torch.profiler` sees waits, copies and kernels. It is slow, so few steps are profiled."""

import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from zmoe_lab.tables.data import TraceData
from zmoe_lab.tracing.assembly.chunk import StepRows
from zmoe_lab.tracing.profiler import from_events
from zmoe_lab.tracing.profiler.stream import read_events

PROFILED_STEPS = 8
_OWN_READS = "zmoe_lab reads"
_ON_HOST = ("cpu_op", "cuda_runtime", "cuda_driver", "python_function", "user_annotation")


class GpuTimes:
    def __init__(self, enabled: bool) -> None:
        self._steps_left = PROFILED_STEPS if enabled else 0
        self._profile: profile | None = None
        self._start_us = 0.0

    def start(self, clock: Callable[[], float]) -> None:
        """PyTorch allows one profiler at a time, and the user's own comes first."""
        if self._profile is not None or not self._steps_left or torch.autograd._profiler_enabled():
            return
        self._steps_left -= 1
        self._profile = profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], with_stack=True)
        self._profile.start()
        self._start_us = clock()

    def own_reads(self) -> AbstractContextManager[Any]:
        """Mark the probes' reads in the profile, so that they are not blamed on the user's program."""
        return record_function(_OWN_READS) if self._profile is not None else nullcontext()

    def stop(self, rows: StepRows) -> None:
        """Add what the profiler saw to the step's rows."""
        running, self._profile = self._profile, None
        if running is not None:
            running.stop()
            with tempfile.TemporaryDirectory() as folder:
                file = Path(folder, "step.json")
                running.export_chrome_trace(str(file))
                events = list(read_events(file, {}))
            add_profile(rows, from_events(without_own_reads(events)), self._start_us)


def without_own_reads(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    spans = [
        (one["tid"], one["ts"], one["ts"] + one["dur"]) for one in events if one.get("name") == _OWN_READS
    ]

    def inside(event: dict[str, Any]) -> bool:
        on_host = event.get("cat") in _ON_HOST
        return on_host and any(
            event["tid"] == tid and start <= event["ts"] <= end for tid, start, end in spans
        )

    launched = {one.get("args", {}).get("correlation") for one in events if inside(one)} - {None}
    return [
        one for one in events if not inside(one) and one.get("args", {}).get("correlation") not in launched
    ]


def add_profile(rows: StepRows, seen: TraceData, start_us: float) -> None:
    """Add the profile's waits, copies and kernels to a step's rows. The profile began at `start_us`."""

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

    # Both lists are in the order of the calls. If they match up, the GPU's times replace the host's.
    ours = [
        row for row in rows.single["collectives"] if row["device"] == "cuda" and row["issue_us"] >= start_us
    ]
    theirs = [row for row in shifted("collectives") if row["device"] == "cuda"]
    if len(ours) == len(theirs):
        buckets = {(row["micro"], f"bucket {row['bucket']}"): row for row in rows.single["buckets"]}
        for row, timed in zip(ours, theirs, strict=True):
            for target in (row, buckets.get((row["micro"], row["label"]), {})):
                target.update(start_us=timed["start_us"], end_us=timed["end_us"])
