"""One run of `torch.profiler`, from its start to its events."""

import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch._C._profiler import RecordScope, _RecordFunctionFast
from torch.profiler import ProfilerActivity, profile

from zmoe_lab.tracing.probes.wrapping import wrap
from zmoe_lab.tracing.profiler.spans import earliest
from zmoe_lab.tracing.profiler.stream import read_events

Events = list[dict[str, Any]]

OWN_READS, _BEGIN, _END = "zmoe_lab reads", "zmoe_lab begins", "zmoe_lab ends"
_ON_HOST = ("cpu_op", "cuda_runtime", "cuda_driver", "python_function", "user_annotation")
# A `record_function` that opens in one session and closes in the next writes into the first one's freed
# memory. Jobs put those around whole steps, so only operators are recorded.
_SCOPES = {RecordScope.FUNCTION, RecordScope.BACKWARD_FUNCTION}
_LARGEST_FILE = 256 * 2**20  # its events take about four times as much memory


class Session:
    def __init__(self, clock: Callable[[], float]) -> None:
        # Python has room for one profile function. If cProfile or the like has it, waits get no Python site.
        self._profile = profile(
            activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], with_stack=sys.getprofile() is None
        )
        undo: list[Callable[[], object]] = []
        wrap(torch.autograd.profiler, "_enable_profiler", lambda enable, *args: enable(*args, _SCOPES), undo)
        try:
            self._profile.start()
        finally:
            undo.pop()()
        self.displaced = False  # another thread has started a profiler over this one
        with mark(_BEGIN):  # the same moment on both clocks
            self._begin_us = clock()

    def stop(self) -> None:
        with mark(_END):
            pass
        if self.displaced:  # the other profiler has thrown Kineto's state away, and stopping needs one
            self._profile.prepare_trace()
        try:
            self._profile.stop()
        finally:  # if that fails, as torch 2.6 may on Python 3.12, compiled code would go on marking itself
            torch.autograd.profiler._run_on_profiler_stop()

    def read(self) -> tuple[Events, float]:
        """The job's events, and when the earliest of them began on the trace's clock."""
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "step.json")
            self._profile.export_chrome_trace(str(file))
            if file.stat().st_size > _LARGEST_FILE:
                raise RuntimeError(f"one step's profile takes more than {_LARGEST_FILE >> 20} MiB")
            events = list(filter(_matters, read_events(file, {})))
        marks = {one["name"]: one for one in events if one.get("name") in (_BEGIN, _END)}
        begin, end = marks[_BEGIN], marks[_END]
        # The profiler waits for the GPU as it stops. That is not the job's doing.
        events = [one for one in events if one.get("cat") not in _ON_HOST or one["ts"] < end["ts"]]
        events = without_own_reads(events)
        return events, self._begin_us - (begin["ts"] + begin["dur"] / 2 - earliest(events))


def _matters(event: dict[str, Any]) -> bool:
    """Most events are Python calls that are too short to have a call into CUDA inside them."""
    return event.get("cat") != "python_function" or event["dur"] > 2


def mark(name: str) -> AbstractContextManager[Any]:
    """Like `record_function`, but it counts as an operator, and so is recorded."""
    return _RecordFunctionFast(name)


def has_open_operator(events: Events) -> bool:
    return any(one.get("cat") == "cpu_op" and one.get("args", {}).get("finished") is False for one in events)


def without_own_reads(events: Events) -> Events:
    spans = [
        (one["tid"], one["ts"], one["ts"] + one["dur"]) for one in events if one.get("name") == OWN_READS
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
