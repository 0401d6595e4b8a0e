"""A script's own profilers. They keep working, but there is no GPU for them to measure."""

import warnings
from collections.abc import Callable
from typing import Any

from torch.autograd import ProfilerState


class NoProfiler:
    """Stands for NVTX and the CUDA runtime, whose marks and switches only NVIDIA's profilers read."""

    class cudaError:
        success = 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("range", "deviceRange", "mark", "cudaProfiler")):
            return lambda *args: 0
        raise AttributeError(f"virtual CUDA does not have {name} of the CUDA runtime")


def host_only(initialize: Callable[..., None]) -> Callable[..., None]:
    """Wraps `__init__` of autograd's profiler, on which `torch.profiler` is built."""

    def initialize_for_host(profile: Any, *args: Any, **kwargs: Any) -> None:
        initialize(profile, *args, **kwargs)
        if getattr(profile, "use_device", None) == "cuda":
            profile.profiler_kind, profile.use_device = ProfilerState.KINETO, None
            _warn("torch.profiler records only the host's work")

    return initialize_for_host


def record_memory_history(enabled: Any = "all", *args: Any, **kwargs: Any) -> None:
    if enabled:
        _warn("there is no caching allocator, so a memory snapshot is empty")


def memory_snapshot(*args: Any, **kwargs: Any) -> dict[str, list[object]]:
    return {"segments": [], "device_traces": []}


def _warn(text: str) -> None:
    warnings.warn(f"On virtual CUDA, {text}. The trace has the modelled device.", stacklevel=3)
