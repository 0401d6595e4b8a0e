"""Calls to the C code in csrc/, and the same arithmetic in torch for an install with no compiler."""

import functools
import warnings
from collections.abc import Iterable
from importlib import import_module
from itertools import count, takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zmoe_lab.optim.addresses import FLOATS, check, checked_addresses

FALLBACK = "torch"
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")  # the last one only with amsgrad
_CODES = {dtype: code for code, dtype in enumerate(FLOATS)}
# C's zl_adam_task. NumPy fills a column of these at once, where cffi would take them one by one.
_FIELDS = "constants", "count", "weight", *MOMENTS, "grad", "grad_dtype", "copy", "copy_dtype"
_TASK = np.dtype([(name, np.intc if name.endswith("dtype") else np.uintp) for name in _FIELDS], align=True)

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


class RefusedError(Exception):
    """The tensors of task number `args[0]` cannot be given to C, for the reason in `args[1]`."""


class Tasks:
    """The updates of some parameters, as lists with one entry for each. Making them checks every tensor."""

    def __init__(
        self, constants: list[Constants], which: list[int], weights: list[Tensor], grads: list[Tensor],
        copies: dict[int, Tensor], moments: list[list[Tensor]], moment_dtypes: list[torch.dtype],
    ) -> None:  # fmt: skip
        """Task i uses `constants[which[i]]`. `moments` has a list for each of `MOMENTS` that is in use."""
        self._constants, self._which = constants, which
        self._weights, self._grads, self._copies, self._moments = weights, grads, copies, moments
        self.left = dict(zip(map(id, weights), count()))  # the tasks still to run, by their weight's id
        self._for_c = np.array(constants, np.float32)  # the rows point at it
        self._rows = rows = np.zeros(len(weights), _TASK)
        rows["constants"] = self._for_c.ctypes.data + np.array(which) * self._for_c.strides[0]
        rows["count"] = numels = list(map(Tensor.numel, weights))
        self._dtypes = [weight.dtype for weight in weights]
        rows["weight"] = _addresses(weights, "the parameter", self._dtypes, numels)
        rows["grad"] = _addresses(grads, "the gradient", dtypes := [grad.dtype for grad in grads], numels)
        rows["grad_dtype"] = [_CODES[dtype] for dtype in dtypes]
        for name, tensors in zip(MOMENTS, moments, strict=False):
            rows[name] = _addresses(tensors, name, moment_dtypes, numels)
        if copies:  # where there is none, the weight stands in for the check and C gets NULL
            tensors, given = [copies.get(i, weight) for i, weight in enumerate(weights)], list(copies)
            addresses = _addresses(tensors, "the copy", dtypes := [copy.dtype for copy in tensors], numels)
            rows["copy"][given] = [addresses[i] for i in given]
            rows["copy_dtype"] = [_CODES[dtype] for dtype in dtypes]

    def run(self, chosen: list[int], kernel: str) -> None:
        """Carry out the tasks with these numbers. Those with fp32 weights go to C in one call."""
        in_fp32 = [i for i in chosen if self._dtypes[i] is torch.float32]
        if kernel == FALLBACK:
            for i in in_fp32:
                moments = [tensors[i] for tensors in self._moments]
                constants = self._constants[self._which[i]]
                _adam_in_torch(constants, self._weights[i], self._grads[i], self._copies.get(i), moments)
        elif in_fp32:
            rows = ffi.from_buffer("zl_adam_task[]", self._rows[in_fp32])
            if lib.zl_adam(AVAILABLE.index(kernel), torch.get_num_threads(), rows, len(in_fp32)):
                raise MemoryError("no memory left to plan CPUAdam's step")
            # Autograd cannot see what C wrote. With the versions raised, it refuses a backward pass that
            # needs the old weights, as it does after any in-place change.
            copies = [self._copies[i] for i in self._copies.keys() & in_fp32]
            torch.autograd.graph.increment_version([self._weights[i] for i in in_fp32] + copies)
        if len(in_fp32) < len(chosen):
            for i in set(chosen).difference(in_fp32):
                self._run_in_16_bits(i, kernel)

    def _run_in_16_bits(self, i: int, kernel: str) -> None:
        """The kernels compute in fp32, so widen one parameter at a time and round the results back."""
        stored = [self._weights[i], *(tensors[i] for tensors in self._moments)]
        weight, *moments = widened = [[tensor.float()] for tensor in stored]
        constants, copies = (
            [self._constants[self._which[i]]],
            {0: self._copies[i]} if i in self._copies else {},
        )
        Tasks(constants, [0], weight, [self._grads[i]], copies, moments, [torch.float32]).run([0], kernel)
        for tensor, (result,) in zip(stored, widened, strict=True):
            if result is not tensor:
                tensor.copy_(result)


def _addresses(tensors: list[Tensor], what: str, dtypes: list[torch.dtype], numels: list[int]) -> list[int]:
    if not (addresses := checked_addresses(tensors, dtypes, numels)):
        for i, (tensor, dtype, numel) in enumerate(zip(tensors, dtypes, numels, strict=True)):
            try:
                check(tensor, what, (dtype,) if dtype in FLOATS else FLOATS, numel)
            except (TypeError, ValueError) as error:
                raise RefusedError(i, error) from None
    return addresses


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


def squared_norm(tensors: Iterable[Tensor], kernel: str | None = None) -> float:
    """The sum of all squares, in one read of host tensors. It is finite exactly when every element is."""
    tensors = list(tensors)
    for tensor in tensors:
        check(tensor, "A tensor given to squared_norm", FLOATS)
    kernel = kernel or fastest()
    if kernel == FALLBACK:
        pieces = (piece for tensor in tensors for piece in tensor.detach().view(-1).split(1 << 20))
        return sum((piece.double().square().sum().item() for piece in pieces), 0.0)
    rows = [(one.numel(), ffi.cast("void *", one.data_ptr()), _CODES[one.dtype]) for one in tensors]
    result = ffi.new("double *")
    if lib.zl_squared_norm(AVAILABLE.index(kernel), torch.get_num_threads(), rows, len(rows), result):
        raise MemoryError("no memory left to plan squared_norm")
    return result[0]


def _adam_in_torch(c: Constants, w: Tensor, grad: Tensor, copy: Tensor | None, moments: list[Tensor]) -> None:
    """csrc/kernel.h, with a pass over memory for each operation."""
    m, v, *largest = (moment.view_as(w) for moment in moments)
    g = (grad.view_as(w).float() * c.grad_scale).add_(w, alpha=c.l2)
    m.lerp_(g, c.one_minus_beta1)
    v.mul_(c.beta2).addcmul_(g, g, value=c.one_minus_beta2)
    if largest:
        v = largest[0].clamp_(min=v)
    rms = v.sqrt().mul_(c.rms_scale).add_(c.eps)
    w.sub_((m * c.step_size).div_(rms).add_(w, alpha=c.shrink))
    if copy is not None:
        copy.view_as(w).copy_(w)
