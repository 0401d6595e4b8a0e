"""The questions that DeepSpeed scripts ask of an engine, under DeepSpeed's names."""

import os

import torch

from zmoe_lab.engine.settings import Settings
from zmoe_lab.optim import LossScaler


class Queries:
    settings: Settings
    optimizer: torch.optim.Optimizer | None
    scaler: LossScaler
    global_steps: int
    micro: int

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
