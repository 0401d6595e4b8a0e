"""What a case is: a small training run, and a fault to plant in it.

Each case is run twice, broken and fixed. The two runs are called its twins.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zmoe_lab.engine import Engine, Parts, initialize
from zmoe_lab.models import GPT, GPTConfig, Text
from zmoe_lab.tracing import trace

Change = Callable[[Engine], object]
Initialize = Callable[..., tuple[Engine, Any, Any, Any]]  # `initialize`, with the case's config filled in


def nothing(engine: Engine) -> None:
    pass


@dataclass(frozen=True)
class Setup:
    ranks: int = 4
    experts: int = 4
    ep_size: int = 2
    k: int = 2
    capacity_factor: float = 2.0  # no token is dropped, so no finding on that distracts from the fault
    drop_tokens: bool = True
    stage: int = 2
    offload: bool = False
    accumulation: int = 1
    precision: str = "fp32"
    steps: int = 3
    optimizer: dict[str, Any] = field(default_factory=dict)  # more of Adam's params
    bucket_size: int = 12_000  # small, so that this model fills several

    def config(self) -> dict[str, Any]:
        return {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": 0.2,  # below the norm, so that a wrong norm has consequences
            "optimizer": {"type": "Adam", "params": {"lr": 0.01, **self.optimizer}},
            "bf16": {"enabled": self.precision == "bf16"},
            "fp16": {"enabled": self.precision == "fp16", "initial_scale_power": 10},
            "zero_optimization": {
                "stage": self.stage,
                "overlap_comm": True,
                "reduce_bucket_size": self.bucket_size,
                "offload_optimizer": {"device": "cpu" if self.offload else "none"},
                "stage3_param_persistence_threshold": 200,
                "stage3_prefetch_bucket_size": 0,
                "stage3_max_reuse_distance": 0,
            },
        }


DENSE = Setup(ranks=2, experts=0)


def start_afresh(model: GPT, initialize: Initialize) -> Engine:
    return initialize(model=model)[0]


def own_batches(count: int) -> list[Tensor]:
    return Text().batches(count, size=4, context=32)


def train_on(engine: Engine, batch: Tensor) -> Tensor:
    loss = engine(batch)
    engine.backward(loss)
    engine.step()
    return loss


@dataclass(frozen=True)
class Script:
    """The user's side of a run, in the three places where a case may make a mistake."""

    start: Callable[[GPT, Initialize], Engine] = start_afresh
    batches: Callable[[int], list[Tensor]] = own_batches  # this rank's, on the host
    micro_step: Callable[[Engine, Tensor], Tensor] = train_on  # returns the loss


@dataclass(frozen=True, repr=False)
class Case:
    name: str
    title: str
    story: str
    url: str
    check: str  # the check of `diagnose` that should lead; "" where nothing is wrong, only slower
    setup: Setup = Setup()
    first_step: int = 0  # where the fault first has an effect
    ending: str = "finishes"  # or "raises", or "hangs"
    provoke: Change = nothing  # the circumstance that exposes the fault; both twins get it
    parts: Callable[[], Parts] = Parts  # the broken twin's
    plant: Change = nothing  # the broken twin only
    mend: Change = nothing  # the fixed twin only
    broken_setup: Setup | None = None  # where the fault is a setting
    script: Script = Script()
    broken_script: Script | None = None  # where the fault is in the user's model or loop
    releases: tuple[str, str] | None = None  # of DeepSpeed, if it can be run on one with and one without it

    def __repr__(self) -> str:
        return f"Case({self.name!r}: {self.title})"


def deepspeed_issue(number: int) -> str:
    return f"https://github.com/deepspeedai/DeepSpeed/issues/{number}"


def deepspeed_pull(number: int) -> str:
    return f"https://github.com/deepspeedai/DeepSpeed/pull/{number}"


def train(case: Case, broken: bool) -> float:
    """One twin's run, on one rank. Returns the last loss."""
    setup = case.broken_setup if broken and case.broken_setup else case.setup
    script = case.broken_script if broken and case.broken_script else case.script
    text = Text()
    torch.manual_seed(0)
    routing = {name: getattr(setup, name) for name in ("experts", "ep_size", "k", "drop_tokens")}
    model = GPT(
        GPTConfig(text.vocab_size, context=32, width=36, capacity_factor=setup.capacity_factor, **routing)
    )
    engine = script.start(
        model, partial(initialize, config=setup.config(), parts=case.parts() if broken else None)
    )
    case.provoke(engine)
    (case.plant if broken else case.mend)(engine)

    with trace(engine):
        for batch in script.batches(setup.steps * setup.accumulation):
            loss = script.micro_step(engine, batch.to(engine.device, non_blocking=True))
    return loss.item()


def replace_method(owner: object, name: str, replacement: Callable[..., object]) -> None:
    """Swap one method of one object. The class, and so every other engine, stays healthy."""
    getattr(owner, name)  # a renamed method must fail here, not quietly plant nothing
    setattr(owner, name, replacement)
