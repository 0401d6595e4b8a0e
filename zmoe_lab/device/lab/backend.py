"""Collectives on `lab` tensors: gloo moves the bytes, and the rules are NCCL's."""

import weakref
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zmoe_lab.device.collectives import Collective, WatchedWork
from zmoe_lab.device.lab.flights import Flight, flights
from zmoe_lab.device.lab.machine import machine
from zmoe_lab.device.lab.memory import host_alias, on_lab
from zmoe_lab.device.observer import call_site, observer
from zmoe_lab.events import CONTROL_GROUP, CollectiveTimed

HOST = torch.device("cpu")

_twins: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = weakref.WeakKeyDictionary()


def create_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Like any gloo group, it listens on the interface that GLOO_SOCKET_IFNAME names."""
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def is_device_group(group: dist.ProcessGroup) -> bool:
    return [device.type for device in group._device_types] == ["lab"]


def _host_twin(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """A group on the same gloo connections that takes host tensors."""
    if not is_device_group(group):
        return group
    if group not in _twins:
        twin = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
        kind = dist.ProcessGroup.BackendType.GLOO
        twin._register_backend(HOST, kind, group._get_backend(torch.device("lab")))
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
    for tensor in tensors:
        if not on_lab(tensor):
            raise RuntimeError(
                f"No backend type associated with device type {tensor.device.type}: as under NCCL, {call.op} "
                f"on the group {call.purpose!r} takes only lab tensors. Move the tensor to the device, or "
                'keep all its tensors on the host and use a group made with backend="gloo"'
            )
        # A transposed tensor is fine where the order of its elements does not matter.
        any_order = call.op in ("all_reduce", "broadcast", "reduce")
        by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        if not (
            tensor.is_contiguous() or (any_order and host_alias(tensor).permute(by_stride).is_contiguous())
        ):
            raise ValueError(f"Tensors must be contiguous: {call.op} got one with strides {tensor.stride()}")


class _Once:
    """gloo's handles must be waited for exactly once, but several waits may cover one collective."""

    def __init__(self, work: dist.Work, tensors: list[Tensor]) -> None:
        self.work = work
        self.tensors: list[Tensor] | None = tensors  # as under NCCL, they stay allocated until the wait

    def wait(self, *args: Any, **kwargs: Any) -> None:
        if self.tensors is not None:
            self.work.wait(*args, **kwargs)
            self.tensors = None


class LabWork(WatchedWork):
    def __init__(self, once: _Once, finished: Any, outputs: list[Tensor]) -> None:
        super().__init__(once.work, finished)
        self._once = once
        self._outputs = outputs

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        self._once.wait(*args, **kwargs)
        self._finish()
        return True

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Any:
        self.wait()
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self._outputs)
        return future


def run_on_device(call: Collective) -> Any:
    reads, writes = call.operands()
    number = call.announce(machine.clock.now_us, "lab")
    _check_operands(call, reads + writes)
    # A group's collectives run in order, so they share a lane. Each send or recv has its own.
    lane = object() if call.op in ("send", "recv") else id(call.group)
    flight = Flight(call.op, lane, _to_host(reads), _to_host(writes))
    if machine.checking:
        flight.site = call_site()
        flights.check_device(call.op, flight.reads, flight.writes, lane)
    _follow_earlier(flight)

    flat = call.op in ("all_gather", "reduce_scatter")  # NCCL counts elements, where gloo compares shapes
    kwargs = {name: _to_host(value, flat) for name, value in call.kwargs.items()}
    work = call.method(_host_twin(call.group), *_to_host(call.args, flat), **kwargs)
    if work is None:
        return None
    once = _Once(work, reads + writes)
    if observer.hidden:
        return LabWork(once, lambda: None, writes)
    flight.finish = once.wait
    flights.start(flight)
    end_us = _model(call, number, call.size(reads, writes)[1], after_compute=True)
    return LabWork(once, partial(_joined, flight, end_us, call.purpose == CONTROL_GROUP), writes)


def _follow_earlier(flight: Flight) -> None:
    """gloo runs a group's collectives side by side, so finish those that share memory with this one."""
    for earlier in flights.on_device:
        if earlier.lane == flight.lane and earlier.finish is not None:
            accesses = [(t, False) for t in flight.reads] + [(t, True) for t in flight.writes]
            if any(earlier.clashes(tensor, write) for tensor, write in accesses):
                earlier.finish()


def _joined(flight: Flight, end_us: float, is_control: bool) -> None:
    flights.join(flight)
    flight.reads = flight.writes = ()
    if not is_control:
        machine.clock.hold("compute", end_us)
        if flight.what == "barrier":
            machine.drain("barrier")


def run_on_host(call: Collective) -> Any:
    """Host tensors on a gloo group. The device takes no part, so it is the host that waits."""
    number = call.announce(machine.clock.now_us)
    if observer.hidden:
        return call.start()
    reads, writes = call.operands()
    if machine.strict:
        flights.check_host(call.op, reads, writes)
    work = call.start()
    end_us = _model(call, number, call.size(reads, writes)[1], after_compute=False)
    return work and WatchedWork(work, partial(machine.clock.wait_until, end_us))


def _model(call: Collective, number: int | None, nbytes: int, after_compute: bool) -> float:
    """Put the collective on the clock, and return when it will have ended."""
    duration_us = machine.profile.collective_time(call.op, nbytes, call.group.size())
    if call.purpose == CONTROL_GROUP:
        start_us = end_us = machine.clock.now_us
    elif after_compute:
        _, start_us, end_us = machine.enqueue("comm", duration_us)
    else:
        start_us, end_us = machine.clock.launch("gloo", duration_us)
    if number is not None:
        observer.hooks.emit(CollectiveTimed(number, start_us, end_us))
    return end_us
