from itertools import product

import pytest

import zmoe_lab as zl
from zmoe_lab.apps.playground_run import CHOICES, PlaygroundRun


def offered(control):
    return [value for _, value in control.options]


@pytest.fixture(scope="module")
def playground():
    return zl.playground(ranks=2, stage=3, offload="all")


@pytest.mark.exhaustive
def test_each_control_reruns_the_engine_and_redraws(playground):
    assert playground.trace.info.offload_param
    for name, value, took_effect in [
        ("precision", "fp16", lambda trace: "float16" in trace.info.dtype and not trace.steps.skipped.any()),
        ("bucket_size", 3_000, lambda trace: set(trace.buckets.capacity) == {3_000}),
        ("stage", 1, lambda trace: trace.info.stage == 1 and not trace.info.offload_param),
        ("offload", "none", lambda trace: not trace.info.offload_optimizer),
        ("ranks", 1, lambda trace: trace.info.ranks == [0] and trace.info.ep_size == 1),
        ("ep_size", 0, lambda trace: trace.routing.empty),
    ]:
        picture = playground.dashboard.figure.png()
        playground.controls[name].value = value
        assert took_effect(playground.trace), name
        assert playground.dashboard.figure.png() != picture, name
        assert not [found for found in zl.diagnose(playground.trace).findings if found.severity == "error"]
        if name == "stage":
            assert offered(playground.controls["offload"]) == ["none", "optimizer"]
            assert "Only stage 3 shards parameters" in playground._status.value
        if name == "ranks":
            assert offered(playground.controls["ep_size"]) == [0, 1]
            assert "ep must divide the ranks" in playground._status.value
    assert playground.still()[0]["text/plain"] == playground.dashboard.figure.headline


def test_a_failed_run_is_explained_and_the_last_one_stays(playground, monkeypatch):
    def fail(trial):
        raise zl.RankError("Rank 0 was <killed>.")

    monkeypatch.setattr(PlaygroundRun, "train", fail)
    trace, stage = playground.trace, playground.controls["stage"].value
    playground.controls["stage"].value = 0
    assert "Rank 0 was &lt;killed&gt;." in playground._status.value
    assert playground.trace is trace
    assert playground.controls["stage"].value == playground.config["zero_optimization"]["stage"] == stage


def test_whatever_is_chosen_becomes_a_config_that_the_engine_accepts():
    for ranks, stage, ep_size, offload in product(
        *(CHOICES[key] for key in ("ranks", "stage", "ep_size", "offload"))
    ):
        wanted = PlaygroundRun(ranks, stage, ep_size, 1_000, offload, "bf16")
        trial, reasons = wanted.made_possible()
        assert bool(reasons) == (trial != wanted)
        assert ranks % (trial.ep_size or 1) == 0
        assert zl.read_config(trial.config()).resolve(ranks).zero.stage == stage


@pytest.mark.parametrize(
    ("options", "words"), [({"ranks": 3}, "ep must divide"), ({"stage": 4}, "one of 0, 1, 2, 3")]
)
def test_impossible_arguments_are_explained(options, words):
    with pytest.raises(ValueError, match=words):
        zl.playground(**options)
