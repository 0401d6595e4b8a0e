"""Loss scaling, and steps that all ranks skip together."""

import math

import pytest
import torch
import torch.distributed as dist

from tests.engine import harness, reference
from zmoe_lab import events


def overflow_in_one_expert(settings):
    scenario = harness.moe_scenario(2, accumulation=2, **settings)
    scenario.config["fp16"].update(hysteresis=1, loss_scale_window=1)
    scenario.config["scheduler"] = {
        "type": "WarmupLR",
        "params": {"warmup_min_lr": 1e-3, "warmup_max_lr": 1e-2},
    }
    engine = harness.start(scenario)
    skips, history, is_last = [], [], dist.get_rank() == dist.get_world_size() - 1
    engine.hooks.subscribe(lambda event: isinstance(event, events.StepSkipped) and skips.append(event))

    def spoil(grad):
        spoiled = is_last and (engine.global_steps, engine.micro) == (1, 0)
        return grad * math.inf if spoiled else grad

    next(engine.module.second.experts.parameters()).register_hook(spoil)
    for step in range(4):
        for micro in range(2):
            harness.micro_step(engine, (reference.batch(dist.get_rank(), step, micro),))
        masters = torch.cat([piece for _, _, piece, _ in harness.pieces(engine, "master").values()])
        history.append((masters, engine.loss_scale, engine.get_lr()[0]))
    counts = {int(state["step"]) for state in engine.optimizer.state.values()}
    return history, len(skips), engine.skipped_steps, engine.global_steps, counts


@pytest.mark.parametrize(
    ("world", "settings"),
    [
        (2, {"stage": 0, "precision": "fp16"}),
        (4, {"stage": 2, "precision": "fp16", "offload": "optimizer"}),
        (2, {"stage": 3, "precision": "bf16"}),
        (2, {"stage": 1, "precision": "fp32"}),
    ],
    ids=str,
)
def test_all_ranks_skip_a_step_that_one_rank_spoiled(ranks, world, settings):
    for history, announced, skipped, steps, counts in ranks(world).run(overflow_in_one_expert, settings):
        masters, scales, rates = zip(*history, strict=True)
        assert (announced, skipped, steps, counts) == (1, 1, 4, {3}), "the spoiled step was not skipped"
        assert torch.equal(masters[0], masters[1])
        assert rates[0] == rates[1] != rates[2]
        assert not torch.equal(masters[1], masters[2])
        assert masters[3].isfinite().all()
        assert scales == ((1024, 512, 512, 1024) if settings["precision"] == "fp16" else (1, 1, 1, 1))


def test_a_static_loss_scale(ranks):
    scenario = harness.moe_scenario(2, precision="fp16")
    scenario.config["fp16"] = {"enabled": True, "loss_scale": 128}
    results, _ = harness.check(ranks(2), scenario)
    assert {step["event"].loss_scale for step in results[0]["steps"]} == {128}


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize(
    "setting", [{"communication_data_type": "fp32"}, {"data_types": {"grad_accum_dtype": "fp32"}}], ids=str
)
def test_wider_types_for_the_reduction(ranks, stage, setting):
    scenario = harness.moe_scenario(2, stage=stage, precision="bf16", accumulation=3)
    scenario.config.update(setting)
    scenario.steps = 2
    results, _ = harness.check(ranks(2), scenario, traced=stage == 2)
    assert {piece.dtype for _, _, piece, _ in results[0]["steps"][0]["grads"].values()} == {torch.float32}


def tiny_updates():
    scenario = harness.moe_scenario(1, precision="bf16")
    scenario.config["optimizer"]["params"] = {"lr": 1e-6}
    engine = harness.start(scenario)
    shard = engine.shards["middle.weight"]
    before = shard.master.cpu()
    harness.micro_step(engine, (reference.batch(0, 0, 0),))
    return before, shard.master, shard.sharded


def test_masters_keep_updates_too_small_for_bf16(ranks):
    before, master, working = ranks(1).run(tiny_updates)[0]
    assert (master != before).all()
    assert torch.equal(working, master.bfloat16())


def autocast_types():
    scenario = harness.moe_scenario(2, stage=3)
    scenario.config["torch_autocast"] = {"enabled": True, "dtype": "bfloat16"}
    engine, seen = harness.start(scenario), {}
    for name in ("middle", "first.gate"):
        engine.module.get_submodule(name).register_forward_hook(
            lambda m, a, out, n=name: seen.update({n: out.dtype})
        )
    harness.micro_step(engine, (reference.batch(dist.get_rank(), 0, 0),))
    return seen, engine.get_global_grad_norm()


def test_autocast_leaves_the_router_in_fp32(ranks):
    seen, norm = ranks(2).run(autocast_types)[0]
    assert seen == {"middle": torch.bfloat16, "first.gate": torch.float32}
    assert 0 < norm < math.inf
