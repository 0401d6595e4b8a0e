"""The config's optimizer, the user's own, schedulers and the loader."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests.engine import harness, reference
from zmoe_lab.engine.plain_adam import adam_step


def chosen(kind, params, offload):
    config = {**harness.config(offload=offload), "optimizer": {"type": kind, "params": params}}
    optimizer = zl.initialize(model=reference.Net(), config=config)[1]
    group = optimizer.param_groups[0]
    decoupled = group["decoupled_weight_decay"]
    return type(optimizer).__name__, bool(group.get("fused")), decoupled, group["params"][0].device.type


@pytest.mark.parametrize(
    ("kind", "params", "offload", "expected"),
    [
        ("Adam", {}, "", ("AdamW", True, True, "lab")),
        ("adam", {"adam_w_mode": False}, "", ("Adam", True, False, "lab")),
        ("Adam", {}, "optimizer", ("CPUAdam", False, True, "cpu")),
        ("Adam", {"adam_w_mode": False}, "optimizer", ("CPUAdam", False, False, "cpu")),
        ("AdamW", {"torch_adam": True}, "optimizer", ("AdamW", False, True, "cpu")),
        ("Adam", {"torch_adam": True, "adam_w_mode": False}, "", ("Adam", False, False, "lab")),
    ],
)
def test_the_config_picks_the_optimizer(ranks, kind, params, offload, expected):
    assert ranks(1).run(chosen, kind, params, offload)[0] == expected


def two_groups(model):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    return [
        {"params": matrices},
        {"params": [p for p in model.parameters() if p.dim() == 1], "lr": 0.2, "weight_decay": 0},
    ]


def own_optimizer(make, settings):
    scenario = harness.moe_scenario(2, **settings)
    model = scenario.ours()
    model.load_state_dict(reference.distinct_weights(scenario.plain()))
    optimizer = make(two_groups(model))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    config = {key: value for key, value in scenario.config.items() if key != "optimizer"}
    engine, *returned = zl.initialize(None, model, optimizer, lr_scheduler=scheduler, config=config)
    assert returned == [optimizer, None, scheduler]
    for step in range(3):
        harness.micro_step(engine, (reference.batch(dist.get_rank(), step, 0),))
    return harness.pieces(engine, "master")


@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.SGD, lr=0.5, momentum=0.9, nesterov=True, weight_decay=0.1),
        partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.01),
        partial(torch.optim.RMSprop, lr=0.1, eps=0.01, centered=True),
    ],
    ids=lambda make: make.func.__name__,
)
@pytest.mark.parametrize("settings", [{"stage": 1}, {"stage": 3, "offload": "optimizer"}], ids=str)
def test_a_users_optimizer_groups_and_scheduler(ranks, make, settings):
    ours = harness.assemble(ranks(2).run(own_optimizer, make, settings))
    plain = harness.moe_scenario(2).plain()
    plain.load_state_dict(reference.distinct_weights(plain))
    optimizer = make(two_groups(plain))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    for step in range(3):
        optimizer.zero_grad(set_to_none=False)
        (sum(plain(reference.batch(rank, step, 0)) for rank in range(2)) / 2).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), harness.CLIP)
        optimizer.step()
        scheduler.step()
    for name, param in plain.named_parameters():
        torch.testing.assert_close(ours[name].float(), param.detach(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("offload", ["", "optimizer"])
def test_the_plain_adam_part_is_adam(ranks, offload):
    scenario = harness.moe_scenario(2, offload=offload)
    scenario.options = {"parts": zl.Parts(adam_step=adam_step)}
    harness.check(ranks(2), scenario)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(25))


def loaded(data):
    config = {**harness.config(), "train_micro_batch_size_per_gpu": 4}
    loader = zl.initialize(model=reference.Net(), training_data=data, config=config)[2]
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("data", [list(range(24)), Stream()], ids=["sequence", "stream"])
def test_each_rank_loads_its_own_share(ranks, data):
    batches = list(ranks(3).run(loaded, data))
    assert [[len(batch) for batch in mine] for mine in batches] == [[4, 4]] * 3
    assert sorted(item for mine in batches for batch in mine for item in batch) == list(range(24))
