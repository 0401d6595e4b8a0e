"""Makes `lab` torch's CUDA device. All that this changes in torch, beyond what `lab` does, is here."""

import logging
import os
import warnings
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist

from zmoe_lab.device.lab import guard, register
from zmoe_lab.device.lab.identity import identity
from zmoe_lab.device.virtual import compiled, deepspeed, kernels, nccl, runtime, streams, tools
from zmoe_lab.device.virtual.accelerator import VirtualCuda
from zmoe_lab.device.virtual.generator import generator
from zmoe_lab.device.virtual.imports import AfterImport

DLPACK_CUDA = 2
CUDA_RELEASE = "12.8"  # libraries compare it with the releases that brought the features they need


def register_virtual_cuda() -> VirtualCuda:
    """This cannot be undone. The process gets as many GPUs as the job has ranks on this host."""
    register.start_safely("Virtual CUDA", _install, _self_test, 'Pass device="cpu", or install torch 2.13.')
    accelerator = VirtualCuda()
    _keep_off_compiled_code(accelerator)
    return accelerator


def _install() -> None:
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # it was about the machine's own GPUs
    identity.type, identity.dlpack_type = "cuda", DLPACK_CUDA
    identity.device_count = min(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 127)  # torch's index is one byte
    identity.current_index = guard.compiled.lib.zmoe_current_index
    identity.current_stream, identity.drawing = streams.current_name, generator.drawing
    guard.install_guard(guard.CUDA, identity.device_count)
    guard.install_cuda_hooks()
    _fill_torch_cuda()
    _fill_torch_accelerator()
    register.register_kernels("CUDA", kernels.KERNELS, missing=compiled.refuse_operator)
    register.patch_python()
    _add_nccl()
    _quieten_profilers()


