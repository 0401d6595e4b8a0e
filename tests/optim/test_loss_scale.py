import itertools
import json
import random

import pytest

from tests.peers import import_deepspeed
from zmoe_lab.optim import LossScaler


def scales(scaler, steps):
    """The scale after each step, where "x" is an overflow."""
    return [scaler.update(step == "x") or scaler.scale for step in steps]


def test_a_static_scale_never_moves():
    scaler = LossScaler(128, window=1)
    scaler.load_state_dict(LossScaler(4, dynamic=True).state_dict())
    assert scales(scaler, "xxx...") == [128] * 6


def test_hysteresis_forgives_the_first_overflow_until_the_scale_grows():
    assert scales(LossScaler(16, True, window=2), "x.xx...xx") == [16, 16, 8, 4, 4, 4, 8, 8, 4]


def test_consecutive_hysteresis_forgives_every_lone_overflow():
    assert scales(LossScaler(16, True, consecutive_hysteresis=True), "x.x.xx") == [16, 16, 16, 16, 16, 8]


def test_an_overflow_at_the_minimum_is_an_error():
    scaler = LossScaler(8, True, hysteresis=1, minimum=3)
    assert scales(scaler, "xx") == [4, 3]
    with pytest.raises(FloatingPointError, match="minimum loss scale, 3"):
        scaler.update(True)


def test_resumes_from_json_at_any_step():
    steps = "x.x....x...xx....."
    whole = scales(LossScaler(64, True, window=2), steps)
    for cut in range(len(steps)):
        first, second = LossScaler(64, True, window=2), LossScaler(64, True, window=2)
        scales(first, steps[:cut])
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert scales(second, steps[cut:]) == whole[cut:]


@pytest.mark.peer
def test_every_step_matches_deepspeed(monkeypatch):
    module = import_deepspeed().runtime.fp16.loss_scaler
    monkeypatch.setattr(module.dist, "get_rank", lambda: 1)  # only rank 0 logs
    chance = random.Random(0)
    for window, hysteresis, consecutive in itertools.product([1, 2, 5], [1, 2, 3], [False, True]):
        theirs = module.DynamicLossScaler(2.0**100, window, 1, hysteresis, consecutive)
        ours = LossScaler(2.0**100, True, window, hysteresis, consecutive)
        for _ in range(200):
            overflow = chance.random() < 0.3
            theirs.update_scale(overflow)
            ours.update(overflow)
            assert ours.scale == theirs.cur_scale


@pytest.mark.parametrize("wrong", [{"initial": 0}, {"minimum": 0}, {"window": 0}])
def test_settings_that_would_zero_the_gradient_are_refused(wrong):
    with pytest.raises(ValueError, match="positive"):
        LossScaler(**{"initial": 8, "dynamic": True} | wrong)
