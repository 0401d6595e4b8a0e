"""The rows of docs/deepspeed.md that differ in a number, measured on both engines."""

import pytest
import torch

import zmoe_lab as zl
from tests.peers import import_deepspeed


def slots_and_padding(package, layer_type):
    """How many of 200 equal tokens one expert serves, and how many of 4 padded ones top-2 serves."""
    served = []
    for k, count, used in ((1, 200, None), (2, 4, torch.zeros(4))):
        layer = layer_type(4, torch.nn.Linear(4, 4), num_experts=4, k=k, capacity_factor=1.2)
        engine = start(package, layer)
        served.append(int(engine(torch.ones(count, 4), used)[0].any(dim=1).sum()))
    return served


def start(package, model, **config):
    config |= {"train_micro_batch_size_per_gpu": 1}
    return package.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)[0]


def overflow(package, **config):
    """An engine at stage 0, after a step with an infinite gradient."""
    engine = start(package, torch.nn.Linear(4, 4), **config)
    engine.backward(engine(torch.ones(1, 4).to(engine.module.weight)).sum() * torch.inf)
    engine.step()
    return engine


def measure(name):
    package = zl if name == "zmoe_lab" else import_deepspeed()
    package.init_distributed("gloo")
    engine = overflow(package, fp16={"enabled": True, "initial_scale_power": 8, "hysteresis": 2})
    scale = engine.loss_scale if package is zl else engine.optimizer.loss_scale_config.cur_scale
    slots, padding = slots_and_padding(package, package.moe.layer.MoE)
    return {"slots": slots, "padding": padding, "scale": scale, "skipped": overflow(package).skipped_steps}


def one_step(name, stage):
    package = zl if name == "zmoe_lab" else import_deepspeed()
    package.init_distributed("gloo")
    engine = start(package, torch.nn.Linear(100, 100), zero_optimization={"stage": stage})
    with zl.trace(engine):
        engine.backward(engine(torch.ones(1, 100)).sum())
        engine.step()


def sent(name):
    laps_by_stage = []
    for stage in (1, 2):
        calls = zl.launch(one_step, name, stage, ranks=2, device="cpu").trace.collectives.query("rank == 0")
        laps_by_stage.append((calls["numel"] * (1 + (calls["op"] == "all_reduce"))).sum() / 10_100)
    return laps_by_stage


@pytest.mark.peer
def test_deepspeed_sends_half_as_much_again_at_stages_1_and_2():
    """Plain data parallelism's all-reduce sends the model twice."""
    assert sent("zmoe_lab") == pytest.approx([2, 2], rel=0.01)
    assert sent("deepspeed") == pytest.approx([3, 3], rel=0.01)


def test_our_column(ranks):
    assert ranks(1, "cpu").run(measure, "zmoe_lab")[0] == {
        "slots": 60,
        "padding": 0,
        "scale": 256,
        "skipped": 1,
    }


@pytest.mark.peer
def test_deepspeeds_column():
    theirs = zl.launch(measure, "deepspeed", ranks=1, device="cpu")[0]
    assert theirs == {"slots": 61, "padding": 4, "scale": 128, "skipped": 0}
