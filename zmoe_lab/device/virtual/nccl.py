"""The backend "nccl". gloo moves the bytes, and `lab`'s `backend` applies NCCL's rules."""

from datetime import timedelta
from types import SimpleNamespace
from typing import Any, ClassVar

import torch.distributed as dist

from zmoe_lab.device.lab.distributed import flights
from zmoe_lab.device.lab.identity import identity
from zmoe_lab.device.lab.machine import machine

VERSION = (2, 28, 9)  # libraries compare it with the releases that brought the features they need


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    class Options(SimpleNamespace):
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            super().__init__(is_high_priority_stream=is_high_priority_stream, config=SimpleNamespace())
            self._timeout = dist.distributed_c10d.default_pg_timeout

    # C++ keeps only the gloo part of a group, so Python would forget this class.
    _kept: ClassVar[list[Any]] = []

    def __init__(self, store: dist.Store, rank: int, size: int, options: Options) -> None:
        super().__init__(store, rank, size, options._timeout)
        groups = dist.distributed_c10d._world.pg_map  # those that have not been destroyed
        in_use = [group._get_backend(kind) for group in groups for kind in group._device_types]
        self._kept[:] = [*(one for one in self._kept if one in in_use), self]

    def perform_nocolor_split(self, device: object) -> None:
        """A rank that stays out of a new group tells NCCL so. gloo need not know."""


class Coalesced(dist.Work):
    """A batch of collectives. NCCL launches them together, and gloo has taken them one by one."""

    def __init__(self, batch: list[flights.Flight]) -> None:
        super().__init__()
        self._batch = batch

    def wait(self, timeout: timedelta = flights.NO_TIMEOUT) -> bool:
        for flight in self._batch:
            machine.hold(identity.current_stream(), flight.finish(timeout))
        return True


_before_batch: list[flights.Flight] = []


def start_coalescing(group: dist.ProcessGroup, device: object) -> None:
    _before_batch[:] = flights.in_flight


def end_coalescing(group: dist.ProcessGroup, device: object) -> Coalesced:
    batch = [flight for flight in flights.in_flight if flight not in _before_batch]
    _before_batch.clear()
    return Coalesced(batch)
