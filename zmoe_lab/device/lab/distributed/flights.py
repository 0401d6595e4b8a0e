"""Collectives that have been started and not yet waited for, and their place on the modelled clock."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from zmoe_lab.device.collectives import Collective
from zmoe_lab.device.lab.distributed.arrivals import Arrival, Exchange
from zmoe_lab.device.lab.identity import identity
from zmoe_lab.device.lab.machine import Point, machine
from zmoe_lab.device.lab.races import Lane, overlap, races
from zmoe_lab.device.observer import observer
from zmoe_lab.events import CONTROL_GROUP, CollectiveTimed

_in_flight: list["Flight"] = []  # on the device, oldest first
_lane_ends_us: dict[Lane, float] = {}


def lane_of(call: Collective) -> tuple[Lane, ...]:
    """A group's collectives run in order. So do its sends to one peer, and its receives from one."""
    return (id(call.group), call.op, *call.args[1:]) if call.op in ("send", "recv") else (id(call.group),)


class Flight:
    """One collective. gloo moves its bytes, and `finish` waits for that and works out when it ended."""

    def __init__(
        self, call: Collective, work: dist.Work, group: dist.ProcessGroup, number: int | None, on_device: bool
    ) -> None:
        """`work` is gloo's handle, and `group` the one that it runs on. `number` is from `announce`."""
        self.work, self.lane, self._number = work, lane_of(call), number
        self.reads: Sequence[Tensor] = ()  # host aliases, like `writes`
        self.writes: Sequence[Tensor] = ()
        self._operands: Any = call.operands()  # as under NCCL, they stay allocated until the wait
        self._end: Point | None = None
        self._order = races.clock_of(self.lane) if machine.checking and on_device else {}
        self._stream = "comm" if on_device else "gloo"
        self._is_everyone = call.op not in ("send", "recv") and group.size() == _world_size()
        self._is_free = observer.hidden or call.purpose == CONTROL_GROUP
        self._mine = self._arrive(call, on_device)
        tensors = [tensor for some in self._operands for tensor in some]
        if tensors and identity.is_cuda and group is not call.group:  # only an NCCL group has a twin
            self._mine = self._mine._replace(gpu=identity.gpu_of(tensors[0].get_device()))
        # A tracer's own collective takes part too, since another rank's might not be hidden.
        self._exchange = None if call.purpose == CONTROL_GROUP else Exchange(call, group, self._mine)
        if on_device:
            _in_flight.append(self)

    def _arrive(self, call: Collective, on_device: bool) -> Arrival:
        """Put the collective on this rank's clock, as if all other members were there already."""
        clock = machine.clock
        issue_us = clock.now_us
        if self._is_free:
            return Arrival(issue_us, issue_us, 0.0)
        duration_us = machine.profile.collective_time(
            call.op, call.size(*self._operands)[1], call.group.size()
        )
        if on_device:
            start_us = machine.enqueue("comm", duration_us, clock.end_us(identity.current_stream()))[1]
        else:
            start_us = clock.launch("gloo", duration_us)[0]
        return Arrival(issue_us, start_us, duration_us)

    def finish(self, *args: Any, **kwargs: Any) -> Point:
        """Wait for this collective, and for all before it in its lane. The arguments are `Work.wait`'s."""
        if self._end is None:
            if self in _in_flight:
                for earlier in _in_flight[: _in_flight.index(self)]:
                    if earlier.lane == self.lane:
                        earlier.finish()
            try:
                self.work.wait(*args, **kwargs)  # gloo's handles must be waited for exactly once
                members = self._exchange.arrivals(self.work) if self._exchange else [self._mine]
            finally:
                if self in _in_flight:
                    _in_flight.remove(self)
            self._end = Point(self._settle(members), self._order)
            self.reads = self.writes = self._operands = ()
            _refuse_shared_gpu(members)
        return self._end

    def _settle(self, members: list[Arrival]) -> float:
        """The collective begins in earnest when its last member has arrived. Returns its end."""
        start_us = end_us = self._mine.start_us
        if not self._is_free:
            previous_us = _lane_ends_us.get(self.lane, 0.0)
            start_us = max(start_us, previous_us)
            last_us = max(previous_us, *(member.start_us for member in members))
            end_us = _lane_ends_us[self.lane] = last_us + max(member.duration_us for member in members)
            machine.clock.hold(self._stream, end_us)
            if self._is_everyone:
                machine.common_us = max(machine.common_us, min(member.issue_us for member in members))
        if self._number is not None:
            observer.hooks.emit(CollectiveTimed(self._number, start_us, end_us))
        return end_us


def _refuse_shared_gpu(members: list[Arrival]) -> None:
    for gpu, count in Counter(member.gpu for member in members).items():
        if gpu >= 0 and count > 1:
            raise dist.DistBackendError(
                f"Duplicate GPU detected: {count} ranks gave this collective a tensor on cuda:{gpu:.0f}, "
                "which NCCL refuses. Call torch.cuda.set_device(local_rank) first"
            )


def _world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def finish_conflicts(lane: Lane, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
    """gloo runs a group's collectives side by side, so finish those that share memory with the next one."""
    for earlier in [flight for flight in _in_flight if flight.lane == lane]:
        pairs = [(a, b) for a in writes for b in (*earlier.reads, *earlier.writes)]
        pairs += [(a, b) for a in reads for b in earlier.writes]
        if any(overlap(a, b) for a, b in pairs):
            earlier.finish()


def hold_for_group(group: dist.ProcessGroup) -> None:
    """The current stream waits for all that has been started on `group`."""
    for flight in [flight for flight in _in_flight if flight.lane[0] == id(group)]:
        machine.hold(identity.current_stream(), flight.finish())


def synchronize() -> None:
    """The host waits for every stream and every collective."""
    if observer.hidden:
        return
    identity.current_stream()  # this also replays the waits that autograd has made
    while _in_flight:
        _in_flight[0].finish()
    machine.unseen_waits.clear()
    races.settle_all()
    machine.wait_for("synchronize", "all", Point(machine.clock.end_us(), {}))
