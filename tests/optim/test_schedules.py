import json

import pytest
import torch

from tests.peers import import_deepspeed
from zmoe_lab.optim import SCHEDULERS, build_scheduler

CYCLE = {"cycle_min_lr": 0.1, "cycle_max_lr": 0.5}
CASES = [
    ("WarmupLR", {}),
    ("WarmupLR", {"warmup_num_steps": 1, "warmup_max_lr": 0.3}),
    ("WarmupLR", {"warmup_num_steps": 7, "warmup_min_lr": [0.01, 0.02], "warmup_type": "linear"}),
    ("WarmupDecayLR", {"warmup_num_steps": 5, "total_num_steps": 20}),
    ("WarmupDecayLR", {"warmup_num_steps": 9, "total_num_steps": 4, "warmup_min_lr": 1e-4}),
    ("WarmupCosineLR", {"warmup_num_steps": 5, "total_num_steps": 20}),
    ("WarmupCosineLR", {"warmup_num_steps": 4, "total_num_steps": 15, "warmup_min_ratio": 0.2}),
    ("WarmupCosineLR", {"warmup_num_steps": 4, "total_num_steps": 4, "warmup_type": "linear"}),
    ("OneCycle", CYCLE | {"cycle_first_step_size": 6}),
    ("OneCycle", CYCLE | {"cycle_first_step_size": 6, "cycle_second_step_size": 0, "cycle_momentum": False}),
    (
        "OneCycle",
        CYCLE | {"cycle_first_step_size": 7, "cycle_second_step_size": 11, "cycle_first_stair_count": 3},
    ),
    ("OneCycle", CYCLE | {"cycle_first_step_size": 4, "decay_step_size": 3, "decay_lr_rate": 0.5}),
    ("OneCycle", CYCLE | {"cycle_first_step_size": 4, "decay_step_size": 3, "decay_mom_rate": 0.01}),
]
TORCH_CASES = [
    ("ConstantLR", {"total_iters": 9}),
    ("CosineAnnealingLR", {"T_max": 20}),
    ("CosineAnnealingWarmRestarts", {"T_0": 4}),
    ("ExponentialLR", {"gamma": 0.9}),
    ("LinearLR", {"total_iters": 9}),
    ("PolynomialLR", {"total_iters": 20}),
    ("StepLR", {"step_size": 4}),
]


def make_optimizer():
    return torch.optim.Adam([{"params": [torch.zeros(1)], "lr": lr} for lr in (1.0, 0.5)])


def used(scheduler, steps):
    """Each group's rate and betas at each optimizer step."""
    rows = []
    for _ in range(steps):
        rows.append([x for group in scheduler.optimizer.param_groups for x in (group["lr"], *group["betas"])])
        scheduler.optimizer.step()
        scheduler.step()
    return torch.tensor(rows, dtype=torch.float64)


@pytest.mark.parametrize(
    ("name", "params", "rates"),
    [
        ("WarmupLR", {"warmup_num_steps": 4}, [0, 0, 0.5, 0.79248, 1, 1, 1]),
        ("WarmupLR", {"warmup_num_steps": 4, "warmup_type": "linear"}, [0, 0, 0.25, 0.5, 0.75, 1, 1]),
        (
            "WarmupDecayLR",
            {"warmup_num_steps": 2, "total_num_steps": 4, "warmup_min_lr": 1, "warmup_max_lr": 3},
            [1, 1, 3, 3, 2, 1, 1],
        ),
        (
            "WarmupCosineLR",
            {"warmup_num_steps": 2, "total_num_steps": 5, "warmup_min_ratio": 0.5, "cos_min_ratio": 0.2},
            [0, 0.5, 1, 0.8, 0.4, 0.2, 0.2],
        ),
        (
            "OneCycle",
            CYCLE | {"cycle_first_step_size": 2, "decay_step_size": 1, "decay_lr_rate": 1},
            [0.1, 0.3, 0.5, 0.3, 0.1, 0.05, 0.1 / 3],
        ),
    ],
)
def test_rates_worked_out_on_paper(name, params, rates):
    assert used(build_scheduler(name, make_optimizer(), params), 7)[:, 0].tolist() == pytest.approx(
        rates, 1e-5
    )


@pytest.mark.parametrize(("name", "params"), CASES + TORCH_CASES)
def test_resumes_from_json(name, params):
    whole = used(build_scheduler(name, make_optimizer(), params), 15)
    first, second = (build_scheduler(name, make_optimizer(), params) for _ in range(2))
    used(first, 6)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    if (name, params) in TORCH_CASES:  # these keep the current rate in the optimizer
        second.optimizer.load_state_dict(first.optimizer.state_dict())
    assert second.get_last_lr() == [group["lr"] for group in first.optimizer.param_groups]
    assert torch.equal(used(second, 9), whole[6:])


def test_every_schedule_has_a_case():
    assert {name for name, _ in CASES + TORCH_CASES} == set(SCHEDULERS)


def test_one_cycle_leaves_an_optimizer_without_betas_alone():
    optimizer = torch.optim.SGD([torch.zeros(1)], momentum=0.5)
    build_scheduler("OneCycle", optimizer, CYCLE).step()
    assert "betas" not in optimizer.param_groups[0]


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("Warmup", {}, "choose from WarmupLR"),
        ("WarmupLR", {"warmup_max_lr": [1, 2, 3]}, "3 values, but the optimizer has 2 parameter groups"),
        ("WarmupLR", {"warmup_num_steps": 0}, "1 or more"),
        ("WarmupLR", {"warmup_type": "cosine"}, "'log' or 'linear'"),
        ("OneCycle", CYCLE | {"cycle_first_step_size": 0}, "1 or more"),
    ],
)
def test_bad_arguments(name, params, message):
    with pytest.raises(ValueError, match=message):
        build_scheduler(name, make_optimizer(), params)


@pytest.mark.peer
@pytest.mark.parametrize(("name", "params"), CASES)
def test_every_step_matches_deepspeed(name, params):
    theirs = getattr(import_deepspeed().runtime.lr_schedules, name)(make_optimizer(), **params)
    ours = build_scheduler(name, make_optimizer(), params)
    torch.testing.assert_close(used(ours, 40), used(theirs, 40), rtol=1e-12, atol=1e-15)
