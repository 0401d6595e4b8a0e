"""What the parent knows of one rank during one call."""

import time
from dataclasses import dataclass, field

from zmoe_lab.ranks.messages import PULSE_SECONDS, Frame, Pulse, Raised, Returned
from zmoe_lab.ranks.process import RankProcess


@dataclass
class RankState:
    process: RankProcess
    outcome: Returned | Raised | None = None
    latest: Pulse | None = None
    first_here: Pulse | None = None  # the first pulse from the place where the rank still is
    pulses_here: int = 0
    last_words: str = ""  # the end of its stderr
    hung_up: bool = False  # its pipe has closed
    handed_over: bool = False  # it has sent the rest of its trace
    heard_at: float = field(default_factory=time.monotonic)  # when its last pulse arrived
    stopped_at: float | None = None
    unanswered: bool = False  # it has started a collective that another member has not

    @property
    def rank(self) -> int:
        return self.process.rank

    @property
    def running(self) -> bool:
        return self.outcome is None and not self.process.ended

    @property
    def died(self) -> bool:
        return self.outcome is None and self.process.ended

    @property
    def stack(self) -> tuple[Frame, ...]:
        """Where the rank was last seen."""
        return self.latest.stack if self.latest else ()

    @property
    def stopped_for(self) -> float:
        """For how many seconds the process has been stopped, as by SIGSTOP."""
        return 0.0 if self.stopped_at is None else time.monotonic() - self.stopped_at

    @property
    def stayed(self) -> float:
        """For how many seconds the rank has been on one line, and has started no collective."""
        if self.running and self.latest and self.first_here:
            return self.latest.time - self.first_here.time
        return 0.0

    @property
    def idle(self) -> bool:
        """It has used next to no CPU since it came to this line."""
        if not (self.stayed and self.latest and self.first_here):
            return False
        starved = self.pulses_here * PULSE_SECONDS < self.stayed / 2  # as on a laptop that is swapping
        return not starved and self.latest.cpu_time - self.first_here.cpu_time < 0.1 * self.stayed

    @property
    def waited(self) -> float:
        """For how many seconds the rank has been blocked by one collective."""
        inside = self.latest.waiting if self.latest else ""
        blocked = self.idle if inside == "backward" else bool(inside)
        return self.stayed if blocked or self.unanswered else 0.0

    @property
    def asleep(self) -> bool:
        """Blocked and using no CPU. A rank in a collective that is merely large is busy moving data."""
        # A wait for the GPU does not count: it looks the same when the GPU is busy.
        return self.idle and self.latest is not None and self.latest.waiting in ("collective", "backward")

    def look_for_stop(self) -> None:
        """A stopped process sends no pulse, so only ask the system about one that has gone silent."""
        now = time.monotonic()
        stopped = self.running and now - self.heard_at > 2 * PULSE_SECONDS and self.process.is_stopped()
        self.stopped_at = (self.stopped_at or now) if stopped else None

    def note(self, pulse: Pulse) -> None:
        before, self.latest, self.heard_at = self.latest, pulse, time.monotonic()
        if before is None or (before.stack, before.collectives) != (pulse.stack, pulse.collectives):
            self.first_here, self.pulses_here, self.unanswered = pulse, 0, False
        self.pulses_here += 1
