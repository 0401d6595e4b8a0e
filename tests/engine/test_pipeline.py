"""Offload's copies overlap with other work, on the modelled clock. `test_parity.py` has the arithmetic."""

from dataclasses import replace

import pytest
import torch

import zmoe_lab as zl
from tests.benchmarks.pipeline import steady_step, update_times
from tests.engine import harness
from zmoe_lab.device import current
from zmoe_lab.models import GPTConfig
from zmoe_lab.views.scenes import intervals

SHAPE = GPTConfig(width=32, layers=4, context=8)
OFFLOAD = {"device": "cpu"}


def test_the_update_takes_little_more_than_its_longest_part(ranks):
    zero = {"stage": 2, "reduce_bucket_size": 5000, "offload_optimizer": OFFLOAD}
    hardware = replace(zl.Lab().hardware, launch_us=1, copy_us=1)  # or so small a model is bound by launches
    run = ranks(2).run(on_hardware, hardware, SHAPE, (2, 9), zero)
    whole, parts = update_times(run.trace)
    assert whole < 1.2 * max(parts.values()) < 0.8 * sum(parts.values())


def on_hardware(profile, *args):
    lab = current()
    before = lab.options
    lab.configure(replace(before, profile=profile))
    try:
        steady_step(*args)
    finally:
        lab.configure(before)


def test_a_prefetched_upload_overlaps_with_compute(ranks):
    zero = {"stage": 3, "offload_param": OFFLOAD, "stage3_param_persistence_threshold": 500}
    zero |= {"stage3_prefetch_bucket_size": 15_000, "stage3_max_reuse_distance": 0}
    trace = ranks(2).run(steady_step, replace(SHAPE, context=64), (16, 65), zero).trace
    uploads, kernels = (
        intervals.merged(rows["start_us"].to_numpy(), rows["end_us"].to_numpy())
        for rows in (
            trace.transfers.query("rank == 0 and phase == 'forward'"),
            trace.kernels.query("rank == 0"),
        )
    )
    # The first layer's uploads have no compute before them to overlap with.
    assert intervals.covered(*intervals.outside(uploads, kernels)) < 0.5 * intervals.covered(*uploads)


def clamped_by_a_hook():
    engine = harness.start(harness.moe_scenario(2, offload="optimizer"))

    def clamp(optimizer, *_):
        for master in optimizer.param_groups[0]["params"]:
            master.clamp_(-0.1, 0.1)

    engine.optimizer.register_step_post_hook(clamp)
    harness.micro_step(engine, harness.default_inputs(0, 0, 0))
    return max(param.abs().max().item() for param in engine.parameters())


def test_what_a_step_hook_does_to_the_weights_reaches_the_device(ranks):
    assert max(ranks(2).run(clamped_by_a_hook)) == pytest.approx(0.1)


def test_a_step_hook_on_one_rank_keeps_the_ranks_in_step(ranks):
    def train(hooked):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
        zero = {"stage": 2, "reduce_bucket_size": 150, "offload_optimizer": {"device": "cpu"}}
        engine = zl.initialize(
            model=model, config={"optimizer": {"type": "AdamW"}, "zero_optimization": zero}
        )[0]
        if engine.global_rank in hooked:
            engine.optimizer.register_step_post_hook(lambda *_: None)
        engine.backward(engine(torch.ones(1, 8, device=engine.device)).sum())
        engine.step()
        return [param.tolist() for param in model.parameters()]

    assert list(ranks(2).run(train, [0])) == list(ranks(2).run(train, []))


def test_cpuadam_in_batches_takes_the_same_step():
    def stepped(**options):
        torch.manual_seed(0)
        optimizer = zl.CPUAdam([{"params": params[:2]}, {"params": params[2:], "lr": 0.5}])
        for param in params:
            param.copy_(torch.randn(5)).grad = torch.randn(5)
        optimizer.step(**options)
        return torch.stack(params)

    def in_batches(update):
        before = torch.stack(params)
        update(params[1:3])
        assert (torch.stack(params) != before).any(dim=1).tolist() == [False, True, True, False]
        update(params[:2])

    params = [torch.zeros(5) for _ in range(4)]
    assert torch.equal(stepped(), stepped(in_batches=in_batches))
