"""A resumed run is the run that was never interrupted."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler

import zmoe_lab as zl
from tests.engine import harness, reference
from tests.state import common


class Noisy(reference.Net):
    """Everything that a checkpoint could forget: randomness, ties, frozen weights, buffers, extra state."""

    def __init__(self, ep):
        super().__init__(harness.our_moe(ep, k=1, use_rts=True, noisy_gate_policy="RSample"))
        self.middle = nn.Sequential(nn.Dropout(0.3), self.middle, nn.BatchNorm1d(reference.WIDTH))
        self.middle[1].weight.requires_grad_(False)
        self.head.weight = self.embed.weight
        for expert in self.first.experts:
            expert.register_buffer("mark", torch.rand(2))
        self.calls = 0

    def forward(self, tokens):
        self.calls += 1
        return super().forward(tokens) * (1 + random.random() + np.random.rand()) + self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def start_noisy(seed, ep, settings, optimizer=None, scheduler=None):
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(seed + dist.get_rank())
    model, config = Noisy(ep), harness.config(**settings)
    config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_num_steps": 9, "warmup_max_lr": 0.05}}
    config["fp16"] |= {"initial_scale_power": 22, "hysteresis": 1, "loss_scale_window": 2}
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1 * seed},
        {"params": [p for p in model.parameters() if p.dim() == 1]},
    ]
    return zl.initialize(None, model, optimizer, groups, lr_scheduler=scheduler, config=config)[0]


def resume(folder, *how):
    def finish(engine):
        losses = common.train(engine, 2)
        facts = losses, engine.global_steps, engine.skipped_steps, engine.loss_scale, engine.get_lr()
        state = engine.full_state_dict()
        return (facts, state.pop("_extra_state")), state | {"own": engine.module.middle[2].running_mean.cpu()}

    first = start_noisy(1, *how)
    common.train(first, 2)
    first.save_checkpoint(folder, client_state={"rank": dist.get_rank()})
    expected = finish(first)

    second = start_noisy(2, *how)
    common.backward(second)  # a gradient that must not survive
    assert second.load_checkpoint(folder) == (str(folder / "global_step2"), {"rank": dist.get_rank()})
    actual = finish(second)
    assert actual[0] == expected[0]
    common.assert_equal(actual[1], expected[1])
    return second.skipped_steps


@pytest.mark.parametrize(
    ("world", "ep", "settings"),
    [
        (2, 2, {"stage": 0}),
        (3, 1, {"stage": 1, "precision": "fp16"}),
        (2, 1, {"stage": 2, "offload": "optimizer", "precision": "bf16", "accumulation": 2}),
        (2, 2, {"stage": 3, "offload": "optimizer+param", "precision": "bf16"}),
        pytest.param(
            4,
            2,
            {"stage": 3, "offload": "optimizer+param", "precision": "bf16"},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_resuming_is_bit_exact(ranks, tmp_path, world, ep, settings):
    skipped = ranks(world).run(resume, tmp_path, ep, settings)[0]
    assert (skipped > 0) == (settings.get("precision") == "fp16")


def warm_then_steps(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.MultiStepLR(optimizer, [2])]
    return lr_scheduler.SequentialLR(optimizer, parts, [1])


@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [
        (
            partial(torch.optim.SGD, lr=0.1, momentum=0.9),
            partial(lr_scheduler.OneCycleLR, max_lr=1, total_steps=9),
        ),
        (torch.optim.NAdam, warm_then_steps),
        (torch.optim.Adagrad, partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 0.5**step)),
    ],
    ids=["SGD", "NAdam", "Adagrad"],
)
def test_torchs_optimizers_and_schedulers_resume(ranks, tmp_path, optimizer, scheduler):
    ranks(1).run(resume, tmp_path, 1, {"stage": 1}, optimizer, scheduler)


def train_on_eight_batches(folder, ep, settings, resumes):
    """Each step takes the same eight micro-batches, however they are spread over ranks and time."""
    engine, rank, world = common.start(ep, **settings), dist.get_rank(), dist.get_world_size()
    if resumes:
        engine.load_checkpoint(folder)
    while engine.global_steps < 3:
        if engine.global_steps == 2:
            before = common.read(engine), common.read(engine, zl.safe_get_full_optimizer_state, "exp_avg_sq")
            if not resumes:
                engine.save_checkpoint(folder)
        batch = reference.batch(rank + world * engine.micro, engine.global_steps, 0)
        engine.backward(engine(batch.to(engine.device)))
        if engine.global_steps == 2 and engine.is_gradient_accumulation_boundary():
            grads = common.read(engine, zl.safe_get_full_grad)
        engine.step()
    return *before, grads, common.read(engine)


def test_resuming_on_another_layout_has_parity(ranks, tmp_path):
    def run(world, ep, resumes, **settings):
        results = ranks(world).run(train_on_eight_batches, tmp_path, ep, settings, resumes)
        return [common.merged(parts) for parts in zip(*results, strict=True)]

    weights, moments, grads, after = run(4, 2, False, stage=3, accumulation=1)
    for resumed in (
        run(2, 1, True, stage=2, accumulation=2),
        run(4, 4, True, stage=0, offload="optimizer", accumulation=1),
    ):
        common.assert_equal(resumed[0], weights)
        common.assert_equal(resumed[1], moments)
        for name, grad in grads.items():
            assert (resumed[2][name] - grad).norm() <= 1e-5 * grad.norm() + 1e-7 * reference.norm(grads)
            change = after[name] - weights[name]
            assert (resumed[3][name] - after[name]).norm() <= 1e-5 * change.norm() + 1e-7 * after[name].norm()
    common.assert_equal(zl.get_fp32_state_dict_from_zero_checkpoint(tmp_path), weights)


def save_many(folder):
    model = reference.Net()
    model.load_state_dict(reference.distinct_weights(model))
    zl.initialize(model=model, config=harness.config(stage=3))[0].save_checkpoint(folder)


def load_few(folder):
    engine = zl.initialize(model=reference.Net(), config=harness.config(stage=1))[0]
    engine.load_checkpoint(folder)
    return common.working(engine)


@pytest.mark.exhaustive
def test_twelve_shards_keep_their_order(ranks, tmp_path):
    """Sorted as text, shard 10 comes before shard 2."""
    zl.launch(save_many, tmp_path, ranks=12, device="cpu")
    expected = reference.distinct_weights(reference.Net())
    common.assert_equal(common.merged(ranks(3).run(load_few, tmp_path)), expected)
    common.assert_equal(zl.get_fp32_state_dict_from_zero_checkpoint(tmp_path), expected)


def export(folder):
    engine = start_noisy(1, 2, {"stage": 3, "precision": "bf16"})
    common.train(engine, 1)
    engine.save_checkpoint(folder, "best", save_latest=False)
    return engine.full_state_dict(rank=3), common.read(engine)


def test_both_exports_are_one_plain_state_dict(ranks, tmp_path):
    from zmoe_lab.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    exports, weights = zip(*ranks(4).run(export, tmp_path), strict=True)
    assert exports[:3] == ({}, {}, {})
    live, saved = exports[3], get_fp32_state_dict_from_zero_checkpoint(tmp_path, "best")
    Noisy(1).load_state_dict(saved)
    assert live.pop("_extra_state") == saved.pop("_extra_state") == {"calls": 1}
    common.assert_equal(live, saved)
    common.assert_equal({name: saved[name] for name in common.merged(weights)}, common.merged(weights))
    assert saved["head.weight"] is saved["embed.weight"]
    trained = get_fp32_state_dict_from_zero_checkpoint(tmp_path / "best", exclude_frozen_parameters=True)
    assert saved.keys() - trained.keys() == {"middle.1.weight"}
    assert not (tmp_path / "latest").exists()


def load_parts(folder):
    first = start_noisy(1, 1, {"stage": 2})
    common.train(first, 3)
    first.save_checkpoint(folder)

    def loaded(**options):
        engine = start_noisy(2, 1, {"stage": 2})
        engine.load_checkpoint(folder, **options)
        common.assert_equal(common.read(engine), common.read(first))
        return engine.global_steps, bool(engine.optimizer.state), engine.get_lr() == first.get_lr()

    assert loaded() == (3, True, True)
    assert loaded(load_optimizer_states=False) == (3, False, True)
    assert loaded(load_lr_scheduler_states=False) == (3, True, False)
    assert loaded(load_module_only=True) == (0, False, False)
    with pytest.warns(UserWarning, match="no checkpoint was loaded"):
        assert first.load_checkpoint(folder / "new") == (None, None)


def test_parts_can_be_left_out(ranks, tmp_path):
    ranks(1).run(load_parts, tmp_path)


def refusals(folder):
    engine = common.start(2, accumulation=2)
    engine.save_checkpoint(folder)
    with pytest.raises(zl.CheckpointError, match=r"client_state\['args'\]\[0\] is a range"):
        engine.save_checkpoint(folder, "a", {"args": [range(2) if dist.get_rank() else 0]})
    for value in (np.array(["a"]), torch.eye(2).to_sparse(), torch.ones(1, dtype=torch.complex128)):
        with pytest.raises(zl.CheckpointError, match=r"client_state\['x'\] .* safetensors"):
            engine.save_checkpoint(folder, "a", {"x": value})
    with pytest.raises(zl.CheckpointError, match="could not be written"):
        engine.save_checkpoint(folder, "long" * 100)
    with pytest.raises(zl.CheckpointError, match="is a file"):
        engine.load_checkpoint(folder / "latest")
    with pytest.raises(zl.CheckpointError, match="plain folder name"):
        engine.save_checkpoint(folder, "../b")
    with pytest.raises(zl.RankMismatchError, match="save the checkpoint '1'"):
        engine.save_checkpoint(folder, dist.get_rank())
    for action in (lambda: common.backward(engine), engine.step):
        action()
        with pytest.raises(zl.CheckpointError, match="Gradients are waiting"):
            engine.save_checkpoint(folder, "c")
    assert {path.name for path in folder.iterdir()} == {"latest", "global_step0"}

    def refused(words, model, optimizer=None, **options):
        other = zl.initialize(model=model, optimizer=optimizer, config=harness.config())[0]
        before = common.read(other)
        with pytest.raises(zl.CheckpointError, match=words):
            other.load_checkpoint(folder, **options)
        common.assert_equal(common.read(other), before)
        return other

    net = partial(reference.Net, harness.our_moe(2))
    refused("optimizer is Adam, and this engine's is SGD", net(), torch.optim.SGD)
    refused(r"manifest\.json is missing", net(), tag="nothing")
    wider = net()
    wider.head = nn.Linear(10, 14)
    refused(r"head.weight was saved with the shape \(13, 10\), and now has \(14, 10\)", wider)
    dense = refused(r"lacks first\.0\.bias.* also holds first\.experts\.0", reference.Net())
    dense.load_checkpoint(folder, load_module_strict=False)
    assert torch.equal(common.read(dense)["head.weight"], common.weights()["head.weight"])


def test_what_would_lose_or_mix_state_is_refused_on_all_ranks(ranks, tmp_path):
    ranks(2).run(refusals, tmp_path)


def load_in_inference_mode(folder):
    engine = common.start(2, stage=3)
    common.train(engine, 1)
    engine.save_checkpoint(folder)
    expected = common.train(engine, 2)
    with torch.inference_mode():
        engine.load_checkpoint(folder)
    assert common.train(engine, 2) == expected


def save_under_a_wrapper(folder):
    def build(wrap):
        return nn.Sequential(wrap(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))))

    wrapped = zl.initialize(model=build(checkpoint_wrapper), config=harness.config(stage=3))[0]
    wrapped.save_checkpoint(folder)
    build(checkpoint_wrapper).load_state_dict(zl.get_fp32_state_dict_from_zero_checkpoint(folder))
    plain = zl.initialize(model=build(lambda module: module), config=harness.config())[0]
    plain.load_checkpoint(folder)
    common.assert_equal(plain.full_state_dict(), wrapped.full_state_dict())


def fail_in_the_models_own_code(folder):
    def refuse(module, keys):
        if dist.get_rank():
            raise KeyError("calls")

    engine = start_noisy(1, 2, {"stage": 1})
    engine.save_checkpoint(folder)
    common.train(engine, 1)
    before, norm = engine.module.calls, engine.module.middle[2]
    mean = norm.running_mean.clone()
    norm.register_load_state_dict_post_hook(refuse)
    with pytest.raises(zl.CheckpointError, match=r"nothing was changed\. KeyError"):
        engine.load_checkpoint(folder)
    assert (engine.module.calls, engine.global_steps) == (before, 1)
    assert torch.equal(norm.running_mean, mean)


def interrupt_a_load(folder):
    def interrupt(event):
        if isinstance(event, zl.events.WeightsEdited):
            raise KeyboardInterrupt

    engine = zl.initialize(model=nn.Linear(3, 3), config=harness.config(stage=2))[0]
    engine.save_checkpoint(folder)
    engine.backward(engine(torch.ones(2, 3).to(engine.device)).sum())
    engine.subscribe(interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.load_checkpoint(folder)
    with pytest.raises(RuntimeError, match="no reduced gradient"):  # it belonged to the old weights
        engine.step()


@pytest.mark.parametrize(
    "scenario", [load_in_inference_mode, save_under_a_wrapper, fail_in_the_models_own_code, interrupt_a_load]
)
def test_less_usual_uses(ranks, tmp_path, scenario):
    ranks(2).run(scenario, tmp_path)
