"""A GPU: a side stream for copies, events, pinned memory and NCCL."""

import os
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from torch import Tensor

from zmoe_lab.device.base import Accelerator, Marker


def can_serve(ranks: int) -> bool:
    """A GPU is counted even if its driver is too old for torch, and torch for Windows has no NCCL."""
    return torch.cuda.device_count() >= ranks and dist.is_nccl_available() and torch.cuda.is_available()


class CudaMarker(Marker):
    def __init__(self, event: torch.cuda.Event, device: torch.device) -> None:
        self._event = event
        self._device = device

    def wait(self) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._event)

    def synchronize(self) -> None:
        self._event.synchronize()


class CudaAccelerator(Accelerator):
    name = "cuda"
    backend = "nccl"
    _counters: dict[str, int] | None = None  # the allocator's, at the last `take_peak_bytes`

    def __init__(self) -> None:
        super().__init__()
        if not torch.cuda.is_available():
            raise RuntimeError(
                'device="cuda" needs a GPU, a recent driver and a CUDA build of torch; use "lab" or "auto"'
            )

    def use(self, index: int | None) -> None:
        """Move to GPU `index`. None means this rank's own."""
        if index is None:
            index = int(os.environ.get("LOCAL_RANK") or torch.cuda.current_device())
        if index >= torch.cuda.device_count():
            raise RuntimeError(
                f"this rank needs cuda:{index}, but sees {torch.cuda.device_count()} GPU(s); "
                'start fewer ranks, or use device="lab", or "cuda:0" if each rank sees only its own GPU'
            )
        torch.cuda.set_device(index)
        if self.device != torch.device("cuda", index):
            self.device = torch.device("cuda", index)
            self._copies = torch.cuda.Stream(self.device)

    def host_empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(numel, dtype=dtype, device="cpu", pin_memory=True)

    def copy_async(self, target: Tensor, source: Tensor) -> Marker:
        self._copies.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._copies):
            target.copy_(source, non_blocking=True)
        for tensor in (target, source):
            if tensor.is_cuda:  # or the allocator could hand its memory out again in mid-copy
                tensor.record_stream(self._copies)
        return CudaMarker(self._copies.record_event(), self.device)

    def after_copies(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._copies)  # NCCL waits for the stream that is current

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def allocated_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def take_peak_bytes(self) -> int | None:
        """None if the allocator's counters do not show it.

        The allocator keeps one peak, and resetting that would falsify the job's own `max_memory_allocated`.
        """
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        before, self._counters = self._counters, stats.get("allocated_bytes", {}).get("all")
        if not (before and (now := self._counters)):
            return None
        if now["peak"] > before["peak"]:
            return now["peak"]
        if now["freed"] == before["freed"]:  # it has only grown
            return now["current"]
        return before["current"] if now["allocated"] == before["allocated"] else None
