"""`read_config` says which of the optimizer's settings a schedule replaces."""

import warnings

import pytest
import torch

import zmoe_lab as zl
from zmoe_lab.engine.config import choices
from zmoe_lab.optim import SCHEDULERS, build_scheduler

LR = "optimizer.params.lr"
REQUIRED = {"cycle_min_lr": 0.1, "cycle_max_lr": 0.2, "gamma": 0.9}
SETTINGS = {
    "AdamW": {"lr": (5e-7, 6e-7), "betas": ((0.7, 0.95), (0.6, 0.94)), "eps": (1e-8, 1e-7)},
    "NAdam": {"lr": (5e-7, 6e-7), "betas": ((0.7, 0.95), (0.6, 0.94))},
    "SGD": {"lr": (5e-7, 6e-7), "momentum": (0.7, 0.6)},
}


def overridden(optimizer, settings, schedule, params, auto=None):
    config = {"optimizer": {"type": optimizer, "params": settings}}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        read = zl.read_config(config | {"scheduler": {"type": schedule, "params": params}}, auto)
    assert not read.ignored.keys() & read.honoured.keys()
    assert [all(key in str(one.message) for key in read.ignored) for one in caught] == [True] * bool(
        read.ignored
    )
    return read.ignored


def really_used(optimizer, settings, schedule, params):
    real = getattr(torch.optim, optimizer)([torch.zeros(1)], **settings)
    scheduler = build_scheduler(schedule, real, params)
    for _ in range(3):
        real.step()
        scheduler.step()
    return real.param_groups[0]


@pytest.mark.parametrize("optimizer", SETTINGS)
@pytest.mark.parametrize(
    ("schedule", "more"),
    [
        *((name, {}) for name in SCHEDULERS),
        ("WarmupLR", {"warmup_max_lr": 0.1}),
        ("WarmupDecayLR", {"warmup_max_lr": [0.1]}),
        ("OneCycle", {"cycle_momentum": False}),
    ],
)
def test_it_names_exactly_the_settings_that_have_no_effect(optimizer, schedule, more):
    params = {name: REQUIRED.get(name, 10) for name in choices.required_scheduler_arguments(schedule)} | more
    twins = [{name: pair[n] for name, pair in SETTINGS[optimizer].items()} for n in (0, 1)]
    first, second = (really_used(optimizer, settings, schedule, params) for settings in twins)
    lost = {f"optimizer.params.{name}" for name in twins[0] if first[name] == second[name]}
    assert set(overridden(optimizer, twins[0], schedule, params)) == lost


def test_a_schedule_that_reaches_the_optimizers_rate_overrides_nothing():
    def said(lr, peak, auto=None):
        params = {"total_num_steps": 9} | ({"warmup_max_lr": peak} if peak else {})
        return overridden("AdamW", {"lr": lr}, "WarmupDecayLR", params, auto).get(LR, "")

    assert said(5e-7, 5e-7) == said(5e-7, "auto") == said("auto", "auto") == said(0.001, None) == ""
    assert said("auto", 0.1, {LR: 0.1}) == ""
    assert "which is 0.001 by default, and not to 5e-07" in said(5e-7, None)
    assert "which is 0.2, and not to 0.1" in said(0.1, "auto", {"scheduler.params.warmup_max_lr": 0.2})
    assert said("auto", None)
