"""Copies within the device, and between it and the host."""

from typing import Any

import torch
from torch import Tensor

from zmoe_lab.device.base import Marker
from zmoe_lab.device.lab.flights import Flight, flights
from zmoe_lab.device.lab.machine import Direction, machine
from zmoe_lab.device.lab.memory import adopt, host_alias, is_pinned, on_lab, pin
from zmoe_lab.device.lab.watched import watch
from zmoe_lab.device.observer import call_site, observer


class LabMarker(Marker):
    def __init__(self, end_us: float, flight: Flight | None) -> None:
        self._end_us = end_us
        self._flight = flight  # only strict mode keeps one

    def wait(self) -> None:
        if observer.hidden:
            return
        machine.clock.hold("compute", self._end_us)
        if self._flight is not None:
            flights.join(self._flight)

    def synchronize(self) -> None:
        if observer.hidden:
            return
        if self._flight is not None:
            flights.host_reached(self._flight)
        machine.wait_until("copy synchronize", "copy", self._end_us)


def copy(target: Tensor, source: Tensor, stream: str, non_blocking: bool) -> Marker:
    """The bytes move at once. Only the model is asynchronous."""
    with torch._C.DisableTorchFunctionSubclass():  # this is the device at work, not the host
        return _copy(target, source, stream, non_blocking)


def _copy(target: Tensor, source: Tensor, stream: str, non_blocking: bool) -> Marker:
    to_device, from_device = on_lab(target), on_lab(source)
    into = host_alias(target) if to_device else target
    out_of = host_alias(source) if from_device else source
    if observer.hidden or not into.numel():
        into.copy_(out_of)
        return Marker()
    what = "copy" if to_device == from_device else "copy to device" if to_device else "copy to host"
    pinned = to_device == from_device or is_pinned(source if to_device else target)
    # CUDA stages an upload from pageable memory and goes on, but it cannot do that for a download.
    blocking = to_device != from_device and not (non_blocking and (pinned or to_device))
    if machine.strict:
        flights.check_device(what, [out_of], [into], stream)
    into.copy_(out_of)
    if to_device == from_device and stream == "compute":
        machine.kernel("copy_", into.nbytes + out_of.nbytes)
        return Marker()

    if to_device == from_device:
        end_us = machine.enqueue(stream, machine.profile.compute_time(into.nbytes + out_of.nbytes))[-1]
    else:
        direction: Direction = "to_device" if to_device else "to_host"
        end_us = machine.transfer(direction, into.nbytes, stream, blocking)
    flight = None
    if machine.strict:
        reads = [out_of.detach()] if pinned or from_device else []
        flight = Flight(what, stream, reads, [into.detach()], call_site())
        flights.start(flight, uses_host=pinned and to_device != from_device)
        watch(source if to_device else target)
        if stream == "compute":
            flights.join(flight)
    if blocking:
        if flight is not None:
            flights.host_reached(flight)
        machine.wait_until(what, stream, end_us)
    return LabMarker(end_us, flight)


def copy_from(source: Any, target: Tensor, non_blocking: bool = False) -> Tensor:
    """`Tensor.copy_`, where one side or both are on the device."""
    if not isinstance(source, Tensor):
        return target.fill_(source)
    copy(target, source, "compute", non_blocking)
    return target


def to_copy(
    source: Any, *, device: torch.device | None = None, non_blocking: bool = False, **options: Any
) -> Tensor:
    """`Tensor.to`. As on CUDA, a non-blocking download lands in pinned memory."""
    if options.get("layout") not in (None, torch.strided):
        raise NotImplementedError("lab has no sparse tensors")
    if not isinstance(source, Tensor):
        source = torch.tensor(source, dtype=options.get("dtype"), device="cpu")
    target = torch.empty_like(
        host_alias(source) if on_lab(source) else source,
        dtype=options.get("dtype"),
        memory_format=options.get("memory_format"),
    )
    if device is None or device.type == "lab":
        target = adopt(target)
    elif device.type != "cpu":
        raise NotImplementedError(f"lab cannot copy to {device}; go through the host")
    elif non_blocking or options.get("pin_memory"):
        pin(target)
    copy(target, source, "compute", non_blocking)
    return target


def pin_memory(tensor: Tensor, device: object = None) -> Tensor:
    return pin(tensor.clone())
