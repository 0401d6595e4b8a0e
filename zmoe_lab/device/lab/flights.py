"""Asynchronous work that has not been waited for, and the memory that it uses.

Order is judged by the waits that the program makes, never by modelled times: a race that happens to
end well under one profile is still a race.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from torch import Tensor

from zmoe_lab.device.observer import call_site, code_at


class RaceError(RuntimeError):
    """Strict mode saw memory used before an asynchronous copy or collective was done with it."""


def _as_array(tensor: Tensor) -> np.ndarray:
    """The tensor's addresses for numpy. `Tensor.numpy` would stop its storage from being resized."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
        "typestr": f"|V{size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two host tensors have a byte in common."""
    if a.untyped_storage() is not b.untyped_storage() or not (a.numel() and b.numel()):
        return False
    if a.is_contiguous() and b.is_contiguous():
        return a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes
    return np.shares_memory(_as_array(a), _as_array(b))


@dataclass(eq=False)
class Flight:
    """One asynchronous copy or collective that is in flight."""

    what: str  # "all_reduce", "copy to host", ...
    lane: object  # flights in one lane run in order
    reads: Sequence[Tensor]  # host aliases, like `writes`
    writes: Sequence[Tensor]
    site: str = ""
    finish: Callable[[], object] | None = None  # blocks until gloo has really moved the bytes
    issued: int = 0
    joined: float = field(default=float("inf"))  # when the compute stream began to wait for it

    def clashes(self, tensor: Tensor, write: bool) -> bool:
        used = (*self.writes, *self.reads) if write else self.writes
        return any(overlap(tensor, other) for other in used)


class Flights:
    def __init__(self) -> None:
        self.on_device: list[Flight] = []  # the compute stream has not waited for these
        self.on_host: list[Flight] = []  # these use host buffers, and the host has not waited for them
        self._ticks = itertools.count(1)

    def start(self, flight: Flight, uses_host: bool = False) -> None:
        flight.issued = next(self._ticks)
        self.on_device.append(flight)
        if uses_host:
            self.on_host.append(flight)

    def join(self, last: Flight) -> None:
        """The compute stream waits for `last`, and so for all before it in its lane."""
        self._join([f for f in self.on_device if f.lane == last.lane and f.issued <= last.issued])

    def _join(self, flights: list[Flight]) -> None:
        for flight in flights:
            self.on_device.remove(flight)
            flight.joined = next(self._ticks)
            if flight.finish is not None:
                flight.finish()

    def host_reached(self, last: Flight) -> None:
        """The host has waited for `last`, and so for all that `last` had to wait for."""
        self.join(last)
        self.on_host = [
            f
            for f in self.on_host
            if f.joined > last.issued and not (f.lane == last.lane and f.issued <= last.issued)
        ]

    def host_drained(self, stream: str) -> None:
        """The host has waited for the "compute" stream, or for "all"."""
        if stream == "all":
            self._join(list(self.on_device))
        self.on_host = [flight for flight in self.on_host if flight in self.on_device]

    def forget_copies(self) -> None:
        """Only strict mode keeps track of them."""
        self.on_device = [flight for flight in self.on_device if flight.finish is not None]
        self.on_host = []

    def check_device(
        self, who: str, reads: Iterable[Tensor], writes: Iterable[Tensor], lane: object = None
    ) -> None:
        """Raise if device work in `lane` could run while another lane uses the same memory."""
        others = [flight for flight in self.on_device if flight.lane != lane]
        _check(others, who, reads, writes, "Wait for it first, with its handle's wait().")

    def check_host(self, who: str, reads: Iterable[Tensor], writes: Iterable[Tensor]) -> None:
        _check(self.on_host, who, reads, writes, "Make the host wait for it first, with synchronize().")


def _check(
    flights: list[Flight], who: str, reads: Iterable[Tensor], writes: Iterable[Tensor], advice: str
) -> None:
    for write, tensors in ((True, writes), (False, reads)):
        for tensor, flight in itertools.product(tensors, flights):
            if flight.clashes(tensor, write):
                site = call_site()
                raise RaceError(
                    f"lab strict mode: {who} {'overwrites' if write else 'reads'} memory that an unfinished "
                    f"{flight.what} is still using. {advice}\n"
                    f"  started at {flight.site}: {code_at(flight.site)}\n"
                    f"  touched at {site}: {code_at(site)}"
                )


flights = Flights()
