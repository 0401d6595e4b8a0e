"""The one modelled machine of this process: it keeps the time and tells the listeners."""

from typing import Literal

from zmoe_lab.device.clock import Clock
from zmoe_lab.device.lab.flights import flights
from zmoe_lab.device.lab.watched import release_finished
from zmoe_lab.device.observer import call_site, code_at, note_operator, observer
from zmoe_lab.device.profiles import PROFILES
from zmoe_lab.events import HostWaited, Transferred, Worked

QUEUE_DEPTH = 1024  # about how many launches CUDA lets the host run ahead

Direction = Literal["to_host", "to_device"]


class Machine:
    def __init__(self) -> None:
        self.profile = PROFILES["teaching"]
        self.strict = False
        self.clock = Clock(queue_depth=QUEUE_DEPTH)

    @property
    def checking(self) -> bool:
        return self.strict and not observer.hidden

    def enqueue(self, stream: str, duration_us: float) -> tuple[float, float, float]:
        """Work for any stream follows the compute work so far. Returns its issue, start and end."""
        if observer.hooks:
            note_operator()
        clock = self.clock
        issue_us = clock.now_us
        clock.spend(self.profile.launch_us)
        start_us, end_us = clock.launch(stream, duration_us, clock.end_us("compute"))
        return issue_us, start_us, end_us

    def kernel(self, name: str, nbytes: int, flops: int = 0, half: bool = False) -> None:
        if not observer.hidden:
            times = self.enqueue("compute", self.profile.compute_time(nbytes, flops, half))
            if observer.hooks:
                observer.hooks.emit(Worked(name, "compute", *times))

    def transfer(self, direction: Direction, nbytes: int, stream: str, blocking: bool) -> float:
        """Returns when it will have ended."""
        times = self.enqueue(stream, self.profile.copy_time(nbytes))
        if observer.hooks:
            observer.hooks.emit(Transferred(direction, nbytes, blocking, stream, *times, call_site()))
        return times[-1]

    def drain(self, op: str, stream: str = "compute") -> None:
        """The host waits until the "compute" stream is empty, or "all" of them."""
        if not observer.hidden:
            flights.host_drained(stream)
            self.wait_until(op, stream, self.clock.end_us(None if stream == "all" else stream))

    def wait_until(self, op: str, stream: str, time_us: float) -> None:
        release_finished()
        start_us = self.clock.now_us
        # The host learns with a delay that the work has ended, so even an idle device costs it time.
        duration_us = self.clock.wait_until(max(time_us, start_us) + self.profile.launch_us)
        if observer.hooks:
            site = call_site()
            observer.hooks.emit(HostWaited(op, stream, start_us, duration_us, site, code_at(site)))


machine = Machine()
