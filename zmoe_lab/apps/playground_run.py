"""One run of the playground: its settings, which of them go together, and the training itself."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from zmoe_lab.engine import initialize
from zmoe_lab.models import GPT, GPTConfig, Text
from zmoe_lab.ranks import launch
from zmoe_lab.tracing import Trace, trace

LABELS = {
    "ranks": "Ranks", "stage": "Stage", "ep_size": "Experts", "bucket_size": "Bucket size",
    "offload": "Offload", "precision": "Precision",
}  # fmt: skip
CHOICES: dict[str, dict[Any, str]] = {
    "ranks": {ranks: str(ranks) for ranks in (1, 2, 3, 4, 6, 8)},
    "stage": {stage: str(stage) for stage in range(4)},
    "ep_size": {0: "none (dense)", 1: "ep 1", 2: "ep 2", 4: "ep 4"},
    "bucket_size": {size: f"{size:,}" for size in (1_000, 3_000, 10_000, 30_000, 100_000)},
    "offload": {"none": "none", "optimizer": "optimizer", "all": "optimizer and parameters"},
    "precision": {name: name for name in ("fp32", "bf16", "fp16")},
}
_STEPS, _EXPERTS, _CONTEXT, _BATCH = 2, 4, 16, 4


@dataclass(frozen=True)
class PlaygroundRun:
    ranks: int
    stage: int
    ep_size: int
    bucket_size: int
    offload: str
    precision: str

    def allows(self, name: str, value: Any) -> bool:
        """Whether this setting can take `value`. Ranks and stage always can: other settings give way."""
        return getattr(replace(self, **{name: value}).made_possible()[0], name) == value

    def made_possible(self) -> tuple["PlaygroundRun", list[str]]:
        """The nearest settings that go together, and why they differ."""
        run, reasons = self, []
        if self.ep_size and self.ranks % self.ep_size:
            run = replace(run, ep_size=math.gcd(self.ranks, self.ep_size))
            reasons.append(
                f"ep must divide the ranks: {self.ranks} allows ep {run.ep_size}, not {self.ep_size}."
            )
        if self.offload == "all" and self.stage < 3:
            run = replace(run, offload="optimizer")
            reasons.append("Only stage 3 shards parameters, so below it only the optimizer can be offloaded.")
        return run, reasons

    def config(self) -> dict[str, Any]:
        """DeepSpeed's defaults would hide every mechanism on so small a model, so the sizes are set."""
        return {
            "train_micro_batch_size_per_gpu": _BATCH,
            "gradient_clipping": 0.5,
            "optimizer": {"type": "AdamW", "params": {"lr": 3e-3}},
            "bf16": {"enabled": self.precision == "bf16"},
            "fp16": {"enabled": self.precision == "fp16", "initial_scale_power": 8},
            "zero_optimization": {
                "stage": self.stage,
                "reduce_bucket_size": self.bucket_size,
                "overlap_comm": True,
                "offload_optimizer": {"device": "none" if self.offload == "none" else "cpu"},
                "offload_param": {"device": "cpu" if self.offload == "all" else "none"},
                "stage3_param_persistence_threshold": 200,
                "stage3_prefetch_bucket_size": 5_000,
                "stage3_max_reuse_distance": 0,
            },
        }

    def train(self) -> Trace:
        return launch(_train, self, ranks=self.ranks, device="lab", timeout=60).trace


def _train(run: PlaygroundRun) -> None:
    torch.manual_seed(0)
    text = Text()
    experts = _EXPERTS if run.ep_size else 0
    shape = GPTConfig(
        text.vocab_size, _CONTEXT, width=32, layers=1, experts=experts, ep_size=run.ep_size or 1
    )
    engine, *_ = initialize(model=GPT(shape), config=run.config())
    with trace(engine):
        for batch in text.batches(_STEPS, _BATCH, _CONTEXT):
            engine.backward(engine(batch.to(engine.device, non_blocking=True)))
            engine.step()
