"""`torch.cuda.Stream` and `torch.cuda.Event`, on the modelled clock.

The guard holds the current stream, since autograd switches it from C++: an operator's backward runs on the
stream of its forward.
"""

import itertools
from collections.abc import Callable
from typing import Any, Self

import torch

from zmoe_lab.device.lab import guard
from zmoe_lab.device.lab.identity import DEFAULT_STREAM, identity
from zmoe_lab.device.lab.machine import Point, machine

_lib = guard.compiled.lib
_event_use = guard.compiled.ffi.new("EventUse *")
_autograd_events: dict[int, Point] = {}
_ids = itertools.cycle(range(1, 33))  # torch hands out the streams of a pool in turn
_PlainStream: Any = torch.Stream


def name_of(stream_id: int) -> str:
    return f"stream {stream_id}" if stream_id else DEFAULT_STREAM


def current_name() -> str:
    """The stream that work goes to now. First, the waits that autograd has made since are replayed."""
    while _lib.zmoe_take_event_use(_event_use):
        event, stream = _event_use.event, name_of(_event_use.stream)
        if _event_use.action == _lib.EVENT_RECORDED:
            _autograd_events[event] = machine.mark(stream)
        elif _event_use.action == _lib.EVENT_AWAITED:
            machine.hold(stream, _autograd_events[event])
        else:
            _autograd_events.pop(event, None)
    return name_of(_lib.zmoe_current_stream())


class VirtualStream(_PlainStream):
    priority: int
    _outer: list[int]  # the streams to go back to, as each `with` block ends

    def __new__(cls, device: Any = None, priority: int = 0, **known: int) -> Self:
        """torch passes `known` to describe a stream that exists already."""
        if not known:
            index = identity.index_of(None if device is None else torch.device(device))
            known = {"stream_id": next(_ids), "device_index": index, "device_type": guard.CUDA}
        stream: Self = _PlainStream.__new__(cls, **known)
        stream.priority, stream._outer = priority, []
        return stream

    @property
    def cuda_stream(self) -> int:
        return int(self.stream_id)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: "VirtualEvent | None" = None) -> "VirtualEvent":
        event = event or VirtualEvent()
        event.record(self)
        return event

    def wait_event(self, event: "VirtualEvent") -> None:
        event.wait(self)

    def wait_stream(self, stream: "VirtualStream") -> None:
        self.wait_event(stream.record_event())

    def query(self) -> bool:
        return self.record_event().query()

    def synchronize(self) -> None:
        current_name()
        machine.drain("stream synchronize", name_of(self.stream_id))

    def is_capturing(self) -> bool:
        return False

    def __enter__(self) -> Self:
        self._outer.append(_lib.zmoe_current_stream())
        _lib.zmoe_set_stream(self.stream_id)
        return self

    def __exit__(self, *_: object) -> None:
        _lib.zmoe_set_stream(self._outer.pop())


class VirtualEvent:
    def __init__(self, first: Any = None, *_: Any, enable_timing: bool = False, **__: Any) -> None:
        """`first` is `enable_timing` for `torch.cuda.Event`, and a device for `torch.Event`."""
        self._timed = enable_timing or first is True
        self._point: Point | None = None  # an event that was never recorded counts as complete
        self._stream = DEFAULT_STREAM
        self.device: torch.device | None = None

    def record(self, stream: VirtualStream | None = None) -> None:
        current = current_name()
        self._stream = current if stream is None else name_of(stream.stream_id)
        self._point = machine.mark(self._stream)
        self.device = torch.device("cuda", identity.current_index())

    def wait(self, stream: VirtualStream | None = None) -> None:
        current = current_name()
        if self._point is not None:
            machine.hold(current if stream is None else name_of(stream.stream_id), self._point)

    def query(self) -> bool:
        return self._point is None or machine.poll(self._point)

    def synchronize(self) -> None:
        if self._point is not None:
            machine.wait_for("event synchronize", self._stream, self._point)

    def elapsed_time(self, end_event: "VirtualEvent") -> float:
        """In modelled milliseconds."""
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._point is None or end_event._point is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if max(self._point.time_us, end_event._point.time_us) > machine.clock.now_us:
            raise RuntimeError(
                "Both events must be completed before calculating elapsed time. Call synchronize() first."
            )
        return (end_event._point.time_us - self._point.time_us) / 1000


def describe(stream_id: int, index: int) -> tuple[int, int, int]:
    """A stream as torch's C++ hands it to Python."""
    return stream_id, identity.current_index() if index < 0 else index, guard.CUDA


def set_current(stream_id: int, device_index: int, device_type: int) -> None:
    _lib.zmoe_exchange_index(guard.compiled.ffi.NULL, device_index)
    _lib.zmoe_set_stream(stream_id)


def in_order_with_default_stream(construct: Callable[..., None]) -> Callable[..., None]:
    """Wraps DDP's constructor, which Lightning calls on a side stream with no wait before or after.

    That is a race, but one that a script cannot mend, and it would stop strict mode before the first step.
    """

    def construct_in_order(*args: Any, **kwargs: Any) -> None:
        machine.hold(current_name(), machine.mark(DEFAULT_STREAM))
        construct(*args, **kwargs)
        machine.hold(DEFAULT_STREAM, machine.mark(current_name()))

    return construct_in_order
