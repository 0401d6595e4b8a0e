"""Which type each tensor has in 16-bit training.

Parameters are cast, since their fp32 masters keep the digits. Buffers have no master, so they keep their
type: rotary frequencies rounded to bf16 are radians off at the end of a long context.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

# torch's layers that refuse an input whose type is not that of their weights.
_ONE_TYPE_LAYERS = (
    *(nn.Linear, nn.Bilinear, nn.modules.conv._ConvNd, nn.LayerNorm, nn.GroupNorm),
    *(nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase, nn.PReLU),
)


def cast(value: Any, dtype: torch.dtype | None) -> Any:
    """Cast a floating-point tensor, or those inside tuples, lists and dicts."""
    return tree_map_only(Tensor, lambda x: x.to(dtype) if dtype and x.is_floating_point() else x, value)


def parameter_dtype(owner: nn.Module, dtype: torch.dtype | None) -> torch.dtype | None:
    """BatchNorm's kernel takes 16-bit inputs, but its weights must be as wide as its running statistics."""
    if dtype is not None and isinstance(owner, _NormBase):
        return dtype if owner.running_mean is None else owner.running_mean.dtype
    return dtype


def has_spectral_norm(owner: nn.Module) -> bool:
    """torch multiplies its two buffers with the weight, so they need the weight's type."""
    hooks = owner._forward_pre_hooks.values()
    return isinstance(owner, _SpectralNorm) or any(isinstance(hook, SpectralNorm) for hook in hooks)


def wider_buffers(model: nn.Module, dtype: torch.dtype | None) -> list[str]:
    """The buffers that turn a 16-bit activation into fp32 when they are added to it."""
    return [
        name
        for name, buffer in model.named_buffers()
        if dtype is not None and buffer.is_floating_point() and buffer.itemsize > dtype.itemsize
    ]


def reconcile_types(model: nn.Module, dtype: torch.dtype | None) -> list[RemovableHandle]:
    """Hooks that keep torch's own layers working where fp32 buffers meet 16-bit weights."""
    if not wider_buffers(model, dtype):
        return []
    handles = []
    for layer in model.modules():
        if isinstance(layer, _ONE_TYPE_LAYERS) and type(layer).forward.__module__.startswith("torch."):
            handles.append(layer.register_forward_pre_hook(_cast_to_weights, with_kwargs=True))
        elif isinstance(layer, _NormBase) and getattr(layer.running_mean, "dtype", None) == torch.float32:
            handles.append(layer.register_forward_pre_hook(_stay_in_fp32))
    return handles


def _stay_in_fp32(layer: Any, args: Any) -> None:
    """Scripts often call `model.bfloat16()` on a model that trains in bf16, expecting it to do nothing."""
    if layer.running_mean is not None and layer.running_mean.itemsize < 4:
        layer.float()


def _cast_to_weights(layer: nn.Module, args: Any, kwargs: Any) -> Any:
    """After `x + self.positions`, say, x is fp32. Round it where it enters the next 16-bit layer."""
    weight = next(layer.parameters(), None)
    if weight is None or (not kwargs and all(getattr(arg, "dtype", None) == weight.dtype for arg in args)):
        return None
    return cast((args, kwargs), weight.dtype)
