"""Collectives that have been started and not yet waited for, and their place on the modelled clock."""

import os
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor

from zmoe_lab.device.collectives import Collective
from zmoe_lab.device.lab.distributed.arrivals import Arrival, Exchange
from zmoe_lab.device.lab.identity import identity
from zmoe_lab.device.lab.machine import Point, machine
from zmoe_lab.device.lab.races import Lane, overlap, races
from zmoe_lab.device.observer import observer
from zmoe_lab.events import CONTROL_GROUP, CollectiveTimed

NO_TIMEOUT = timedelta(0)  # torch's way to say that the group's own timeout holds

in_flight: list["Flight"] = []  # oldest first
_lane_ends_us: dict[Lane, float] = {}


def lane_of(call: Collective) -> Lane:
    """A group's collectives run in order. So do its sends to one peer, and its receives from one."""
    return (id(call.group), call.op, call.peer, call.tag) if call.is_pairwise else id(call.group)


class Flight:
    """One collective. gloo moves its bytes, and `finish` waits for that and works out when it ended."""

    def __init__(
        self, call: Collective, work: dist.Work, group: dist.ProcessGroup, number: int | None, is_nccl: bool
    ) -> None:
        """`work` is gloo's handle, and `group` the one on which gloo runs it. `number` is `announce`'s."""
        self.work, self.lane, self._number = work, lane_of(call), number
        self.reads: Sequence[Tensor] = ()  # host aliases, like `writes`
        self.writes: Sequence[Tensor] = ()
        # As under NCCL, these stay allocated until the wait.
        self._tensors = [tensor for some in call.operands() for tensor in some]
        self._end: Point | None = None
        self._order = races.clock_of(self.lane) if machine.checking else {}
        self._has_every_rank = not dist.is_initialized() or group.size() == dist.get_world_size()
        self._takes_time = not observer.hidden and call.purpose != CONTROL_GROUP
        self._mine = self._arrive(call)
        if is_nccl and self._tensors:
            host = int(os.environ.get("RANK", 0)) - int(os.environ.get("LOCAL_RANK", 0))  # by its first rank
            self._mine = self._mine._replace(host=host, gpu=identity.gpu_of(self._tensors[0].get_device()))
        self._exchange = Exchange(call, work, group, self._mine)
        in_flight.append(self)

    def _arrive(self, call: Collective) -> Arrival:
        """Put the collective on this rank's clock, as if all other members were there already."""
        issue_us = machine.clock.now_us
        if not self._takes_time:
            return Arrival(issue_us, issue_us, 0.0)
        duration_us = machine.profile.collective_time(
            call.op, call.size(*call.operands())[1], call.group.size()
        )
        start_us = machine.enqueue("comm", duration_us, machine.clock.end_us(identity.current_stream()))[1]
        return Arrival(issue_us, start_us, duration_us)

    def finish(self, timeout: timedelta = NO_TIMEOUT) -> Point:
        """Wait for this collective, and for all before it in its lane."""
        if self._end is not None:
            return self._end
        for earlier in in_flight[: in_flight.index(self)] if self in in_flight else ():
            if earlier.lane == self.lane:
                earlier.finish(timeout)
        try:
            members = self._exchange.wait(timeout)
        except BaseException:
            if not timeout:  # it has failed for good, and must not fail later waits too
                self._release()
            raise
        self._release()
        self._end = Point(self._settle(members), self._order)
        _refuse_shared_gpu(members)
        return self._end

    def _release(self) -> None:
        in_flight[:] = [flight for flight in in_flight if flight is not self]
        self.reads = self.writes = self._tensors = []

    def _settle(self, members: list[Arrival]) -> float:
        """The collective's transfer begins when its last member has arrived. Returns its end."""
        start_us = end_us = self._mine.start_us
        if self._takes_time:
            previous_us = _lane_ends_us.get(self.lane, 0.0)
            start_us = max(start_us, previous_us)
            last_us = max(previous_us, *(member.start_us for member in members))
            end_us = _lane_ends_us[self.lane] = last_us + max(member.duration_us for member in members)
            machine.clock.hold("comm", end_us)
            if self._has_every_rank and self._exchange.is_among_all:
                machine.common_us = max(machine.common_us, min(member.issue_us for member in members))
        if self._number is not None:
            observer.hooks.emit(CollectiveTimed(self._number, start_us, end_us))
        return end_us


def _refuse_shared_gpu(members: list[Arrival]) -> None:
    for (_, gpu), count in Counter((member.host, member.gpu) for member in members).items():
        if gpu >= 0 and count > 1:
            raise dist.DistBackendError(
                f"Duplicate GPU detected: {count} ranks gave this collective a tensor on cuda:{gpu:.0f}, "
                "which NCCL refuses. Call torch.cuda.set_device(local_rank) first"
            )


def finish_conflicts(lane: Lane, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
    """gloo runs a group's collectives side by side, so finish those that share memory with the next one."""
    for earlier in [flight for flight in in_flight if flight.lane == lane]:
        pairs = [(a, b) for a in writes for b in (*earlier.reads, *earlier.writes)]
        pairs += [(a, b) for a in reads for b in earlier.writes]
        if any(overlap(a, b) for a, b in pairs):
            earlier.finish()


def synchronize() -> None:
    """The host waits for every stream and every collective."""
    if observer.hidden:
        return
    identity.current_stream()  # this also replays the waits that autograd has made
    while in_flight:
        in_flight[0].finish()
    machine.unseen_waits.clear()
    races.settle_all()
    machine.wait_for("synchronize", "all", Point(machine.clock.end_us(), {}))
