"""One rank that stands for all. Its collectives take their modelled time, but have nobody to talk to.

The hosts' messages to each other start as copies of this rank's own, and stay so. All ranks therefore agree,
and each sends this rank as many tokens as this rank sends to itself.
"""

from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from zmoe_lab.device.collectives import Collective
from zmoe_lab.device.dry.hollow import forget_values
from zmoe_lab.device.dry.host import DryHost
from zmoe_lab.device.lab import host
from zmoe_lab.device.lab.accelerator import LabAccelerator
from zmoe_lab.device.lab.distributed import backend
from zmoe_lab.device.lab.memory import host_alias
from zmoe_lab.device.profiles import Lab

_c10d: Any = torch._C._distributed_c10d


class DryAccelerator(LabAccelerator):
    backend, host_backend = "dry", "dry_host"

    def __init__(self, ranks: int, skew: float) -> None:
        """`lab` must be registered. From here on this process computes nothing on it."""
        super().__init__()
        self.configure(Lab("a100"))
        self.host = host.current = DryHost(skew)
        self._alone = dist.ProcessGroup(dist.HashStore(), 0, 1)
        dist.Backend.register_backend(self.backend, _unconnected, devices=["lab"])
        dist.Backend.register_backend(self.host_backend, _unconnected, devices=["cpu"])
        dist.init_process_group(self.backend, store=dist.HashStore(), rank=0, world_size=ranks)

    def run_collective(self, call: Collective) -> Any:
        call = replace(call, method=_ended)
        if not self.owns(call):
            return backend.run_on_host(call, carrier=self._alone)
        for output in call.operands()[1]:
            if output.is_floating_point() and call.op != "broadcast":
                forget_values(host_alias(output))
        return backend.run_on_device(call, carrier=self._alone)


def _unconnected(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    return _c10d.FakeProcessGroup._create_internal(rank, size)


def _ended(*_: object, **__: object) -> dist.Work:
    future: torch.futures.Future[list[object]] = torch.futures.Future()
    future.set_result([])
    return _c10d._create_work_from_future(future)
