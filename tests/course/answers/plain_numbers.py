"""Formulas and settings. These have no tensor, and so no race."""

import math
from fractions import Fraction

import numpy as np
import torch


def bounds(n, r, w):
    return min(n, r * -(-n // w)), min(n, (r + 1) * -(-n // w))


def bounds_by_slicing(n, r, w):
    owned = range(n)[r * math.ceil(n / w) :][: math.ceil(n / w)]
    return [owned.start, owned.stop]


def state(p, w, stage):
    return sum(size * p / (w if stage >= first else 1) for size, first in ((12, 1), (2, 2), (2, 3)))


def buckets(reduce, gather, stage=2, **more):
    return {"stage": stage, "reduce_bucket_size": reduce, "allgather_bucket_size": gather, **more}


WRONG = {
    "chunk_bounds": [
        (lambda n, r, w: (r * (n // w), (r + 1) * (n // w)), "Round `numel / world_size` up"),
        (lambda n, r, w: (r * math.ceil(n / w), (r + 1) * math.ceil(n / w)), "past the end"),
        (lambda n, r, w: bounds(n, r, 4), "chunk"),
        (lambda n, r, w: bounds(n, r, w) if w in (2, 4, 7) else (0, 0), "any arguments"),
        (lambda n, r, w: bounds(n, r, w)[0], "Return the pair"),
    ],
    "state_bytes": [
        (lambda p, w, stage: 16 * p / (w if stage else 1), "Stage 1 shards the 12 bytes"),
        (lambda p, w, stage: 4 * p + 8 * p / (w if stage else 1), "master weight"),
        (lambda p, w, stage: p * (16, 7, 5.5, 4)[stage], "Stage 1 shards"),
        (lambda p, w, stage: state(p, min(w, 4), stage), "any arguments"),
        (lambda p, w, stage: state(p, w, min(stage, 2)), "Stage 3 shards all"),
    ],
    "make_it_fit": [
        ({"stage": 1}, "whole gradient"),
        ({"stage": 2}, "`reduce_bucket_size`"),
        ({"stage": 2, "reduce_bucket_size": 70_000}, "`allgather_bucket_size`"),
        (buckets(70_000, 70_000, offload_optimizer={"device": "cpu"}), "lesson 8"),
        (
            buckets(70_000, 70_000, 3, stage3_prefetch_bucket_size=0, stage3_max_reuse_distance=0),
            "lower stage",
        ),
    ],
    "bucket_rule": [
        (lambda filled, incoming, capacity: filled >= capacity, "incoming gradient too"),
        (lambda filled, incoming, capacity: filled + incoming >= capacity, "exact fit"),
        (lambda filled, incoming, capacity: filled + incoming > 700, "capacity 250"),
        (lambda filled, incoming, capacity: filled + incoming > min(capacity, 1000), "any arguments"),
        (lambda filled, incoming, capacity: False, "one bucket"),
    ],
    "bucket_size": [
        (1, "Too small"),
        (1000, "Too small"),
        (120_000, "Too large"),
        (5e8, "Too large"),
        (0.5, "whole number"),
    ],
    "capacity": [
        (lambda tokens, experts, k, factor: math.ceil(tokens / experts * factor), "k slots"),
        (lambda tokens, experts, k, factor: int(tokens * k / experts * factor), "round up"),
        (lambda tokens, experts, k, factor: math.ceil(tokens * k / experts), "`factor` adds room"),
        (lambda tokens, experts, k, factor: math.ceil(36 * k / experts * factor), "any arguments"),
        (lambda tokens, experts, k, factor: tokens * k / experts * factor, "round up"),
    ],
    "divisor": [
        (lambda w, ep, a, is_expert: w / ep * a, "right at ep=1, twice too large at ep=2"),
        (lambda w, ep, a, is_expert: w * ep * a, "right at ep=1, twice too small at ep=2"),
        (lambda w, ep, a, is_expert: w * a * (w / ep if is_expert else 1), "even at ep=1"),
        (lambda w, ep, a, is_expert: w, "Right with one micro-batch, 3 times too large with 3"),
        (lambda w, ep, a, is_expert: 4 * a, "do 3 ranks add up"),
        (lambda w, ep, a, is_expert: min(w, 4) * a, "any arguments"),
    ],
    "clip_factor": [
        (lambda norm, limit: max(1, limit / norm), "`max` where you meant `min`"),
        (lambda norm, limit: limit / norm, "only ever shrinks"),
        (lambda norm, limit: min(1, 0.01 / norm), "`min(norm, limit)`"),
        (lambda norm, limit: limit / norm if limit < 1 else 1, "any arguments"),
        (lambda norm, limit: norm / limit, "upside down"),
    ],
}  # fmt: skip

RIGHT = {
    "chunk_bounds": [bounds, bounds_by_slicing, lambda n, r, w: tuple(np.array(bounds(n, r, w)))],
    "state_bytes": [
        state,
        lambda p, w, stage: round(state(p, w, stage)),
        lambda p, w, stage: Fraction(p) * ((16, 4, 2, 0)[stage] + Fraction((0, 12, 14, 16)[stage], w)),
    ],
    "make_it_fit": [buckets(5e4, 5e4), buckets(20_000, 100_000), buckets(5e4, 5e4, overlap_comm=True)],
    "bucket_rule": [
        lambda filled, incoming, capacity: incoming > capacity - filled,
        lambda filled, incoming, capacity: int(not filled + incoming <= capacity),
        lambda filled, incoming, capacity: np.int64(filled + incoming) > capacity,
    ],
    "bucket_size": [26_000, 4e4, 35_000],
    "capacity": [
        lambda tokens, experts, k, factor: -(-tokens * k * factor // experts),
        lambda tokens, experts, k, factor: np.ceil(factor * k * tokens / experts),
        lambda tokens, experts, k, factor: math.ceil(Fraction(tokens * k, experts) * Fraction(factor)),
    ],
    "divisor": [
        lambda w, ep, a, is_expert: (w / ep) * ep * a,
        lambda w, ep, a, is_expert: len([(rank, micro) for rank in range(w) for micro in range(a)]),
        lambda w, ep, a, is_expert: torch.tensor(w * a),
    ],
    "clip_factor": [
        lambda norm, limit: min(1, limit / (norm + 1e-6)),
        lambda norm, limit: 1 if norm <= limit else limit / norm,
        lambda norm, limit: torch.tensor(limit / norm).clamp(max=1),
    ],
}
