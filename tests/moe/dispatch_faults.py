"""Ways to break the dispatcher, and loops that must not be mistaken for them."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import zmoe_lab as zl
from tests.tracing.runs import make_config
from zmoe_lab.comm.all_to_all import AllToAll
from zmoe_lab.moe import dispatcher
from zmoe_lab.moe.dispatcher import Dispatcher
from zmoe_lab.moe.gate import top_k_gate

WIDTH = 20


def feed_forward(*more):
    return nn.Sequential(nn.Linear(WIDTH, 13), nn.Tanh(), *more, nn.Linear(13, WIDTH))


class Model(nn.Module):
    """With a small `vocabulary`, many tokens are equal."""

    def __init__(self, moe, call=lambda moe, hidden: moe(hidden)[:2], vocabulary=500, frozen=""):
        super().__init__()
        self.embed, self.moe, self.last = nn.Embedding(vocabulary, WIDTH), moe, nn.Linear(WIDTH, 7)
        self.call = call
        torch.manual_seed(dist.get_rank() % moe.ep_size)
        for name, param in self.named_parameters():
            if "experts" in name:
                nn.init.normal_(param, std=0.3)
            param.requires_grad_(not any(word in name for word in frozen.split()))

    def forward(self, tokens):
        tokens = tokens % self.embed.num_embeddings
        hidden = self.embed(tokens)
        mixed, balance = self.call(self.moe, hidden)
        return nn.functional.cross_entropy(self.last(hidden + mixed).float(), tokens % 7) + 0.01 * balance


def batch(engine, number, size=24):
    generator = torch.Generator().manual_seed(1000 * number + dist.get_rank())
    return torch.randint(500, (size,), generator=generator).to(engine.device)


def train(engine, size=lambda rank: 24, steps=2):
    for number in range(steps * engine.gradient_accumulation_steps()):
        engine.backward(engine(batch(engine, number, size(dist.get_rank()))))
        with torch.no_grad():
            engine.step()


def evaluate(engine):
    engine.eval()
    with torch.no_grad():
        for number in range(6):
            engine(batch(engine, number))
    engine.train()


@dataclass
class Run:
    layer: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)
    config: dict = field(default_factory=make_config)
    expert: object = feed_forward
    loop: object = train
    fault: object = tuple  # gives the patches
    gate: object = None

    def engine(self):
        torch.manual_seed(0)
        options = {"num_experts": 4, "ep_size": 2, "k": 2, "min_capacity": 1} | self.layer
        model = Model(zl.MoE(WIDTH, self.expert(), **options), **self.model)
        parts = self.gate and zl.Parts(gate=self.gate)
        return zl.initialize(model=model, config=self.config, parts=parts)[0]

    def __call__(self):
        engine = self.engine()
        with ExitStack() as stack:
            for patch in self.fault():
                stack.enter_context(patch)
            with zl.trace(engine):
                self.loop(engine)


def after(owner, name, change):
    """A fault that passes a function's result through `change`."""

    def patches():
        real = getattr(owner, name)
        return [mock.patch.object(owner, name, lambda *args: change(real(*args)))]

    return patches


def in_backward(direction, change):
    """A fault in the backward of one exchange. `change` gets the gradient before and after it."""

    def patches():
        real = AllToAll.backward

        def backward(ctx, grad):
            sent, *rest = real(ctx, grad)
            return change(grad, sent) if ctx.label.startswith(direction) else sent, *rest

        return [mock.patch.object(AllToAll, "backward", staticmethod(backward))]

    return patches


def every_other(rows):
    return rows * (torch.arange(len(rows), device=rows.device) % 2)[:, None]


def without_first(rows):
    return rows * (torch.arange(len(rows), device=rows.device) > 0)[:, None]


def half_the_gradient(rows):
    return rows.detach() + (rows - rows.detach()) / 2


reversed_experts = after(Dispatcher, "dispatch", lambda parts: reversed(list(parts)))
zeroed_slots = after(dispatcher, "_fill_slots", every_other)
wrong_tokens = after(Dispatcher, "_by_sender", lambda rows: rows.roll(1, 0))
skipped_backward = in_backward("", lambda grad, sent: grad)

