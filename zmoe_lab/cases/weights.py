"""Faults in the optimizer, and between its masters and the working weights."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from zmoe_lab.cases.case import DENSE, Case, Setup, deepspeed_pull, replace_method
from zmoe_lab.engine import Engine, Parts
from zmoe_lab.engine.plain_adam import adam_step
from zmoe_lab.events import Event, PhaseEnded, Pruned
from zmoe_lab.prune import Pruner
from zmoe_lab.zero.core.shard import Shard

_LANES = 16  # floats in an AVX-512 register


def adam_with_a_wrong_tail(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: int, *rest: Any
) -> None:
    cut = len(weight) // _LANES * _LANES
    adam_step(weight[:cut], grad[:cut], mean[:cut], square[:cut], step, *rest)
    adam_step(weight[cut:], grad[cut:], mean[cut:], square[cut:], 10**6, *rest)  # no bias correction


def take_a_dummy_step(engine: Engine) -> None:
    masters = [shard.weights for shard in engine.zero.trained]
    for master in masters:
        master.grad = torch.zeros_like(master)
    assert engine.optimizer is not None
    engine.optimizer.step()  # only to make the optimizer allocate its state
    engine.optimizer.zero_grad()


def cut_off_the_routers(engine: Engine) -> None:
    refresh = engine.zero.start_refresh
    routers = [shard for name, shard in engine.shards.items() if name.endswith("gate.weight")]
    for shard in routers:
        shard.rounded = shard.sharded.clone()  # the optimizer writes where the model does not read

    def refresh_the_rest(shards: Sequence[Shard]) -> None:
        refresh([shard for shard in shards if shard not in routers])

    replace_method(engine.zero, "start_refresh", refresh_the_rest)


def pretrained(engine: Engine) -> dict[str, Tensor]:
    return {name: value * 0.5 for name, value in engine.module.state_dict().items()}


def load_behind_the_optimizers_back(engine: Engine) -> None:
    for name, value in pretrained(engine).items():
        shard = engine.shards[name]
        shard.unpadded(shard.unsharded).copy_(value)  # the engine would notice a write through the parameter


def load_through_the_module(engine: Engine) -> None:
    engine.module.load_state_dict(pretrained(engine))


def after_the_first_backward(engine: Engine, action: Any) -> None:
    def listen(event: Event) -> None:
        if event == PhaseEnded("backward", step=0, micro=0):
            action()

    engine.hooks.subscribe(listen)


def prune_what_the_module_shows(engine: Engine) -> None:
    def prune() -> None:
        for name, layer in engine.module.named_modules():
            if isinstance(layer, nn.Linear):
                weight, zeros = layer.weight, 0
                with warnings.catch_warnings(action="ignore"):  # our engine warns here; DeepSpeed did not
                    grad = weight.grad
                if grad is not None:  # it never is, so the layer is taken to be frozen
                    scores = (weight * grad).abs()
                    zeros = int((weight.data.masked_fill_(scores <= scores.median(), 0) == 0).sum())
                engine.hooks.emit(Pruned(f"{name}.weight", weight.numel(), zeros, threshold=0.0))

    after_the_first_backward(engine, prune)


def prune_through_the_engine(engine: Engine) -> None:
    after_the_first_backward(engine, Pruner(engine, 0.5, criterion="snip").prune)


# The model fits in one bucket. Each bucket is uploaded and gathered separately, and for tiny ones that
# takes as long as CPUAdam saves.
OFFLOADED = replace(DENSE, offload=True, optimizer={"weight_decay": 0.1}, bucket_size=50_000)

CASES = [
    Case(
        "484",
        "Offload gets a vectorised Adam",
        "With the optimizer on the host, the device idles for as long as Adam takes, and torch's Adam sweeps "
        "the state once per operation. A C kernel does all of it in one sweep, and gained an AdamW mode. The "
        "config chooses: `torch_adam` asks for torch's, otherwise offload means the C kernel and no offload "
        "a fused device kernel; `adam_w_mode` picks the kind of decay. Neither twin is wrong, but one is "
        "slower: on the timeline, compare how long the host computes in the optimizer step.",
        deepspeed_pull(484),
        "",
        OFFLOADED,
        broken_setup=replace(OFFLOADED, optimizer={**OFFLOADED.optimizer, "torch_adam": True}),
    ),
    Case(
        "1492",
        "Pruning sees empty parameters",
        "SNIP scores a weight by |weight × gradient|. Under ZeRO-3 a parameter's shape, data and gradient "
        "are placeholders, so the pruner had to go through accessors that know where the shards are. Here a "
        "pruner without them skips every layer that shows no gradient, and the model stays dense.",
        "https://github.com/intel/neural-compressor/pull/1492",
        "pruning",
        replace(DENSE, stage=3),
        plant=prune_what_the_module_shows,
        mend=prune_through_the_engine,
    ),
    Case(
        "503",
        "The kernel's tail uses another formula",
        "A vector kernel takes whole registers of elements and leaves the last few to a scalar loop. That "
        "loop had a wrong formula, so the weights at the end of a tensor followed another rule. Round sizes "
        "never enter the loop, and so hide it. Here the tail lacks the bias correction.",
        deepspeed_pull(503),
        "update",
        replace(DENSE, offload=True),
        parts=lambda: Parts(adam_step=adam_with_a_wrong_tail),
    ),
    Case(
        "5104",
        "A dummy step shifts the bias correction",
        "To make the optimizer allocate its state, the engine stepped it once on zero gradients. That "
        "advanced Adam's count, so every real step was corrected as if it were the next one. The first "
        "update comes out about a quarter too small.",
        deepspeed_pull(5104),
        "update",
        DENSE,
        plant=take_a_dummy_step,
    ),
    Case(
        "5156",
        "The router never learns",
        "The router's weight was converted to fp32, which made it a new tensor, outside the flat buffer that "
        "the optimizer writes to, so the model kept routing with its initial weights. Here the router's "
        "gradients still reach its master, which moves, and only the copy back is lost.",
        deepspeed_pull(5156),
        "frozen",
        Setup(ranks=2, precision="bf16"),
        plant=cut_off_the_routers,
    ),
    Case(
        "4141",
        "Old masters overwrite loaded weights",
        "Loading only the module from a checkpoint refreshed the optimizer's fp32 masters under fp16, but "
        "not under bf16. The first step then replaced the loaded weights with the old masters. Here the "
        "weights are copied straight into the model's memory after `initialize`.",
        deepspeed_pull(4141),
        "master_weights",
        replace(DENSE, precision="bf16"),
        plant=load_behind_the_optimizers_back,
        mend=load_through_the_module,
    ),
]
