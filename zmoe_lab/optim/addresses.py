"""The addresses of tensors, for C. It trusts what it gets, so each tensor is checked first."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # in the order of C's zl_dtype
_dtype_of, _is_cpu, _layout_of = map(attrgetter, ("dtype", "is_cpu", "layout"))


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


def checked_addresses(tensors: Sequence[Tensor], dtypes: list[torch.dtype], numels: list[int]) -> list[int]:
    """If any tensor would fail `check`, or lacks its dtype or size, this gives an empty list.

    Asking all tensors one question at a time keeps the loops out of Python, which halves their cost.
    """
    are_usable = (
        list(map(_dtype_of, tensors)) == dtypes
        and set(dtypes).issubset(FLOATS)
        and all(map(_is_cpu, tensors))
        and set(map(_layout_of, tensors)) == {torch.strided}
        and all(map(Tensor.is_contiguous, tensors))
        and not any(map(Tensor.is_neg, tensors))
        and list(map(Tensor.numel, tensors)) == numels
    )
    addresses = list(map(Tensor.data_ptr, tensors)) if are_usable else []
    is_freed = 0 in addresses and any(n and not address for n, address in zip(numels, addresses, strict=True))
    return [] if is_freed else addresses
