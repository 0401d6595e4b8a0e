"""Find the steps, and the forward, backward and optimizer phases, from the host's events."""

import re
from bisect import bisect_right
from dataclasses import dataclass
from math import nan
from typing import Any

from zmoe_lab.tracing.profiler.spans import ProfileEvents, Span

_STEP = re.compile(r"ProfilerStep#([0-9]{1,15})")
_BACKWARD = re.compile(r"autograd::engine::evaluate_function|torch::autograd::|\w+Backward[0-9]*$")


@dataclass
class _Interval:
    phase: str
    step: int
    start: float
    end: float
    certain: bool = True
    micro: int = 0


class PhaseIndex:
    """Looks up the step, micro-batch and phase in which a moment lies."""

    def __init__(self, profile: ProfileEvents) -> None:
        self._profile = profile
        self._steps = [
            _Interval("", int(match[1]), frame.start, frame.end)
            for frame in profile.frames
            if (match := _STEP.fullmatch(frame.name))
        ]
        self.has_step_marks = bool(self._steps)
        self._steps = self._steps or [_Interval("", 0, 0.0, profile.length)]
        self._phases = self._find_phases()

    def step_at(self, time: float) -> int:
        step = _around(self._steps, time)
        return step.step if step else -1

    def at(self, time: float) -> dict[str, Any]:
        phase = _around(self._phases, time)
        return {
            "step": self.step_at(time),
            "micro": phase.micro if phase else -1,
            "phase": phase.phase if phase else "",
        }

    def step_rows(self) -> list[dict[str, Any]]:
        return [{"step": step.step, "start_us": step.start, "end_us": step.end} for step in self._steps]

    def phase_rows(self) -> list[dict[str, Any]]:
        on_device: dict[int, tuple[float, float]] = {}
        for work in self._profile.work:
            launch = self._profile.launch_of(work)
            if launch and (phase := _around(self._phases, launch.start)):
                start, end = on_device.get(id(phase), (work.start, work.end))
                on_device[id(phase)] = (start, max(end, work.end))
        rows = []
        for phase in self._phases:
            start, end = on_device.get(id(phase), (nan, nan))
            times = {
                "start_us": phase.start,
                "end_us": phase.end,
                "device_start_us": start,
                "device_end_us": end,
            }
            rows.append({"step": phase.step, "micro": phase.micro, "phase": phase.phase, **times})
        return rows

    def _find_phases(self) -> list[_Interval]:
        found: list[_Interval] = []
        for frame in self._profile.frames:
            phase, certain = _phase_of(frame)
            if not phase or (found and frame.start < found[-1].end):
                continue  # inside the last one, like a forward pass that activation checkpointing repeats
            step = self.step_at(frame.start)
            if found and (found[-1].phase, found[-1].step) == (phase, step):
                found[-1].end = frame.end
                found[-1].certain |= certain
            else:
                found.append(_Interval(phase, step, frame.start, frame.end, certain))

        kept: list[_Interval] = []
        for interval, following in zip(found, [*found[1:], None], strict=False):
            before_backward = following and (following.phase, following.step) == ("backward", interval.step)
            if interval.certain or before_backward:
                if kept and kept[-1].step == interval.step:
                    starts_micro_batch = interval.phase == "forward" and kept[-1].phase != "forward"
                    interval.micro = kept[-1].micro + starts_micro_batch
                kept.append(interval)
        return kept


def _phase_of(frame: Span) -> tuple[str, bool]:
    """The phase that `frame` is a sign of, and whether that sign is certain."""
    if frame.name.startswith("Optimizer.step#"):
        return "step", True
    if frame.kind == "operator":
        if _BACKWARD.match(frame.name):
            return "backward", True
        # Autograd gives a sequence number to operators outside the model too, such as those for logging.
        # So this is a forward pass only if a backward pass follows.
        return ("forward" if "Sequence number" in frame.args else ""), False
    if frame.name.startswith("nn.Module: ") or (
        frame.kind == "annotation" and frame.name.endswith(".forward")
    ):
        return "forward", True
    return "", False


def _around(intervals: list[_Interval], time: float) -> _Interval | None:
    index = bisect_right(intervals, time, key=lambda interval: interval.start) - 1
    return intervals[index] if index >= 0 and time <= intervals[index].end else None
