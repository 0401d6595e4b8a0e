"""What the virtual accelerator is called in this process: `lab`, or `cuda` if it poses as a GPU."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch

DEFAULT_STREAM = "compute"


@dataclass(slots=True)
class Identity:
    """`lab` is one device with one stream for kernels. Virtual CUDA changes every field as it registers."""

    type: str = "lab"
    dlpack_type: int = 12  # DLPack's "extension device", which torch reads as PrivateUse1
    device_count: int = 1
    current_index: Callable[[], int] = lambda: 0
    current_stream: Callable[[], str] = lambda: DEFAULT_STREAM
    drawing: Callable[[], AbstractContextManager[None]] = nullcontext  # around an operator that is random

    @property
    def is_cuda(self) -> bool:
        return self.type == "cuda"

    @property
    def name(self) -> str:
        """For messages."""
        return "virtual CUDA" if self.is_cuda else "lab"

    @contextmanager
    def on_stream(self, name: str) -> Iterator[None]:
        before, self.current_stream = self.current_stream, lambda: name
        try:
            yield
        finally:
            self.current_stream = before

    def gpu_of(self, index: int) -> int:
        """Which of the host's GPUs that is. A script may show each rank only its own, as `cuda:0`."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        return int(visible[index]) if index < len(visible) and visible[index].isdecimal() else index

    def index_of(self, device: torch.device | None) -> int:
        """Which of the devices is meant. With no index, it is the current one."""
        if device is None or device.index is None:
            return self.current_index()
        if not self.is_cuda:
            return 0
        if device.index >= self.device_count:
            raise RuntimeError(
                f"CUDA error: invalid device ordinal. There is no {device}, since this job has one virtual "
                f"GPU for each of its {self.device_count} rank(s)"
            )
        return device.index


identity = Identity()
