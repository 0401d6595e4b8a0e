"""The part of the config that ZeRO reads."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from zmoe_lab.zero.stages import STAGES, Sharding


@dataclass(frozen=True)
class ZeroSettings:
    """`zero_optimization`, with DeepSpeed's defaults. Sizes count elements."""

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

    @cached_property
    def sharding(self) -> Sharding:
        return STAGES[self.stage]


class Dtypes(NamedTuple):
    """The dtypes that the config asks for. None means that it does not say."""

    parameters: torch.dtype | None
    buffers: torch.dtype | None
    communication: torch.dtype | None  # of gradients on their way between ranks
    accumulation: torch.dtype | None  # of their sum over a window
    accumulates: bool  # whether a window has several micro-batches, which that sum's default depends on
