"""What an engine holds, and the questions that DeepSpeed scripts ask about it, under DeepSpeed's names."""

import os
from typing import Any

import torch
from torch import nn

from zmoe_lab.device import Accelerator
from zmoe_lab.engine.settings import Settings
from zmoe_lab.optim import LossScaler
from zmoe_lab.zero.model import ShardedModel


class EngineState(nn.Module):
    """The base of `Engine`. Checkpoints and the loop's guard need only this much of it."""

    module: nn.Module
    zero: ShardedModel
    optimizer: torch.optim.Optimizer | None
    lr_scheduler: Any
    scaler: LossScaler
    settings: Settings
    accelerator: Accelerator
    device: torch.device
    global_rank: int
    world_size: int
    global_steps: int  # accumulation windows so far
    skipped_steps: int  # those of them whose gradient was not finite
    micro: int  # the micro-batch within the present window

    def train_batch_size(self) -> int:
        return self.settings.train_batch_size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self.settings.micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        return self.settings.accumulation_steps

    def gradient_clipping(self) -> float:
        return self.settings.gradient_clipping

    def zero_optimization_stage(self) -> int:
        return self.settings.zero.stage

    def fp16_enabled(self) -> bool:
        return self.settings.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self.settings.dtype == torch.bfloat16

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    @property
    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    @property
    def loss_scale(self) -> float:
        return self.scaler.scale

    @property
    def micro_steps(self) -> int:
        return self.global_steps * self.settings.accumulation_steps + self.micro
