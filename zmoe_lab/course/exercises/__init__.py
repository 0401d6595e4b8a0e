"""One module per lesson. A checker takes an answer, runs it, and yields a `Trial` for each setting."""

from collections.abc import Callable, Iterable

from zmoe_lab.course.exercises import (
    buckets,
    capstone,
    collectives,
    from_scratch,
    modern_moe,
    mysteries,
    norms,
    offload,
    routing,
    scaling,
    sharded,
    stages,
    syncs,
)
from zmoe_lab.course.verdict import Trial

_CHECKERS: tuple[Callable[..., Iterable[Trial]], ...] = (
    collectives.mean_over_ranks,
    collectives.two_halves,
    stages.chunk_bounds,
    stages.state_bytes,
    stages.make_it_fit,
    buckets.bucket_rule,
    buckets.bucket_size,
    routing.capacity,
    routing.top1_gate,
    scaling.divisor,
    scaling.average_gradient,
    norms.global_norm,
    norms.clip_factor,
    offload.any_overflow,
    offload.adam_step,
    syncs.count_tokens,
    syncs.masked_mean,
    sharded.snip_scores,
    sharded.prune_lowest,
    mysteries.mystery,
    mysteries.norm_is_wrong,
    from_scratch.stage_0,
    from_scratch.stage_1,
    from_scratch.stage_2,
    from_scratch.stage_3,
    from_scratch.finish_the_engine,
    modern_moe.mixtral_router,
    modern_moe.biased_router,
    modern_moe.update_bias,
    capstone.capstone,
)
EXERCISES = {checker.__name__: checker for checker in _CHECKERS}
