"""Where torch's C++ treats CUDA differently from a device that it does not know, such as `lab`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zmoe_lab.device.lab.kernels import copies
from zmoe_lab.device.lab.kernels.operators import run

TENSOR_TYPES = {
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
}


def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    return copies.copy_from(source, target, non_blocking)


def _softmax(name: str, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """Only CUDA's kernel can widen its result."""
    return run(name, x.float() if half_to_float else x, dim, False)


def _softmax_backward(name: str, gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return run(name, gradient, output, dim, gradient.dtype).to(dtype)


def _product_as(name: str, left: Tensor, right: Tensor, out_dtype: torch.dtype) -> Tensor:
    """A GPU adds up a 16-bit product in fp32, and can leave the result so."""
    return run(name, left.to(out_dtype), right.to(out_dtype))


class TensorType(type):
    """`torch.cuda.FloatTensor` and its like, which a build without CUDA refuses to call."""

    dtype: torch.dtype
    is_cuda = True

    def __call__(cls, *args: Any, **kwargs: Any) -> Tensor:
        return torch.empty(0, dtype=cls.dtype, device=kwargs.pop("device", "cuda")).new(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.is_cuda and value.dtype == cls.dtype


def with_cuda_types(set_default_tensor_type: Callable[[Any], None]) -> Callable[[Any], None]:
    """Older scripts put their tensors on the GPU with `torch.set_default_tensor_type`."""

    def set_default(kind: Any) -> None:
        name = kind if isinstance(kind, str) else getattr(kind, "__name__", "")
        on_cuda = name.startswith("torch.cuda.")
        set_default_tensor_type(name.replace(".cuda", "") if on_cuda else kind)
        torch.set_default_device("cuda" if on_cuda else None)

    return set_default


KERNELS: dict[str, Any] = {
    "copy_": _copy,
    **dict.fromkeys(("_use_cudnn_ctc_loss", "_use_cudnn_ctc_loss.Tensor"), lambda *args: False),
    **dict.fromkeys(("_use_miopen_ctc_loss", "_use_miopen_ctc_loss.Tensor"), lambda *args: False),
    **{name: partial(run, name) for name in ("convolution", "convolution_backward")},
    **{name: partial(_softmax, name) for name in ("_softmax", "_log_softmax")},
    **{
        name: partial(_softmax_backward, name)
        for name in ("_softmax_backward_data", "_log_softmax_backward_data")
    },
    **{f"{name}.dtype": partial(_product_as, name) for name in ("mm", "bmm")},
}