ALONE, BF16 = {"ep_size": 1}, make_config(dtype="bf16")
FAULTS = {
    "reversed experts": (Run(fault=reversed_experts), "go to the wrong experts"),
    "reversed experts, ep 1": (Run(ALONE, fault=reversed_experts), "go to the wrong experts"),
    "zeroed slots": (Run(fault=zeroed_slots), "lost or added"),
    "zeroed slots, ep 1, bf16": (Run(ALONE, config=BF16, fault=zeroed_slots), "lost or added"),
    "one lost token": (Run(config=BF16, fault=after(dispatcher, "_fill_slots", without_first)), "lost"),
    "scaled tokens": (Run(fault=after(dispatcher, "_fill_slots", lambda rows: rows * 1.001)), "not the same"),
    "wrong tokens": (Run(fault=wrong_tokens), "own results"),
    "wrong tokens, ep 1": (Run(ALONE, fault=wrong_tokens), "own results"),
    "wrong tokens, evaluation": (Run(fault=wrong_tokens, loop=evaluate), "own results"),
    "doubled output": (Run(fault=after(Dispatcher, "combine", lambda rows: 2 * rows)), "but 2 times that"),
    "skipped backward": (Run(fault=skipped_backward), "does not reach the experts"),
    "skipped backward, bf16": (Run(config=BF16, fault=skipped_backward), "does not reach the experts"),
    "skipped backward, reentrant": (
        Run(model={"call": lambda *both: recomputed(*both, True)}, fault=skipped_backward),
        "does not reach the experts",
    ),
    "skipped backward, not reentrant": (
        Run(model={"call": lambda *both: recomputed(*both, False)}, fault=skipped_backward),
        "does not reach the experts",
    ),
    "skipped way back": (Run(fault=in_backward("dispatch", lambda grad, sent: grad)), "does not come back"),
    "no way back": (Run(fault=in_backward("dispatch", lambda grad, sent: None)), "but zero"),
    "halved way back, ep 1": (
        Run(ALONE, fault=after(dispatcher, "_fill_slots", half_the_gradient)),
        "but 0.5 times that",
    ),
    "detached results, ep 1": (Run(ALONE, fault=after(Dispatcher, "_by_sender", torch.detach)), "but zero"),
    "detached tokens": (Run(fault=after(dispatcher, "_fill_slots", torch.detach)), "cut off"),
}


def recomputed(moe, hidden, reentrant):
    return checkpoint(lambda hidden: moe(hidden)[:2], hidden, use_reentrant=reentrant)


def padded(moe, hidden):
    return moe(hidden, torch.arange(len(hidden), device=hidden.device) % 3 > 0)[:2]


def twice(moe, hidden):
    return moe(hidden + moe(hidden)[0])[:2]


def changed_in_place(moe, hidden):
    output, balance, _ = moe(hidden)
    early = output + 1
    return output.mul_(3) + early, balance


def with_a_penalty(moe, hidden):
    output, balance, _ = moe(hidden)
    torch.autograd.grad(output.sum(), hidden, retain_graph=True)
    return output, balance


def first_experts(logits, k, capacity):
    """Leaves the last experts idle, and keeps more than the first ones have room for."""
    return top_k_gate(logits - 100 * torch.arange(4, device=logits.device), k, None)


def hooked_expert():
    def scale_gradients(expert, args, result):
        for tensor in (args[0], result):
            tensor.register_hook(lambda gradient: gradient * 3)

    expert = feed_forward()
    expert.register_forward_pre_hook(lambda expert, args: (args[0] * 2,))
    expert.register_forward_hook(scale_gradients)
    return expert


def fail_in_backward(engine):
    def fail(gradient):
        raise ZeroDivisionError

    def arm(rows):
        rows.register_hook(fail)
        return rows

    with after(Dispatcher, "_by_sender", arm)()[0], suppress(ZeroDivisionError):
        train(engine)


def fp16(power):
    return make_config(fp16={"enabled": True, "initial_scale_power": power})


def autocast(dtype):
    return make_config(torch_autocast={"enabled": True, "dtype": dtype})


HEALTHY = {
    "drops": Run({"capacity_factor": 0.5}),
    "top-1, ep 1": Run({"k": 1, "ep_size": 1, "noisy_gate_policy": "Jitter"}),
    "top-4, bf16": Run({"k": 4}, config=BF16),
    "stage 3, accumulation": Run(config=make_config(3, 5)),
    "padding": Run(model={"call": padded}),
    "dropless, uneven": Run({"drop_tokens": False}, loop=lambda one: train(one, lambda rank: 3 + 40 * rank)),
    "uneven": Run(loop=lambda engine: train(engine, lambda rank: 30 - 29 * (rank % 2))),
    "idle and overfull experts": Run(gate=first_experts),
    "idle experts, dropless": Run({"drop_tokens": False}, gate=first_experts),
    "equal tokens, bf16": Run(
        model={"vocabulary": 3}, config=BF16, loop=lambda one: train(one, lambda _: 999)
    ),
    "equal tokens, dropout": Run(model={"vocabulary": 9}, expert=lambda: feed_forward(nn.Dropout(0.5))),
    "fp16, overflow": Run(config=fp16(22), loop=lambda engine: train(engine, steps=7)),
    "fp16, underflow": Run(config=fp16(0), loop=lambda engine: train(engine, lambda rank: 3000)),
    "autocast to bf16": Run(config=autocast("bf16")),
    "autocast to fp16": Run(config=autocast("fp16")),
    "reentrant": Run(model={"call": lambda *both: recomputed(*both, True)}),
    "not reentrant": Run(model={"call": lambda *both: recomputed(*both, False)}),
    "residual": Run({"use_residual": True}),
    "frozen inputs": Run(model={"frozen": "embed"}),
    "frozen inputs and experts": Run(model={"frozen": "embed experts"}),
    "evaluation": Run(loop=lambda engine: (evaluate(engine), train(engine), evaluate(engine))),
    "called twice": Run(model={"call": twice}),
    "changed in place": Run(model={"call": changed_in_place}),
    "in-place expert": Run(expert=lambda: nn.Sequential(nn.ReLU(inplace=True), feed_forward())),
    "hooks on the experts": Run(expert=hooked_expert),
    "a partial backward pass": Run(model={"call": with_a_penalty}),
    "backward raises": Run(ALONE, loop=fail_in_backward),
}
