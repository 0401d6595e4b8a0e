"""Strict mode: is every use of some memory ordered after the earlier uses that it conflicts with?

Work runs in lanes: a stream, a process group, or the host. Each lane has a vector clock, which holds the
latest work of every lane that *happens before* its own next work. A wait merges one clock into another.

Order is judged by the waits that the program makes, never by modelled times: a race that happens to end well
under one profile is still a race.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from zmoe_lab.device.lab.identity import identity
from zmoe_lab.device.observer import call_site, code_at

HOST = "host"
Lane = Hashable  # a stream's name, HOST, or for collectives any other key
VectorClock = dict[Lane, int]


class RaceError(RuntimeError):
    """Strict mode saw memory used before other work was done with it."""


class Region(NamedTuple):
    """The bytes of a storage that one tensor covers."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Region":
        size = tensor.element_size()
        offset = int(tensor.storage_offset()) * size
        if tensor.is_contiguous():
            return cls(offset, (tensor.numel(),), (size,), size)
        return cls(offset, tuple(tensor.shape), tuple(stride * size for stride in tensor.stride()), size)

    def meets(self, other: "Region") -> bool:
        return np.shares_memory(self._as_array(), other._as_array())

    def _as_array(self) -> np.ndarray:
        """numpy only compares the addresses, so they need not be real. It refuses address 0."""
        layout = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.itemsize}"}
        interface = {"version": 3, "data": (4096 + self.offset, True), **layout}
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two host tensors have a byte in common."""
    return a.untyped_storage() is b.untyped_storage() and Region.of(a).meets(Region.of(b))


class Use(NamedTuple):
    tick: int
    what: str  # "all_reduce", "copy to host", "addmm", ...
    site: str


class LaneUses(dict[tuple[Region, bool], Use]):
    """One lane's latest read and latest write of each region of a storage. True stands for a write."""

    last_tick = 0


class Races:
    """Tensors are host aliases. Their storage holds the uses, so those end when the memory is freed."""

    def __init__(self) -> None:
        self._clocks: dict[Lane, VectorClock] = defaultdict(dict)
        self._ticks = itertools.count(1)
        self._settled = 0  # all work up to this tick has ended

    def clock_of(self, lane: Lane) -> VectorClock:
        return dict(self._clocks[lane])

    def merge(self, lane: Lane, other: VectorClock) -> None:
        """`lane` has waited for the work in `other`."""
        clock = self._clocks[lane]
        for name, tick in other.items():
            clock[name] = max(tick, clock.get(name, 0))

    def settle_all(self) -> None:
        """The host has waited for the whole device."""
        self._settled = next(self._ticks)
        self._clocks.clear()

    def record(self, what: str, lane: Lane, reads: Iterable[Tensor], writes: Iterable[Tensor]) -> None:
        """Work that `check` has let through is now queued in `lane`."""
        use = Use(next(self._ticks), what, call_site())
        self._clocks[lane][lane] = use.tick
        ended = self._known(HOST, lane)
        for tensor, write in _accesses(reads, writes):
            lanes = vars(tensor.untyped_storage()).setdefault("_lab_uses", {})
            if lane not in lanes or lanes[lane].last_tick <= ended:
                lanes[lane] = LaneUses()
            lanes[lane][Region.of(tensor), write] = use
            lanes[lane].last_tick = use.tick

    def check(
        self, who: str, lane: Lane, reads: Iterable[Tensor], writes: Iterable[Tensor], streams: bool = True
    ) -> None:
        """Raise if another lane may still be using this memory. Without `streams`, only collectives count."""
        for tensor, write in _accesses(reads, writes):
            for other, uses, known in self._unordered(tensor, lane):
                if isinstance(other, str) and not streams:
                    continue
                region = Region.of(tensor)
                for (used, written), use in uses.items():
                    if use.tick > known and (write or written) and region.meets(used):
                        raise _race(who, lane, write, use, other)

    def is_in_use(self, tensor: Tensor) -> bool:
        """Whether work that the host has not waited for uses any part of this tensor's storage."""
        return any(self._unordered(tensor, HOST))

    def _known(self, lane: Lane, other: Lane) -> int:
        """The last tick of `other` that happens before `lane`'s next work, which the host will enqueue."""
        return max(self._settled, self._clocks[lane].get(other, 0), self._clocks[HOST].get(other, 0))

    def _unordered(self, tensor: Tensor, lane: Lane) -> Iterator[tuple[Lane, LaneUses, int]]:
        lanes: Any = getattr(tensor.untyped_storage(), "_lab_uses", {})
        for other, uses in lanes.items():
            if other != lane and uses.last_tick > (known := self._known(lane, other)):
                yield other, uses, known


def _accesses(reads: Iterable[Tensor], writes: Iterable[Tensor]) -> Iterator[tuple[Tensor, bool]]:
    for tensor in writes:
        yield tensor, True
    for tensor in reads:
        yield tensor, False


def _race(who: str, lane: Lane, write: bool, use: Use, other: Lane) -> RaceError:
    if lane == HOST:
        advice = "Make the host wait for it first, with synchronize()."
    elif isinstance(other, str) and identity.is_cuda:
        advice = f"It runs on {_stream(other)}. Wait for it first, with wait_stream() or wait_event()."
    else:
        advice = "Wait for it first, with its handle's wait()."
    site = call_site()
    return RaceError(
        f"{identity.name} strict mode: {who} {'overwrites' if write else 'reads'} memory that an unfinished "
        f"{use.what} is still using. {advice}\n"
        f"  started at {use.site}: {code_at(use.site)}\n"
        f"  touched at {site}: {code_at(site)}"
    )


def _stream(name: str) -> str:
    return "another stream" if name.startswith("stream") else "the default stream"


races = Races()
