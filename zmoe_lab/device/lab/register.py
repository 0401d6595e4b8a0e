"""Makes `lab` a device of torch. All that changes torch itself is here, since its API is experimental."""

import io
import warnings
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from zmoe_lab.device.lab import (
    autocast,
    backend,
    batch_norm,
    composites,
    copies,
    from_cpp,
    guard,
    hub_kernels,
    memory,
    operators,
    standins,
)
from zmoe_lab.device.lab.accelerator import LabAccelerator
from zmoe_lab.device.lab.module import LabModule

OLDEST_TORCH = "2.13"
_REMEDY = 'Pass device="cpu", or install a torch from 2.13 to 2.16. Tracing your own job does not need lab.'

# These only change sizes and strides.
VIEWS = {
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("set_.source_Tensor", "set_.source_Storage", "set_.source_Storage_storage_offset"),
}
# torch would build these from several operators. A GPU runs them as one kernel, and it is quicker here too.
FUSED = ("clone", "embedding")
# What `torch.accelerator` would ask an allocator in C++ for.
SHARED_WITH_ACCELERATOR = (
    *("synchronize", "empty_cache", "reset_peak_memory_stats"),
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
)

_alive: list[object] = []  # torch undoes a registration when its object is freed, so keep them all


@cache
def host_operators() -> list[str]:
    """The operators whose host kernels `lab` borrows. torch builds all others from these."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return [
        name.removeprefix("aten::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
        and (has_kernel(name, "CPU") or _is_fused(name.removeprefix("aten::")))
        and name != "aten::_fused_sdp_choice"
    ]


def _is_fused(name: str) -> bool:
    return name in FUSED or (name.startswith("_foreach_") and not name.endswith("out"))


def register() -> LabAccelerator:
    """This cannot be undone, and it makes `lab` the process's accelerator in place of CUDA."""
    if torch.__version__ < OLDEST_TORCH:  # the self-test does not cover all that older releases lack
        raise RuntimeError(f"lab does not work with torch {torch.__version__}, which is too old. {_REMEDY}")
    if _alive:
        raise RuntimeError("lab failed to start in this process earlier; restart it")
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone":
        raise RuntimeError(f'torch has one slot for a custom device, and {taken!r} has it; use device="cpu"')
    try:
        _register_device()
        _register_kernels()
        _register_backend()
        _patch_python()
        accelerator = LabAccelerator()
        with accelerator.unobserved(), torch.inference_mode(False), torch.enable_grad():
            _self_test()
    except Exception as error:
        raise RuntimeError(
            f"lab does not work with torch {torch.__version__} ({error}). {_REMEDY}"
        ) from error
    return accelerator


def _register_device() -> None:
    device_guard = type("Guard", (torch._C._acc.DeviceGuard,), {"type_": property(guard.enter)})()
    _alive.append(device_guard)
    setup = torch.utils.backend_registration._setup_privateuseone_for_python_backend
    setup("lab", LabModule(), device_guard=device_guard)
    torch.serialization.register_package(1, standins.tag, standins.restore)


def _register_backend() -> None:
    dist.Backend.register_backend("lab", backend.create_backend, devices=["lab"])
    # gloo groups, those made already too, take device tensors as well as the host's, as they do on CUDA.
    dist.Backend.backend_capability["gloo"].append("lab")
    for group in dist.distributed_c10d._world.pg_map:
        if dist.get_backend(group) == "gloo":
            gloo = group._get_backend(torch.device("cpu"))
            group._register_backend(torch.device("lab"), dist.ProcessGroup.BackendType.GLOO, gloo)
    # It warns that a rank may pick the wrong one of several GPUs.
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")


def _register_kernels() -> None:
    aten, c10d, everything = (torch.library.Library(name, "IMPL") for name in ("aten", "c10d", "_"))
    _alive.extend((aten, c10d, everything))
    kernels: dict[str, Any] = {
        name: partial(operators.run_view if name in VIEWS else operators.run, name)
        for name in host_operators()
    }
    kernels |= composites.KERNELS | batch_norm.KERNELS | composites.DIFFERENTIABLE
    kernels |= {"_copy_from": copies.copy_from, "_to_copy": copies.to_copy}
    for key, table in {
        "PrivateUse1": kernels,
        "AutogradPrivateUse1": composites.DIFFERENTIABLE,
        "AutocastPrivateUse1": autocast.KERNELS,
        "CPU": {"_pin_memory": copies.pin_memory, "is_pinned": memory.is_pinned},
        "Conjugate": {"_copy_from": torch.library.fallthrough_kernel},
        "Negative": {"_copy_from": torch.library.fallthrough_kernel},
    }.items():
        for name, kernel in table.items():
            aten.impl(name, kernel, key)
    with warnings.catch_warnings(action="ignore"):  # that these replace torch's own
        for name, kernel in from_cpp.KERNELS.items():
            c10d.impl(name, kernel, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for key in ("SparsePrivateUse1", "SparseCsrPrivateUse1"):
        everything.fallback(composites.refuse_sparse, key)


def _patch_python() -> None:
    autograd: Any = torch.autograd
    backward = guard.guarded_backward(autograd._engine_run_backward)
    autograd._engine_run_backward = autograd.graph._engine_run_backward = backward
    for name, method in standins.STORAGE_METHODS.items():
        setattr(torch.UntypedStorage, name, method)
    torch.Generator = standins.Generator  # type: ignore[misc]
    torch.nn.Module.to = hub_kernels.to  # type: ignore[method-assign, assignment]
    torch.serialization._maybe_decode_ascii = standins.decode_tag  # type: ignore[assignment]
    for name in SHARED_WITH_ACCELERATOR:
        setattr(torch.accelerator, name, getattr(LabModule(), name))


def _self_test() -> None:
    """Try each thing that rests on torch's internals, so that a change in them stops us here."""
    host = torch.arange(6.0, device="cpu")
    there = memory.relabel(host, memory.DL_LAB)
    if there.device != torch.device("lab", 0) or there.data_ptr() != host.data_ptr():
        raise RuntimeError("host memory cannot be relabelled")
    leaf = host.to("lab").requires_grad_()
    square = leaf * leaf
    square[1:].sum().backward()
    if leaf.grad is None or leaf.grad.tolist() != [0, 2, 4, 6, 8, 10]:
        raise RuntimeError("a gradient came out wrong")
    storage = square.untyped_storage()
    storage.resize_(0).resize_(square.nbytes)
    if square.detach().fill_(1).sum().item() != 6 or storage.nbytes() != square.nbytes:
        raise RuntimeError("a storage cannot be resized")
    torch.save(leaf, file := io.BytesIO())
    if not torch.load(io.BytesIO(file.getvalue())).equal(leaf):
        raise RuntimeError("a tensor cannot be saved and loaded")
