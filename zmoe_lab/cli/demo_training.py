"""What each rank of `zmoe-lab demo` runs."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import zmoe_lab as zl
from zmoe_lab.models import GPT, GPTConfig, Text
from zmoe_lab.optim.kernels import fastest

CONTEXT, BATCH, EXPERTS = 64, 8, 4
CONFIG = {
    "train_micro_batch_size_per_gpu": BATCH,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 5e-3}},
    "zero_optimization": {
        "stage": 2,
        "overlap_comm": True,
        "reduce_bucket_size": 40_000,  # small enough that this model flushes several buckets
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
    },
}


class Losses(NamedTuple):
    """Means over the ranks."""

    final: float
    held_out: float
    without_experts: float


def train(text: Text, steps: int) -> Losses:
    torch.manual_seed(0)
    ep_size = 2 if dist.get_world_size() % 2 == 0 else 1
    model = GPT(GPTConfig(text.vocab_size, CONTEXT, experts=EXPERTS, ep_size=ep_size))
    engine, *_ = zl.initialize(model=model, config=CONFIG)
    if dist.get_rank() == 0:
        print(f"ZeRO-2, {EXPERTS} experts, ep={ep_size}, on {engine.device.type}; CPUAdam: {fastest()}")
    with zl.trace(engine):
        for batch in zl.progress(text.batches(steps, BATCH, CONTEXT), "steps", ncols=70):
            # A blocking copy would make the host wait for the previous step.
            loss = engine(batch.to(engine.device, non_blocking=True))
            engine.backward(loss)
            engine.step()

    model.eval()
    batches = [batch.to(engine.device) for batch in text.batches(4, BATCH, CONTEXT, held_out=True)]
    with torch.no_grad():
        held_out = _mean([engine(batch) for batch in batches])
        for layer in model.modules():
            if isinstance(layer, zl.MoE):
                for parameter in layer.experts.parameters():
                    parameter.zero_()
        return Losses(_mean([loss]), held_out, _mean([engine(batch) for batch in batches]))


def _mean(losses: list[Tensor]) -> float:
    total = torch.stack(losses).mean()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()
