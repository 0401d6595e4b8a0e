"""The backend "nccl". gloo moves the bytes, and `lab`'s `backend` applies NCCL's rules."""

from types import SimpleNamespace
from typing import Any, ClassVar

import torch.distributed as dist

from zmoe_lab.device.lab.distributed import flights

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
        self._kept.append(self)

    def perform_nocolor_split(self, device: object) -> None:
        """A rank that stays out of a new group tells NCCL so. gloo need not know."""


class Coalesced(dist.Work):
    """What ends a batch of collectives. NCCL launches them together, and gloo has taken them one by one."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self._group = group

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        flights.hold_for_group(self._group)
        return True
