"""One process's profiler events, sorted by what they are and linked to each other."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zmoe_lab.tracing.profiler.stream import foreign

# The profiler's categories, today's and the early ones, in lower case.
_KINDS = {
    "cpu_op": "operator", "operator": "operator", "user_annotation": "annotation",
    "python_function": "python", "cuda_runtime": "runtime", "runtime": "runtime", "cuda_driver": "driver",
    "kernel": "kernel", "gpu_memcpy": "copy", "memcpy": "copy", "gpu_memset": "fill", "memset": "fill",
    "cuda_sync": "wait",  # the GPU's side of a blocking call: it names the stream
}  # fmt: skip
_USED_ARGS = {"correlation", "stream", "bytes", "kind", "wait_on_stream", "Sequence number"}
_COMMUNICATION = ("nccl", "rccl", "gloo:", "c10d::", "record_param_comms")
_LONGEST_NAME = 1000  # C++ templates run on for pages
_ROUNDING_US = 0.002  # times have three decimals, and a float holds them only nearly


@dataclass(slots=True, eq=False)
class Span:
    kind: str
    name: str
    thread: str
    start: float
    duration: float
    args: dict[str, Any]

    @property
    def end(self) -> float:
        return self.start + self.duration

    @property
    def is_collective(self) -> bool:
        name = self.name.lower()
        return self.kind == "kernel" and ("nccl" in name or "rccl" in name)

    def number(self, key: str) -> int:
        return whole_number(self.args.get(key))


def whole_number(value: object) -> int:
    """`value` if it is a count or an id, else -1. ROCm writes some numbers as text."""
    if isinstance(value, str) and value.isdecimal() and len(value) < 19:
        return int(value)
    return value if type(value) is int and 0 <= value < 2**63 else -1


@dataclass
class ProfileEvents:
    """Each list is in order of time, which counts from `origin`."""

    frames: list[Span] = field(default_factory=list)  # on the host: Python, annotations and operators
    calls: list[Span] = field(default_factory=list)  # from the host into CUDA or HIP
    work: list[Span] = field(default_factory=list)  # on the GPU: kernels, copies and fills
    waits: dict[int, Span] = field(default_factory=dict)  # by correlation id, like `launches`
    launches: dict[int, Span] = field(default_factory=dict)
    origin: float = 0.0
    length: float = 0.0
    process: str = ""
    malformed: int = 0

    def launch_of(self, work: Span) -> Span | None:
        """None if it was launched before recording began. One graph launch covers many kernels."""
        return self.launches.get(work.number("correlation"))

    def stacks(self, calls: Iterable[Span]) -> dict[Span, list[Span]]:
        """The frames around each of `calls`, outermost first."""
        upcoming = iter(self.frames)
        frame = next(upcoming, None)
        open_frames: dict[str, list[Span]] = defaultdict(list)
        stacks = {}
        for call in sorted(calls, key=lambda call: call.start):
            while frame is not None and frame.start <= call.start:
                if frame.end >= call.start:
                    open_frames[frame.thread].append(frame)
                frame = next(upcoming, None)
            # Annotations and Python frames can overlap without nesting, so a stack would not do.
            alive = [other for other in open_frames[call.thread] if other.end >= call.start][-1000:]
            open_frames[call.thread] = alive
            stacks[call] = [other for other in alive if other.end + _ROUNDING_US >= call.end]
        return stacks


def sort_events(events: Iterable[Any], source: Path | str) -> ProfileEvents:
    profile = ProfileEvents()
    spans = []
    for index, event in enumerate(events):
        if not isinstance(event, dict) or "ph" not in event:
            if index == 0:
                raise foreign(source, "its list holds something other than trace events")
            profile.malformed += 1
        elif event["ph"] == "X" and (kind := _KINDS.get(str(event.get("cat")).lower())):
            span = _span(kind, event)
            if span is None:
                profile.malformed += 1
                continue
            spans.append(span)
            if kind in ("operator", "runtime") and not profile.process:
                profile.process = str(event.get("pid"))
    if not spans:
        raise foreign(source, "it is empty of operators, runtime calls and kernels")

    spans.sort(key=lambda span: (span.start, -span.duration))
    profile.origin = spans[0].start
    for span in spans:
        span.start = round(span.start - profile.origin, 3)
        if span.kind in ("python", "annotation", "operator"):
            profile.frames.append(span)
        elif span.kind in ("runtime", "driver"):
            profile.calls.append(span)
            profile.launches.setdefault(span.number("correlation"), span)
        elif span.kind == "wait":
            profile.waits[span.number("correlation")] = span
        else:
            profile.work.append(span)
    profile.launches.pop(-1, None)
    profile.waits.pop(-1, None)
    profile.length = max(span.end for span in spans)
    return profile


def earliest(events: Iterable[dict[str, Any]]) -> float:
    """The `origin` that `sort_events` finds in well-formed events."""
    return min(one["ts"] for one in events if one["ph"] == "X" and str(one.get("cat")).lower() in _KINDS)


def _span(kind: str, event: dict[str, Any]) -> Span | None:
    name, start, duration = event.get("name"), event.get("ts"), event.get("dur")
    if not (isinstance(name, str) and isinstance(start, int | float) and isinstance(duration, int | float)):
        return None
    if not (abs(start) < 1e20 and 0 <= duration < 1e20):  # NaN fails this too
        return None
    args = event.get("args")
    if not isinstance(args, dict):
        args = {}
    elif not name.startswith(_COMMUNICATION):  # most of a file is arguments that nothing here reads
        args = {sys.intern(key): args[key] for key in _USED_ARGS.intersection(args)}
    thread = sys.intern(str(event.get("tid")))
    return Span(kind, sys.intern(clean_text(name)), thread, start, float(duration), args)


def clean_text(text: object) -> str:
    """Text that a table can hold. JSON can spell half a Unicode character, which UTF-8 cannot."""
    return text[:_LONGEST_NAME].encode(errors="replace").decode() if isinstance(text, str) else ""
