"""The five operators of `SyncBatchNorm`, which torch has only for GPUs.

Like a GPU's, they work in fp32 or more. Suffixes: R ranks, C channels.
"""

import torch
from torch import Tensor


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _others(x: Tensor) -> list[int]:
    """Every dimension but the channels."""
    return [0, *range(2, x.dim())]


def _along(x: Tensor, values_C: Tensor) -> Tensor:
    return values_C.view(-1, *[1] * (x.dim() - 2))


def stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(x), _others(x), correction=0)
    return mean, (variance + eps).rsqrt()


def gather_stats(
    x: Tensor, mean_RC: Tensor, invstd_RC: Tensor, running_mean: Tensor | None, running_var: Tensor | None,
    momentum: float, eps: float, counts_R: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    total = _wide(counts_R).sum()
    share_R1 = counts_R[:, None] / total
    mean = (share_R1 * mean_RC).sum(dim=0)
    variance = (share_R1 * (invstd_RC**-2 - eps + (mean_RC - mean) ** 2)).sum(dim=0)
    for running, now in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.copy_(_wide(running).lerp(now, momentum))
    return mean, (variance + eps).rsqrt()


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    y = (x - _along(x, mean)) * _along(x, invstd if weight is None else invstd * weight)
    return (y if bias is None else y + _along(x, bias)).to(x.dtype)


def gradient_sums(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The two sums that the ranks add up, and this rank's gradients of the weight and the bias."""
    plain = _wide(grad).sum(_others(x))
    centred = (grad * (x - _along(x, mean))).sum(_others(x))
    dtype = mean.dtype if weight is None else weight.dtype
    return plain, centred, (centred * invstd).to(dtype), plain.to(dtype, copy=True)


def input_gradient(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None,
    plain: Tensor, centred: Tensor, counts_R: Tensor,
) -> Tensor:  # fmt: skip
    total = counts_R.sum()
    explained = _along(x, plain / total) + (x - _along(x, mean)) * _along(x, centred * invstd**2 / total)
    return ((grad - explained) * _along(x, invstd if weight is None else invstd * weight)).to(x.dtype)


KERNELS = {
    "batch_norm_stats": stats,
    "batch_norm_gather_stats_with_counts": gather_stats,
    "batch_norm_elemt": normalize,
    "batch_norm_backward_reduce": gradient_sums,
    "batch_norm_backward_elemt": input_gradient,
}
