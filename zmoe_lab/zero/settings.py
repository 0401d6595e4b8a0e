"""The `zero_optimization` settings, with DeepSpeed's defaults. Sizes count elements."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ZeroSettings:
    stage: int = 0
    reduce_bucket_size: int = 500_000_000
    allgather_bucket_size: int = 500_000_000
    overlap_comm: bool = False  # a config that is silent gets True at stage 3
    offload_optimizer: bool = False
    offload_param: bool = False
    prefetch_bucket_size: int = 50_000_000
    param_persistence_threshold: int = 100_000
    max_live_parameters: int = 1_000_000_000
    max_reuse_distance: int = 1_000_000_000
