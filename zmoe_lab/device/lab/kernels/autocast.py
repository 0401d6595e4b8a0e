"""`torch.autocast("lab")`, with the lists of operators that torch documents for CUDA."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from zmoe_lab.device.lab.kernels.operators import overload
from zmoe_lab.device.lab.memory import on_lab

KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]

LOWER = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input
    convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm
    chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell scaled_dot_product_attention
"""
FP32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm group_norm frobenius_norm.dim
    nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
    hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy_with_logits rms_norm upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa
    dist pdist cdist renorm logsumexp
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum sum sum.dim_IntList
    linalg_vector_norm linalg_matrix_norm norm.Scalar norm.ScalarOpt_dim
"""
WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"


def _is_eligible(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.dtype != torch.float64
        and on_lab(value)
    )


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_eligible(value) else value


def _run(name: str, policy: str, /, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype("lab")
    if policy == "fp32" or (policy == "widest" and any(_is_eligible(a) and a.dtype != dtype for a in args)):
        dtype = torch.float32
    with torch._C._ExcludeDispatchKeyGuard(KEY):
        return overload(name)(
            *_cast(args, dtype), **{key: _cast(value, dtype) for key, value in kwargs.items()}
        )


def _refuse_binary_cross_entropy(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast, as on CUDA: their gradient may not fit in "
        "16 bits. Give the logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss instead"
    )


KERNELS: dict[str, Any] = {
    name: partial(_run, name, policy)
    for policy, names in (("lower", LOWER), ("fp32", FP32), ("widest", WIDEST))
    for name in names.split()
} | {"binary_cross_entropy": _refuse_binary_cross_entropy}