def _replace(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _fill_torch_cuda() -> None:
    _replace(torch._C, **runtime.FUNCTIONS)
    _replace(
        torch.cuda,
        _queued_calls=[],  # checks of the GPU's architecture
        _lazy_seed_tracker=type(torch.cuda._lazy_seed_tracker)(),
        _exchange_device=runtime.exchange_device,
        _maybe_exchange_device=runtime.exchange_device,
        _get_device_properties=runtime.properties,
        _cudart=tools.NoProfiler(),
        is_available=lambda: True,
        device_count=lambda: identity.device_count,  # the real one would ask the driver
        default_generators=(generator,) * identity.device_count,
    )
    for module in (torch, torch.cuda, torch.cuda.streams):
        _replace(module, Stream=streams.VirtualStream, Event=streams.VirtualEvent)
    for module in (torch.cuda, torch.cuda.memory):
        _replace(module, mem_get_info=runtime.memory_info, is_initialized=runtime.is_initialized)
    # torch would put a seed off until CUDA starts, but it must keep its order with the host's seeds.
    _replace(torch.cuda.random, _lazy_call=lambda call, **_: call())
    for name, dtype in kernels.TENSOR_TYPES.items():
        kind = kernels.TensorType(f"torch.cuda.{name}Tensor", (), {"dtype": dtype})
        setattr(torch.cuda, f"{name}Tensor", kind)
    _replace(torch, set_default_tensor_type=kernels.with_cuda_types(torch.set_default_tensor_type))
    _replace(torch.cuda.graphs, _cuda_isCurrentStreamCapturing=lambda: False)
    _replace(torch.version, cuda=CUDA_RELEASE)
    _replace(torch.backends.cuda, is_built=lambda: True)
    # torch takes a CUDA build for one that has cuDNN and Triton, and would say so at every turn.
    warnings.filterwarnings("ignore", "PyTorch was compiled without cuDNN")
    logging.getLogger("torch.utils.flop_counter").addFilter(lambda record: "triton" not in str(record.msg))
    seed_all = torch.random._manual_seed_impl

    def manual_seed(*args: Any, **kwargs: Any) -> Any:
        seeded = seed_all(*args, **kwargs)
        generator.follow_host()
        return seeded

    _replace(torch.random, _manual_seed_impl=manual_seed)


def _fill_torch_accelerator() -> None:
    """`torch.accelerator` would ask C++ for these, which knows nothing of our streams and memory."""
    names = (*register.SHARED_WITH_ACCELERATOR, "current_stream", "set_stream", "memory_stats")
    _replace(torch.accelerator, **{name: getattr(torch.cuda, name) for name in names})
    _replace(torch.accelerator, get_memory_info=runtime.memory_info)


def _add_nccl() -> None:
    c10d = dist.distributed_c10d
    _replace(dist, ProcessGroupNCCL=nccl.ProcessGroupNCCL)
    _replace(
        c10d,
        ProcessGroupNCCL=nccl.ProcessGroupNCCL,
        _NCCL_AVAILABLE=True,
        default_pg_nccl_timeout=c10d.default_pg_timeout,
    )
    _replace(dist.ProcessGroup, _start_coalescing=nccl.start_coalescing, _end_coalescing=nccl.end_coalescing)
    _replace(torch.cuda.nccl, version=lambda: nccl.VERSION)
    ddp = torch.nn.parallel.DistributedDataParallel
    _replace(ddp, __init__=wraps(ddp.__init__)(streams.in_order_with_default_stream(ddp.__init__)))
    # DDP times its steps with CUDA's events, in C++, for a log that training never reads.
    _replace(dist.Logger, set_runtime_stats_and_log=lambda logger: None)


def _quieten_profilers() -> None:
    profiler = torch.autograd.profiler
    _replace(profiler.profile, __init__=tools.host_only(profiler.profile.__init__))
    _replace(profiler.emit_nvtx, __enter__=runtime.nothing, __exit__=runtime.nothing)
    _replace(torch.cuda.nvtx, _nvtx=tools.NoProfiler())
    _replace(
        torch.cuda.memory, _record_memory_history=tools.record_memory_history, _snapshot=tools.memory_snapshot
    )


def _keep_off_compiled_code(accelerator: VirtualCuda) -> None:
    _replace(torch, compile=wraps(torch.compile)(compiled.eager(torch.compile)))
    os.environ["USE_HUB_KERNELS"] = "NO"  # or transformers would swap compiled kernels into its models
    _replace(torch.compiler, cudagraph_mark_step_begin=runtime.nothing)
    _replace(torch.cuda.CUDAGraph, __new__=compiled.refuse_graphs)
    _replace(torch.cuda, graph_pool_handle=compiled.refuse_graphs)
    adapters: dict[str, Any] = {
        "triton.runtime.jit": compiled.refuse_triton_kernels,
        "torch.utils.cpp_extension": compiled.refuse_cuda_sources,
        **dict.fromkeys(deepspeed.BUILDER_MODULES, partial(deepspeed.replace_builders, accelerator)),
    }
    AfterImport(adapters).install()


def _self_test() -> None:
    register.self_test()
    if [torch.empty(1, device="cpu", pin_memory=pin).is_pinned() for pin in (True, False)] != [True, False]:
        raise RuntimeError("pinned memory is not told from pageable memory")
    side, seen = torch.cuda.Stream(), []
    leaf = torch.ones(1, device="cuda", requires_grad=True)
    with torch.cuda.stream(side):
        double = leaf * 2
    double.register_hook(lambda gradient: seen.append(torch.cuda.current_stream()))
    with warnings.catch_warnings(action="ignore"):
        double.sum().backward()
    if seen != [side] or torch.cuda.current_stream() != torch.cuda.default_stream():
        raise RuntimeError("backward does not run on the stream of its forward")
    if torch.cuda.memory_allocated() or torch.accelerator.current_accelerator() != torch.device("cuda"):
        raise RuntimeError("torch.cuda does not reach the virtual device")
