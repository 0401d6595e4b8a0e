"""What CUDA does with particular operators: which make the host wait, and how much arithmetic they do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zmoe_lab.device.lab.machine import machine

Rule = Callable[[Sequence[Any], dict[str, Any]], Any]


def _always(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return True


def mark_as_number(tensor: Any) -> Tensor:
    """Note that torch made this device tensor from a Python number, which CUDA would keep on the host."""
    tensor.untyped_storage()._from_number = True
    return tensor


def is_number(value: Tensor) -> bool:
    return hasattr(value.untyped_storage(), "_from_number")


def _is_on_host(value: Any) -> bool:
    return not isinstance(value, Tensor) or value.is_cpu


def _index_waits(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """A mask has to be counted, and an index on the host has to be copied over."""
    indices = [index for index in args[1] if index is not None]
    masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
    if len(args) > 2 and (_is_on_host(args[2]) or is_number(args[2])):
        # `x[mask] = 0` becomes a masked_fill. For any other index, CUDA uploads the number.
        accumulate = len(args) > 3 and args[3]
        return accumulate or not len(indices) == len(masks) == 1 or masks[0].is_cpu
    return bool(masks) or any(index.is_cpu and index.dim() for index in indices)


def _last_is_on_device(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return not _is_on_host(args[-1])


def _any_is_on_host(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return any(isinstance(value, Tensor) and value.is_cpu for value in args)


def _groups_on_host(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """One kernel does all groups only in bf16, from the H100 on. Otherwise the host reads the offsets."""
    in_one_kernel = args[0].dtype == torch.bfloat16 and machine.profile.compute_capability >= 9
    return len(args) > 2 and args[2] is not None and not in_one_kernel


def _isin_sorts(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Past this many candidates, torch sorts them instead of comparing each, and calls `unique` first."""
    if not (isinstance(args[0], Tensor) and isinstance(args[1], Tensor)) or kwargs.get("assume_unique"):
        return False
    return args[1].numel() >= int(10 * args[0].numel() ** 0.145)


def cuda_avoids_wait() -> bool:
    """For these gradients torch has one formula for CUDA, and one that waits for all other devices."""
    node = torch._C._current_autograd_node()
    return node is not None and node.name() in ("MaxBackward1", "MinBackward1", "MedianBackward0")


# The host needs a value from the device: the result itself, its size, or an argument.
WAITS: dict[str, Rule] = {
    **dict.fromkeys(
        (
            *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
            *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
            *("_linalg_eigh", "linalg_eig", "_linalg_svd"),  # the host checks that the solver converged
        ),
        _always,
    ),
    "index": _index_waits,
    "_index_put_impl_": _index_waits,
    "masked_fill_": _last_is_on_device,
    "index_fill_": _last_is_on_device,
    "where": _any_is_on_host,  # unlike arithmetic, it uploads a host scalar
    "normal": lambda args, kwargs: len(args) > 1 and isinstance(args[1], Tensor),  # it checks that std >= 0
    "isin": _isin_sorts,
    "_grouped_mm": _groups_on_host,
    "repeat_interleave": lambda args, kwargs: kwargs.get("output_size") is None,
    "histc": lambda args, kwargs: not any(args[2:4]),  # with no range given, it looks for one
}
WAIT_NAMES = {"_local_scalar_dense": "item", "_index_put_impl_": "index_put", "_unique2": "unique"}

# Arguments that may stay on the host although they are no scalars.
HOST_ARGUMENTS = {
    "index": "indices",
    "_index_put_impl_": "indices",
    "_foreach_addcdiv": "scalars",
    "_foreach_addcdiv_": "scalars",
    "_foreach_addcmul": "scalars",
    "_foreach_addcmul_": "scalars",
}

# Only element-wise operators can read a scalar from the host. These are the others that it is often tried on.
NO_HOST_SCALARS = {"index_select", "gather", "embedding", "take"}

NO_DATA = {"empty", "empty_strided", "resize_", "is_set_to"}
NO_KERNEL = {*NO_DATA, "_local_scalar_dense"}

# These touch only some rows of their first argument, so its size says nothing about their cost.
PARTIAL = {
    *("index", "index_select", "gather", "embedding", "take"),
    *("_index_put_impl_", "index_add_", "index_copy_", "scatter_", "scatter_add_"),
}


def _product(left: int) -> Callable[[Sequence[Any], Any], int]:
    return lambda args, result: 2 * args[left].numel() * args[left + 1].shape[-1]


def _attention(query: int, products: int) -> Callable[[Sequence[Any], Any], int]:
    return lambda args, result: 2 * products * args[query].numel() * args[query + 1].shape[-2]


# Floating-point operations, for the operators that may be limited by arithmetic instead of memory.
FLOPS: dict[str, Callable[[Sequence[Any], Any], int]] = {
    "mm": _product(0),
    "bmm": _product(0),
    "_grouped_mm": _product(0),
    "addmm": _product(1),
    "addmm_": _product(1),
    "_addmm_activation": _product(1),
    "baddbmm": _product(1),
    "baddbmm_": _product(1),
    "_scaled_dot_product_flash_attention_for_cpu": _attention(0, 2),
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention(1, 5),
    "convolution": lambda args, result: 2 * result.numel() * args[1].shape[1:].numel(),
    "convolution_backward": lambda args, result: 4 * args[0].numel() * args[2].shape[1:].numel(),
}
