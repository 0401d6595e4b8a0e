"""Calls to the C code in csrc/, and the same arithmetic in torch for an install with no compiler.

C trusts the addresses that it gets, so every tensor passes `check` first.
"""

import functools
import warnings
from collections.abc import Iterable, Sequence
from importlib import import_module
from itertools import count, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # in the order of C's zl_dtype
FALLBACK = "torch"

try:
    _native = import_module("zmoe_lab.optim._native")
except ImportError as error:
    _why_not_native = str(error)
    AVAILABLE = [FALLBACK]
else:
    ffi, lib = _native.ffi, _native.lib
    # The kernels that this CPU can run, fastest first.
    AVAILABLE = [ffi.string(name).decode() for name in takewhile(bool, map(lib.zl_kernel_name, count()))]
    AVAILABLE.append(FALLBACK)


class Constants(NamedTuple):
    """One step's constants. csrc/cpu_adam.h explains each."""

    grad_scale: float
    l2: float
    shrink: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    step_size: float
    rms_scale: float
    eps: float


class Task(NamedTuple):
    """One tensor's update."""

    constants: Constants
    weight: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    max_exp_avg_sq: Tensor | None
    grad: Tensor
    copy: Tensor | None


@functools.cache  # so that the warning comes once
def fastest() -> str:
    if AVAILABLE[0] == FALLBACK:
        warnings.warn(
            f"CPUAdam's C code is not built ({_why_not_native}), so it uses torch operations: the same "
            "training, but slower. To build it, install a C compiler (gcc or clang) and reinstall zmoe-lab.",
            RuntimeWarning,
            stacklevel=3,
        )
    return AVAILABLE[0]


def check(tensor: Tensor, what: str, dtypes: tuple[torch.dtype, ...], numel: int | None = None) -> None:
    """Raises unless `tensor` is dense, contiguous, in host memory and of one of `dtypes`."""
    if tensor.dtype not in dtypes:
        raise TypeError(f"{what} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if not tensor.is_cpu:
        raise ValueError(f"{what} must be on the CPU, not on {tensor.device}")
    if tensor.layout is not torch.strided:
        raise ValueError(f"{what} must be dense, not {tensor.layout}")
    if not tensor.is_contiguous() or tensor.is_neg():
        raise ValueError(f"{what} must be contiguous; pass a copy made by .contiguous() or .clone()")
    length = tensor.numel()
    if numel is not None and length != numel:
        raise ValueError(f"{what} has {length} elements, but its parameter has {numel}")
    if length and not tensor.data_ptr():
        raise ValueError(f"{what} has no memory of its own: it was freed, or it only wraps other tensors")


def adam(tasks: Sequence[Task], kernel: str) -> None:
    """Updates every task's checked tensors."""
    _adam_in_fp32([task for task in tasks if task.weight.dtype == torch.float32], kernel)
    for task in tasks:
        if task.weight.dtype != torch.float32:
            _adam_in_16_bits(task, kernel)


def _adam_in_16_bits(task: Task, kernel: str) -> None:
    """The kernels compute in fp32, so widen one parameter at a time and round the results back."""
    stored = {name: getattr(task, name) for name in ("weight", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")}
    widened = {name: tensor.float() for name, tensor in stored.items() if tensor is not None}
    _adam_in_fp32([task._replace(**widened)], kernel)
    for name, tensor in widened.items():
        if tensor is not stored[name]:
            stored[name].copy_(tensor)


def _adam_in_fp32(tasks: Sequence[Task], kernel: str) -> None:
    """All tasks go to C in one call."""
    if not tasks:
        return
    if kernel == FALLBACK:
        for task in tasks:
            _adam_in_torch(task)
        return
    # Tasks point at these, so they must live until C returns.
    constants = {c: ffi.new("zl_adam_constants *", c) for c in {task.constants for task in tasks}}
    rows = [
        (
            constants[task.constants],
            task.weight.numel(),
            _address(task.weight),
            _address(task.exp_avg),
            _address(task.exp_avg_sq),
            _address(task.max_exp_avg_sq),
            _address(task.grad),
            FLOATS.index(task.grad.dtype),
            _address(task.copy),
            0 if task.copy is None else FLOATS.index(task.copy.dtype),
        )
        for task in tasks
    ]
    if lib.zl_adam(AVAILABLE.index(kernel), torch.get_num_threads(), rows, len(rows)):
        raise MemoryError("no memory left to plan CPUAdam's step")
    # Autograd cannot see what C wrote. With the versions raised, it refuses a backward pass that needs
    # the old weights, as it does after any in-place change.
    written = [task.weight for task in tasks] + [task.copy for task in tasks if task.copy is not None]
    torch.autograd.graph.increment_version(written)


def squared_norm(tensors: Iterable[Tensor], kernel: str | None = None) -> float:
    """The sum of all squares, in one read of host tensors. It is finite exactly when every element is."""
    tensors = list(tensors)
    for tensor in tensors:
        check(tensor, "A tensor given to squared_norm", FLOATS)
    kernel = kernel or fastest()
    if kernel == FALLBACK:
        pieces = (piece for tensor in tensors for piece in tensor.detach().view(-1).split(1 << 20))
        return sum((piece.double().square().sum().item() for piece in pieces), 0.0)
    rows = [(tensor.numel(), _address(tensor), FLOATS.index(tensor.dtype)) for tensor in tensors]
    result = ffi.new("double *")
    if lib.zl_squared_norm(AVAILABLE.index(kernel), torch.get_num_threads(), rows, len(rows), result):
        raise MemoryError("no memory left to plan squared_norm")
    return result[0]


def _address(tensor: Tensor | None) -> object:
    return ffi.NULL if tensor is None else ffi.cast("void *", tensor.data_ptr())


def _adam_in_torch(task: Task) -> None:
    """csrc/kernel.h, with a pass over memory for each operation."""
    c, w = task.constants, task.weight
    m, v = task.exp_avg.view_as(w), task.exp_avg_sq.view_as(w)
    g = (task.grad.view_as(w).float() * c.grad_scale).add_(w, alpha=c.l2)
    m.lerp_(g, c.one_minus_beta1)
    v.mul_(c.beta2).addcmul_(g, g, value=c.one_minus_beta2)
    if task.max_exp_avg_sq is not None:
        v = task.max_exp_avg_sq.view_as(w).clamp_(min=v)
    rms = v.sqrt().mul_(c.rms_scale).add_(c.eps)
    w.sub_((m * c.step_size).div_(rms).add_(w, alpha=c.shrink))
    if task.copy is not None:
        task.copy.view_as(w).copy_(w)
