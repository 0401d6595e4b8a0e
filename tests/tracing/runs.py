"""A small model, and a way to trace many runs of it in one launch."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn

import zmoe_lab as zl
from zmoe_lab.tracing import TraceBuilder
from zmoe_lab.tracing.assembly import outbox


class Net(nn.Module):
    """Sizes that no world divides, an embedding with idle rows, and a parameter that nothing uses."""

    def __init__(self, moe=None):
        super().__init__()
        self.embed = nn.Embedding(23, 10)
        self.first = nn.Linear(10, 10)
        self.moe = moe(nn.Sequential(nn.Linear(10, 13), nn.Tanh(), nn.Linear(13, 10))) if moe else None
        self.last = nn.Linear(10, 7)
        self.unused = nn.Parameter(torch.ones(5))

    def forward(self, tokens):
        hidden, balance = self.first(self.embed(tokens)).tanh(), 0
        if self.moe is not None:
            mixed, balance, _ = self.moe(hidden)
            hidden = hidden + 4 * mixed
        return nn.functional.cross_entropy(self.last(hidden).float(), tokens % 7) + 0.01 * balance


def batch(number, device="cpu"):
    generator = torch.Generator().manual_seed(1000 * number + dist.get_rank())
    return torch.randint(20, (24,), generator=generator).to(device)


def make_config(stage=2, accumulation=1, offload=False, clip=0.1, dtype=None, bucket=150, **more):
    zero = {"stage": stage, "reduce_bucket_size": bucket, "stage3_param_persistence_threshold": 10}
    return {
        "train_micro_batch_size_per_gpu": 24,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": clip,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}},
        "zero_optimization": zero | ({"offload_optimizer": {"device": "cpu"}} if offload else {}),
        **({dtype: {"enabled": True}} if dtype else {}),
        **more,
    }


def make_engine(config, ep=2, k=2, parts=None, optimizer=None, model=None):
    torch.manual_seed(0)
    ep = min(ep, dist.get_world_size())
    model = model or Net(
        ep and (lambda expert: zl.MoE(10, expert, 4, ep, k=k, capacity_factor=1.0, min_capacity=1))
    )
    if optimizer:
        config = {key: value for key, value in config.items() if key != "optimizer"}
    return zl.initialize(model=model, config=config, parts=parts, optimizer=optimizer and optimizer(model))[0]


def train(engine, steps=2, between=lambda engine: None):
    for number in range(steps * engine.gradient_accumulation_steps()):
        engine.backward(engine(batch(number, engine.device)))
        between(engine)
        engine.step()


@dataclass
class Scenario:
    config: dict = field(default_factory=make_config)
    engine: dict = field(default_factory=dict)  # for `make_engine`
    plant: object = lambda engine: None  # runs before the trace starts
    loop: object = train
    raises: tuple = ()

    def __call__(self):
        engine = make_engine(self.config, **self.engine)
        self.plant(engine)
        try:
            with zl.trace(engine):
                self.loop(engine)
        except self.raises:
            pass


def _collect(scenarios):
    chunks = {}
    for name, scenario in scenarios.items():
        outbox.set_sink(chunks.setdefault(name, []).append)
        scenario()
    return chunks


def trace_all(scenarios, ranks, device="cpu", timeout=120):
    """Run each scenario on the same ranks. Returns a function from a name to that run's trace."""
    run = zl.launch(_collect, scenarios, ranks=ranks, device=device, timeout=timeout)

    def trace_of(name, ranks=range(ranks)):
        builder = TraceBuilder()
        for rank in ranks:
            for chunk in run[rank][name]:
                builder.add(chunk)
        return builder.trace()

    return trace_of
