"""Collectives on `lab` tensors: gloo moves the bytes, and the rules are NCCL's."""

import weakref
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zmoe_lab.device.collectives import Collective, WatchedWork
from zmoe_lab.device.lab.distributed import flights, gloo
from zmoe_lab.device.lab.distributed.arrivals import Arrival, Exchange
from zmoe_lab.device.lab.distributed.flights import Flight
from zmoe_lab.device.lab.identity import identity
from zmoe_lab.device.lab.machine import machine
from zmoe_lab.device.lab.memory import host_alias, on_lab
from zmoe_lab.device.lab.races import HOST as HOST_LANE
from zmoe_lab.device.lab.races import races
from zmoe_lab.device.observer import observer
from zmoe_lab.events import CONTROL_GROUP, CollectiveTimed

HOST = torch.device("cpu")

_twins: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = weakref.WeakKeyDictionary()


def create_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Like any gloo group, it listens on the interface that GLOO_SOCKET_IFNAME names."""
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def is_device_group(group: dist.ProcessGroup) -> bool:
    return [device.type for device in group._device_types] == [identity.type]


def _host_twin(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """A group on the same gloo connections that takes host tensors."""
    if not is_device_group(group):
        return group
    if group not in _twins:
        twin = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
        kind = dist.ProcessGroup.BackendType.GLOO
        twin._register_backend(HOST, kind, group._get_backend(torch.device(identity.type)))
        twin._set_default_backend(kind)
        _twins[group] = twin
    return _twins[group]


def _to_host(value: Any, flat: bool = False) -> Any:
    if isinstance(value, list | tuple):
        return [_to_host(item, flat) for item in value]
    if isinstance(value, dist.BarrierOptions):
        value.device, value.device_ids = HOST, []
    if not isinstance(value, Tensor):
        return value
    return host_alias(value).view(-1) if flat else host_alias(value)


def _check_operands(call: Collective, tensors: list[Tensor]) -> None:
    reduction = getattr(call.args[-1], "reduceOp", None) if call.args else None
    for name in ("BAND", "BOR", "BXOR") if reduction is not None and is_device_group(call.group) else ():
        if reduction == getattr(dist.ReduceOp, name):
            raise ValueError(f"Cannot use ReduceOp.{name} with NCCL")
    for tensor in tensors:
        if not on_lab(tensor):
            raise RuntimeError(
                f"No backend type associated with device type {tensor.device.type}: as under NCCL, {call.op} "
                f"on the group {call.purpose!r} takes only {identity.type} tensors. Move the tensor to the "
                'device, or keep all its tensors on the host and use a group made with backend="gloo"'
            )
        # A transposed tensor is fine where the order of its elements does not matter.
        any_order = call.op in ("all_reduce", "broadcast", "reduce")
        by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        if not (
            tensor.is_contiguous() or (any_order and host_alias(tensor).permute(by_stride).is_contiguous())
        ):
            raise ValueError(f"Tensors must be contiguous: {call.op} got one with strides {tensor.stride()}")


class LabWork(WatchedWork):
    """As under NCCL, `wait` holds the current stream back and lets the host go on."""

    def __init__(self, call: Collective, flight: Flight) -> None:
        super().__init__(flight.work, lambda: None)
        self._flight, self._outputs, self._is_pairwise = flight, call.operands()[1], call.is_pairwise
        self._holds_host = call.op == "barrier" and call.purpose != CONTROL_GROUP

    def wait(self, timeout: timedelta = flights.NO_TIMEOUT) -> bool:
        end = self._flight.finish(timeout)
        if not observer.hidden:
            machine.hold(identity.current_stream(), end)
            if self._holds_host:
                self._holds_host = False
                machine.drain("barrier")
        return True

    def is_completed(self) -> bool:
        """gloo never says that a send or a receive is complete, so asking about one waits for it."""
        return (self._is_pairwise or self._flight.work.is_completed()) and machine.poll(self._flight.finish())

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Any:
        """A future's wait is inside torch's C++, so it is put where the outputs are first used.

        That lets DDP's reductions overlap backward. Its reducer waits for them all as backward ends.
        """
        if observer.hidden or torch._C._current_graph_task_id() < 0:
            self.wait()
        else:
            end = self._flight.finish()
            for output in map(host_alias, self._outputs):
                machine.unseen_waits[id(output.untyped_storage())] = output, end
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(lambda: machine.make_unseen_waits(identity.current_stream()))
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self._outputs)
        return future


class ControlWork(WatchedWork):
    """A message among all hosts. It ends one latency after the last of them has sent its part."""

    def __init__(self, call: Collective, group: dist.ProcessGroup, number: int | None) -> None:
        super().__init__(call.start(), lambda: None)
        self._number, self._is_hidden, self._start_us = number, observer.hidden, machine.clock.now_us
        mine = Arrival(self._start_us, self._start_us, machine.profile.message_us)
        self._exchange = Exchange(call, self._work, group, mine)

    def wait(self, timeout: timedelta = flights.NO_TIMEOUT) -> bool:
        end_us = max(member.start_us + member.duration_us for member in self._exchange.wait(timeout))
        if not self._is_hidden:
            machine.clock.wait_until(end_us)
        if self._number is not None:
            observer.hooks.emit(CollectiveTimed(self._number, self._start_us, end_us))
            self._number = None
        return True


def run_on_device(call: Collective, carrier: dist.ProcessGroup | None = None) -> Any:
    """`carrier` is the group that moves the bytes, if that is not gloo among the call's own members."""
    number = call.announce(machine.clock.now_us, identity.type)
    _check_operands(call, [tensor for some in call.operands() for tensor in some])
    reads, writes = _to_host(call.operands())
    lane, stream = flights.lane_of(call), identity.current_stream()
    if not observer.hidden:
        machine.make_unseen_waits(stream, reads + writes)
    if machine.checking:  # a collective follows the work that the current stream has so far
        races.merge(lane, races.clock_of(stream))
        races.check(call.op, lane, reads, writes)
        races.record(call.op, lane, reads, writes)
    flights.finish_conflicts(lane, reads, writes)

    flat = call.op in ("all_gather", "reduce_scatter")  # NCCL counts elements, where gloo compares shapes
    kwargs = {name: _to_host(value, flat) for name, value in call.kwargs.items()}
    group = _host_twin(call.group) if carrier is None else carrier
    work = gloo.start(call, group, _to_host(call.args, flat), kwargs)
    if work is None:
        return None
    flight = Flight(call, work, group, number, is_nccl=identity.is_cuda and is_device_group(call.group))
    flight.reads, flight.writes = reads, writes
    return LabWork(call, flight)


def run_on_host(call: Collective, carrier: dist.ProcessGroup | None = None) -> Any:
    """Host tensors on a gloo group. The device takes no part, so it is the host that waits.

    The ranks exchange their arrivals only in the engine's control group. In a script's own group, one of them
    may make its call from C++, where we cannot see it.
    """
    number = call.announce(machine.clock.now_us)
    if call.purpose == CONTROL_GROUP:
        return ControlWork(call, call.group if carrier is None else carrier, number)
    if observer.hidden:
        return call.start()
    reads, writes = call.operands()
    if machine.strict:
        races.check(call.op, HOST_LANE, reads, writes)
    work = call.start()
    duration_us = machine.profile.collective_time(call.op, call.size(reads, writes)[1], call.group.size())
    start_us, end_us = machine.clock.launch("gloo", duration_us)
    if number is not None:
        observer.hooks.emit(CollectiveTimed(number, start_us, end_us))
    return work and WatchedWork(work, partial(machine.clock.wait_until, end_us))
