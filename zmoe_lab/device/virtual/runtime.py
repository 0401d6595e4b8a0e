"""The functions that a CUDA build of torch has in `torch._C`. The Python of `torch.cuda` calls them."""

import uuid
import warnings
from collections import defaultdict
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zmoe_lab.device.lab import guard
from zmoe_lab.device.lab.distributed import flights
from zmoe_lab.device.lab.identity import identity
from zmoe_lab.device.lab.machine import machine
from zmoe_lab.device.lab.memory import account
from zmoe_lab.device.observer import call_site
from zmoe_lab.device.virtual import streams
from zmoe_lab.device.virtual.compiled import refuse

_lib = guard.compiled.lib
_SM_CLOCK_MHZ, _BUS_BITS = 1500, 5120
# What `memory_stats` counts. There is no caching allocator, so only the bytes are ever other than 0.
_BYTES = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
_COUNTS = ("allocation", "segment", "active", "inactive_split", "inactive_split_bytes")


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    major: int
    minor: int
    total_memory: int
    uuid: uuid.UUID
    memory_clock_rate: int  # in kHz, like `clock_rate`
    memory_bus_width: int = _BUS_BITS
    clock_rate: int = 1000 * _SM_CLOCK_MHZ
    shared_memory_per_block: int = 48 << 10
    shared_memory_per_multiprocessor: int = 164 << 10
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    L2_cache_size: int = 40 << 20
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    gcnArchName: str = ""


def total_memory() -> int:
    return int(account.capacity or machine.profile.memory_gb * 2**30)


def properties(index: int) -> DeviceProperties:
    major, minor = divmod(round(10 * machine.profile.compute_capability), 10)
    name = f"Virtual GPU ({machine.profile.name})"
    memory_khz = round(machine.profile.memory_gbps * 1e6 / (2 * _BUS_BITS / 8))  # two transfers in each cycle
    return DeviceProperties(name, major, minor, total_memory(), uuid.UUID(int=index), memory_khz)


def memory_info(device: object = None) -> tuple[int, int]:
    return total_memory() - account.live, total_memory()


def memory_stats(index: int) -> dict[str, Any]:
    def figures(current: int = 0, peak: int = 0) -> dict[str, int]:
        return {"current": current, "peak": peak, "allocated": 0, "freed": 0}

    stats: dict[str, Any] = defaultdict(int, num_alloc_retries=0, num_ooms=0, max_split_size=-1)
    for name in (*_BYTES, *_COUNTS):
        whole = figures(account.live, account.peak) if name in _BYTES else figures()
        stats[name] = {"all": whole, "large_pool": whole, "small_pool": figures()}
    return stats | {"oversize_allocations": figures(), "oversize_segments": figures()}


def reset_peak(index: int) -> None:
    account.peak = account.live


def set_memory_fraction(fraction: float, index: int) -> None:
    account.quota = fraction * total_memory()


def exchange_device(index: int) -> int:
    """Make a device the current one, and return the one that was. A negative index changes nothing."""
    if index < 0:
        return -1
    return _lib.zmoe_exchange_index(guard.compiled.ffi.NULL, identity.index_of(torch.device("cuda", index)))


def _set_device(index: int) -> None:
    torch.cuda.init()
    exchange_device(index)


def is_initialized() -> bool:
    """Whether the GPU has been chosen or used. If not, a `DeviceMesh` chooses this rank's own."""
    return torch.cuda._initialized or account.peak > 0


class SyncDebugMode:
    """`torch.cuda.set_sync_debug_mode`: 1 warns of each wait, and 2 makes it an error."""

    level = 0

    def set(self, level: int) -> None:
        self.level, machine.on_wait = level, self._complain if level else None

    def _complain(self, op: str) -> None:
        if op in ("synchronize", "event synchronize"):  # torch does not count these either
            return
        if self.level > 1:
            raise RuntimeError("called a synchronizing CUDA operation")
        path, _, line = call_site().rpartition(":")
        warnings.warn_explicit("called a synchronizing CUDA operation", UserWarning, path, int(line or 0))


def _sleep(cycles: int) -> None:
    machine.enqueue(identity.current_stream(), cycles / _SM_CLOCK_MHZ)


def _scatter(tensor: Tensor, devices: list[int], *_: object) -> list[Tensor]:
    """`nn.DataParallel` comes here even with one GPU."""
    _refuse_several(devices)
    return [tensor.to(devices[0], non_blocking=True)]


def _gather(tensors: list[Tensor], dim: int, index: int) -> Tensor:
    _refuse_several(tensors)
    return tensors[0].to("cpu" if index < 0 else index, copy=True)


def _refuse_several(parts: Sized) -> None:
    if len(parts) > 1:
        refuse("nn.DataParallel on several devices", "Use one rank, or DistributedDataParallel")


def nothing(*args: Any, **kwargs: Any) -> None:
    pass


_sync_debug = SyncDebugMode()

FUNCTIONS: dict[str, Any] = {
    "_cuda_getDeviceCount": lambda: identity.device_count,
    "_cuda_getDevice": _lib.zmoe_current_index,
    "_cuda_setDevice": _set_device,
    "_cuda_hasPrimaryContext": lambda index: True,
    "_cuda_canDeviceAccessPeer": lambda index, peer: index != peer,
    "_cuda_getArchFlags": lambda: None,
    "_cuda_getCurrentStream": lambda index: streams.describe(_lib.zmoe_current_stream(), index),
    "_cuda_getDefaultStream": lambda index: streams.describe(0, index),
    "_cuda_getCurrentRawStream": lambda index: _lib.zmoe_current_stream(),
    "_cuda_setStream": streams.set_current,
    "_cuda_synchronize": flights.synchronize,
    "_cuda_sleep": _sleep,
    "_scatter": _scatter,
    "_gather": _gather,
    "_cuda_memoryStats": memory_stats,
    "_cuda_resetPeakMemoryStats": reset_peak,
    "_cuda_setMemoryFraction": set_memory_fraction,
    "_cuda_getAllocatorBackend": lambda: "native",
    "_cuda_set_sync_debug_mode": _sync_debug.set,
    "_cuda_get_sync_debug_mode": lambda: _sync_debug.level,
    **dict.fromkeys(
        (
            *("_cuda_init", "_cuda_emptyCache", "_cuda_ipc_collect", "_cuda_clearCublasWorkspaces"),
            *("_cuda_resetAccumulatedMemoryStats", "_host_emptyCache", "_accelerator_emptyHostCache"),
        ),
        nothing,
    ),
}
