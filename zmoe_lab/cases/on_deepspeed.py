"""Train a case on a real release of DeepSpeed, on virtual CUDA. Nothing is planted: the fault is its own."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zmoe_lab.cases.case import Setup
from zmoe_lab.cases.releases import import_release
from zmoe_lab.models import Text
from zmoe_lab.tracing import trace

_WIDTH = 32


class Model(nn.Module):
    """Predicts each next character with two of DeepSpeed's MoE layers."""

    def __init__(self, moe: Any, vocab_size: int, experts: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, _WIDTH), nn.Linear(_WIDTH, vocab_size)
        expert = nn.Sequential(nn.Linear(_WIDTH, 2 * _WIDTH), nn.GELU(), nn.Linear(2 * _WIDTH, _WIDTH))
        # With an `ep_size` above 1, these releases would also show the fault of case 6546. The capacity drops
        # no token.
        options = {"ep_size": 1, "capacity_factor": experts, "use_rts": False}
        self.layers = nn.ModuleList(moe(_WIDTH, expert, experts, **options) for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden, balance = self.embed(tokens[:, :-1]), 0
        for layer in self.layers:
            change, layer_balance, _ = layer(hidden)
            hidden, balance = hidden + change, balance + layer_balance
        loss = nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())
        return loss + 0.01 * balance


def train(setup: Setup, version: str, folders: list[Path]) -> float:
    """One rank's run. Returns the last loss."""
    os.environ["DS_ACCELERATOR"] = "cuda"  # a laptop's shell may have set it to "cpu"
    deepspeed = import_release(version, folders)
    deepspeed.utils.logger.setLevel("ERROR")
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    deepspeed.init_distributed("nccl")
    text = Text()
    torch.manual_seed(0)
    model = Model(MoE, text.vocab_size, setup.experts)
    config: dict[str, Any] = setup.config() | {"zero_force_ds_cpu_optimizer": False}
    config["optimizer"]["params"]["torch_adam"] = True  # DeepSpeed's own Adam would have to be compiled
    groups = split([{"params": list(model.parameters()), "name": "all"}])
    engine = deepspeed.initialize(model=model, model_parameters=groups, config=config)[0]
    with trace(engine):
        for batch in text.batches(setup.steps, size=4, context=32):
            loss = engine(batch.to(engine.device, non_blocking=True))
            engine.backward(loss)
            engine.step()
    return loss.item()
