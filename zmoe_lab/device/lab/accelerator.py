"""`lab` as the engine sees it."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zmoe_lab.device.base import Accelerator, Marker
from zmoe_lab.device.collectives import Collective
from zmoe_lab.device.lab import host, hub_kernels, watched
from zmoe_lab.device.lab.distributed import backend, flights
from zmoe_lab.device.lab.identity import identity
from zmoe_lab.device.lab.kernels import copies
from zmoe_lab.device.lab.machine import machine
from zmoe_lab.device.lab.memory import account, on_lab, pin
from zmoe_lab.device.lab.races import HOST, races
from zmoe_lab.device.observer import observer
from zmoe_lab.device.profiles import Lab, Profile


class LabAccelerator(Accelerator):
    name = "lab"
    backend = "lab"
    clock = "modelled"

    def __init__(self) -> None:
        super().__init__()
        self.device = torch.device(identity.type, 0)
        self.configure(Lab())

    def configure(self, options: Lab) -> None:
        """Tensors, subscriptions and the time carry over."""
        self.options = options
        machine.profile, machine.strict = options.hardware, options.strict
        account.capacity = options.capacity
        if not options.strict:
            races.settle_all()
            watched.release_finished()

    @property
    def profile(self) -> Profile:
        return machine.profile

    def prepare(self, model: nn.Module) -> None:
        hub_kernels.switch_off(model)

    def host_empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        return pin(host.current.empty(numel, dtype))

    def copy_async(self, target: Tensor, source: Tensor) -> Marker:
        if not (on_lab(target) or on_lab(source)):
            self.check_host_access([source], write=False)
            self.check_host_access([target], write=True)
            return super().copy_async(target, source)
        with torch.no_grad():
            marker = copies.copy(target, source, non_blocking=True, side_stream="copy")
        if on_lab(target):
            torch.autograd.graph.increment_version(target)  # as `copy_` does, for autograd's checks
        return marker

    def after_copies(self) -> AbstractContextManager[object]:
        return identity.on_stream("copy")

    def check_host_access(self, tensors: Iterable[Tensor], write: bool) -> None:
        if machine.checking:
            with torch._C.DisableTorchFunctionSubclass():
                races.check("the host", HOST, () if write else tensors, tensors if write else ())

    def synchronize(self) -> None:
        flights.synchronize()

    def now_us(self) -> float:
        return machine.clock.now_us

    def stream_us(self) -> float:
        return max(machine.clock.now_us, machine.clock.end_us(identity.current_stream()))

    def origin_us(self) -> float:
        is_alone = not dist.is_initialized() or dist.get_world_size() == 1
        return machine.clock.now_us if is_alone else machine.common_us

    def idle_us(self) -> float:
        return max(machine.clock.now_us, machine.clock.end_us())

    def resume_at(self, time_us: float) -> None:
        machine.clock.wait_until(time_us)
        machine.common_us = max(machine.common_us, time_us)

    def allocated_bytes(self) -> int:
        return account.live

    def take_peak_bytes(self) -> int:
        peak, account.recent_peak = account.recent_peak, account.live
        return peak

    @contextmanager
    def host_work(self, name: str, nbytes: int) -> Iterator[None]:
        with super().host_work(name, nbytes):
            yield
            if not observer.hidden:
                machine.clock.spend(machine.profile.host_time(nbytes))

    def owns(self, call: Collective) -> bool:
        """Whether the call involves the device, even if another one is selected just now."""
        reads, writes = call.operands()
        return any(map(on_lab, reads + writes)) or backend.is_device_group(call.group)

    def run_collective(self, call: Collective) -> Any:
        return backend.run_on_device(call) if self.owns(call) else backend.run_on_host(call)
