"""Shared by the tensor subclasses that intercept torch's operations on weights that are not there."""

from typing import Any

import torch

# Questions whose answer does not depend on the weights being here.
HARMLESS = frozenset({
    "dtype", "device", "layout", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "is_quantized",
    "is_leaf", "is_floating_point", "is_complex", "element_size", "itemsize", "get_device", "names",
    "requires_grad", "requires_grad_", "grad", "_grad", "grad_fn", "retains_grad", "_version", "_base",
    "register_hook", "register_post_accumulate_grad_hook", "_backward_hooks", "_post_accumulate_grad_hooks",
    "_has_compatible_shallow_copy_type", "__hash__", "__dir__", "_cdata", "is_inference",
})  # fmt: skip
# Questions that read no values. As in DeepSpeed, stage 3's placeholder answers them as an empty tensor.
SIZES = frozenset({
    "shape", "size", "numel", "nelement", "dim", "ndim", "ndimension", "nbytes", "stride", "is_contiguous",
    "untyped_storage", "data_ptr", "storage_offset",
})  # fmt: skip


def operation_name(func: Any) -> str:
    return func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__


def run_unguarded(func: Any, args: Any, kwargs: Any) -> Any:
    """Run an operation without being asked about it again."""
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)
