"""`lab`, CUDA and the CPU behind one small interface.

`base` is the interface and the CPU, `cuda` a GPU, and `lab/` the virtual accelerator, whose modelled time
comes from `clock` and `profiles`. `collectives` and `observer` tell listeners what this process does.
"""

import os
from typing import Any

import torch

from zmoe_lab.device.base import Accelerator, Marker
from zmoe_lab.device.collectives import Collective, watch
from zmoe_lab.device.cuda import CudaAccelerator, can_serve
from zmoe_lab.device.pickling import reduce_on_host
from zmoe_lab.device.profiles import PROFILES, Lab, Profile
from zmoe_lab.device.writes import count_collective

__all__ = [
    "PROFILES",
    "Accelerator",
    "Collective",
    "Lab",
    "Marker",
    "Profile",
    "current",
    "reduce_on_host",
    "resolve",
    "run_collective",
    "select",
    "warm_up",
    "watching",
]

_made: dict[str, Any] = {}  # one accelerator of each kind
_selected: Accelerator | None = None


def resolve(device: object, local_ranks: int | None = None) -> str:
    """The kind of device that `select` would take: "cpu", "lab" or "cuda". It changes nothing."""
    if isinstance(device, Lab):
        return "lab"
    if device is None or device == "auto":
        local_ranks = local_ranks or int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return "cuda" if "lab" not in _made and can_serve(local_ranks) else "lab"
    kind, colon, index = str(device).partition(":")
    if kind not in ("cpu", "lab", "cuda") or (colon and not index.isdigit()):
        raise ValueError(f'unknown device {device!r}; choose "auto", "lab", "cpu", "cuda" or a Lab(...)')
    return kind


def select(device: object = None) -> Accelerator:
    """Make `device` this process's accelerator. None keeps the current one, or else means "auto"."""
    global _selected
    if device is None and _selected is not None:
        return _selected
    kind = resolve(device)
    if kind == "cuda" and "lab" in _made:
        raise RuntimeError("lab has displaced CUDA in this process; restart it to use the GPU")
    accelerator = _accelerator(kind)
    if isinstance(device, Lab):
        accelerator.configure(device)
    elif kind == "cuda":
        index = str(device).partition(":")[2]
        accelerator.use(int(index) if index else None)
    _selected = accelerator
    return accelerator


def watching(device: torch.device) -> Accelerator:
    """An accelerator for tracing another framework's work on `device`. Unlike `select`, it moves nothing."""
    accelerator = _accelerator(device.type if device.type in ("cuda", "lab") else "cpu")
    if device.type == "cuda":
        accelerator = CudaAccelerator()
        accelerator.device = device
    return accelerator


def current() -> Accelerator:
    """The accelerator selected last; the CPU if none was."""
    return _selected or _accelerator("cpu")


def warm_up() -> None:
    """Do the part of registering `lab` that changes nothing, so that forked processes inherit it."""
    from zmoe_lab.device.lab.register import host_operators

    host_operators()


def _accelerator(kind: str) -> Any:
    if kind not in _made:
        if kind == "lab":
            from zmoe_lab.device.lab.register import register

            _made[kind] = register()
        else:
            _made[kind] = CudaAccelerator() if kind == "cuda" else Accelerator()
        watch(run_collective)
    return _made[kind]


def run_collective(call: Collective) -> Any:
    """Start a collective on the device that it belongs to, and tell the listeners."""
    for output in call.operands()[1]:
        count_collective(output)
    lab = _made.get("lab")
    return (lab if lab is not None and lab.owns(call) else current()).run_collective(call)
