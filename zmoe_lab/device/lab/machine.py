"""The one modelled machine of this process: it keeps the time and the order, and tells the listeners."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from zmoe_lab.device.clock import Clock
from zmoe_lab.device.lab.identity import identity
from zmoe_lab.device.lab.races import HOST, VectorClock, races
from zmoe_lab.device.lab.watched import release_finished
from zmoe_lab.device.observer import call_site, code_at, note_operator, observer
from zmoe_lab.device.profiles import PROFILES
from zmoe_lab.events import HostWaited, Transferred, Worked

QUEUE_DEPTH = 1024  # about how many launches CUDA lets the host run ahead

Direction = Literal["to_host", "to_device"]


class Point(NamedTuple):
    """The end of some queued work, as a CUDA event records it."""

    time_us: float
    order: VectorClock  # what happens before it; only strict mode fills this


class Machine:
    def __init__(self) -> None:
        self.profile = PROFILES["teaching"]
        self.strict = False
        self.clock = Clock(queue_depth=QUEUE_DEPTH)
        self.common_us = 0.0  # the latest moment that every rank knows of and has passed
        self.on_wait: Callable[[str], None] | None = None  # it may raise, as torch's sync debug mode does
        # Collectives whose wait is inside torch's C++, by the `id` of each output's host storage. The first
        # work that touches an output is taken to have waited.
        self.unseen_waits: dict[int, tuple[Tensor, Point]] = {}

    @property
    def checking(self) -> bool:
        return self.strict and not observer.hidden

    def mark(self, stream: str) -> Point:
        """The end of all that has been enqueued on `stream`."""
        time_us = max(self.clock.now_us, self.clock.end_us(stream))
        return Point(time_us, races.clock_of(stream) if self.strict else {})

    def hold(self, stream: str, point: Point) -> None:
        """Later work on `stream` comes after `point`. The host goes on."""
        self.clock.hold(stream, point.time_us)
        races.merge(stream, point.order)

    def use(self, what: str, stream: str, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
        """Call before work on `stream` touches these host aliases."""
        if observer.hidden:
            return
        if self.unseen_waits:
            self.make_unseen_waits(stream, (*reads, *writes))
        if self.strict:
            races.check(what, stream, reads, writes)
            if identity.is_cuda:  # on `lab` all other work follows the kernels, so none can race with them
                races.record(what, stream, reads, writes)

    def make_unseen_waits(self, stream: str, touched: Iterable[Tensor] | None = None) -> None:
        """`stream` waits for those collectives that write what it touches, or for all of them."""
        keys = list(self.unseen_waits) if touched is None else [id(t.untyped_storage()) for t in touched]
        for key in keys:
            if key in self.unseen_waits:
                self.hold(stream, self.unseen_waits.pop(key)[1])

    def enqueue(self, stream: str, duration_us: float, after_us: float = 0.0) -> tuple[float, float, float]:
        """Returns the work's issue, start and end."""
        if observer.hooks:
            note_operator()
        clock = self.clock
        issue_us = clock.now_us
        clock.spend(self.profile.launch_us)
        start_us, end_us = clock.launch(stream, duration_us, after_us)
        return issue_us, start_us, end_us

    def kernel(self, name: str, stream: str, nbytes: int, flops: int = 0, half: bool = False) -> None:
        if not observer.hidden:
            times = self.enqueue(stream, self.profile.compute_time(nbytes, flops, half))
            if observer.hooks:
                observer.hooks.emit(Worked(name, stream, *times))

    def transfer(self, direction: Direction, nbytes: int, stream: str, blocking: bool) -> None:
        times = self.enqueue(stream, self.profile.copy_time(nbytes))
        if observer.hooks:
            observer.hooks.emit(Transferred(direction, nbytes, blocking, stream, *times, call_site()))

    def drain(self, op: str, stream: str | None = None) -> None:
        """The host waits until `stream`, by default the current one, is empty."""
        stream = stream or identity.current_stream()
        self.wait_for(op, stream, self.mark(stream))

    def poll(self, point: Point) -> bool:
        """Whether the work before `point` has run. If so, the host now knows it, just as if it had waited."""
        self.clock.spend(max(self.profile.launch_us, 1.0))  # or a loop that polls would never end
        if point.time_us > self.clock.now_us:
            return False
        races.merge(HOST, point.order)
        release_finished()
        return True

    def wait_for(self, op: str, stream: str, point: Point) -> None:
        """The host waits until the work before `point` has run."""
        if observer.hidden:
            return
        if self.on_wait is not None:
            self.on_wait(op)
        races.merge(HOST, point.order)
        release_finished()
        start_us = self.clock.now_us
        # The host learns with a delay that the work has ended, so even an idle device costs it time.
        duration_us = self.clock.wait_until(max(point.time_us, start_us) + self.profile.launch_us)
        if observer.hooks:
            site = call_site()
            observer.hooks.emit(HostWaited(op, stream, start_us, duration_us, site, code_at(site)))


machine = Machine()
