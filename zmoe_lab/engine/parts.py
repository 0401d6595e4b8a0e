"""The engine's named parts. Each is a small function that can be swapped for your own."""

from dataclasses import dataclass

from zmoe_lab.engine.plain_adam import AdamStep
from zmoe_lab.moe.gate import GateFunction
from zmoe_lab.zero.core import buckets, reducer
from zmoe_lab.zero.core.norm import Clip, Norm, clip_factor, global_norm


@dataclass(frozen=True)
class Parts:
    """Pass as `initialize(..., parts=Parts(divisor=my_divisor))`. Arguments are given by position."""

    # (filled, incoming, capacity) -> whether the incoming gradient must go into the next bucket
    bucket_rule: buckets.BucketRule = buckets.bucket_rule
    # (world_size, ep_size, accumulation_steps, is_expert) -> what a gradient is divided by
    divisor: reducer.Divisor = reducer.divisor
    # (shares, device) -> the global norm, as a scalar tensor
    norm: Norm = global_norm
    # (norm, limit) -> what the gradient is multiplied by
    clip: Clip = clip_factor
    # (logits, k, capacity) -> (experts, weights, kept); None is each layer's own top-k gate
    gate: GateFunction | None = None
    # (weight, grad, exp_avg, exp_avg_sq, step, lr, betas, eps, weight_decay), in place; None is the kernel
    adam_step: AdamStep | None = None
