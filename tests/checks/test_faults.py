"""Each planted fault is named by the right check, at its first step, and by no other."""

import pandas as pd
import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests.checks import faults
from tests.tracing.runs import Scenario, make_config, trace_all, train
from zmoe_lab.tables.data import RunInfo, TraceData

CASES = faults.ON_CPU | faults.ON_LAB
WARNINGS = {"syncs", "bucket_fill", "expert_load", "memory_growth"}


@pytest.fixture(scope="module")
def traces():
    on_cpu = trace_all({name: case[0] for name, case in faults.ON_CPU.items()} | faults.OTHERS, ranks=4)
    on_lab = trace_all({name: case[0] for name, case in faults.ON_LAB.items()}, ranks=2, device="lab")
    return lambda name, **options: (on_lab if name in faults.ON_LAB else on_cpu)(name, **options)


@pytest.mark.parametrize("name", CASES)
def test_one_fault_gives_one_leading_finding(traces, name):
    _, check, step, words = CASES[name]
    report = zl.diagnose(traces(name))
    leading = report.findings[0]
    assert (leading.check, leading.step) == (check, step), report
    assert words in leading.message
    assert report.errors == ([] if check in WARNINGS else [leading]), report
    assert report.checks[check].status == "failed"


def test_a_saved_trace_gives_the_same_findings(traces, tmp_path):
    trace = traces("middle micro-batches lost")
    trace.save(tmp_path)
    assert zl.diagnose(zl.load_trace(tmp_path)).findings == zl.diagnose(trace).findings


def test_consequences_are_folded_into_their_cause(traces):
    leading = zl.diagnose(traces("own experts only")).findings[0]
    assert [one.check for one in leading.consequences] == ["replicas"]


def test_an_even_factor_is_not_folded_into_another_fault(traces):
    direction, scale = zl.diagnose(traces("two faults")).errors
    assert (direction.check, scale.check) == ("gradient_direction", "gradient_scale")
    assert "All expert gradients are 0.5 times" in scale.message
    assert "dense gradients are right" not in scale.message


def test_a_norm_that_is_only_reported_with_the_loss_scale_is_a_warning(traces):
    report = zl.diagnose(traces("norm only reported scaled"))
    assert not report.errors, report
    assert "times the loss scale" in report.findings[0].message
    assert not zl.diagnose(traces("norm only reported scaled", ranks=[0])).errors


def test_the_effect_of_a_wrong_norm_is_measured(traces):
    report = zl.diagnose(traces("norm only reported halved"))
    assert "Clipping still came out right" in report.errors[0].message
    assert report.checks["clipping"].status == "passed"


def test_a_scrambled_gradient_leaves_its_weights_unchecked(traces):
    assert zl.diagnose(traces("bucket overwritten")).checks["accumulation"].status == "not checked"


def test_buckets_bound_for_different_ranks_are_not_underfilled():
    def status(groups):
        flushes = pd.DataFrame(
            {"group_ranks": groups, "reason": "full", "numel": 1, "capacity": 99, "step": 0}
        )
        trace = TraceData(RunInfo(source="deepspeed"), {"buckets": flushes})
        return zl.diagnose(trace).checks["bucket_fill"].status

    assert (status(["0,1", "0", "0,1"]), status(["0,1"] * 3)) == ("passed", "failed")


def test_missing_ranks_are_not_checked_rather_than_passed(traces):
    report = zl.diagnose(traces("divided twice", ranks=[0, 1]))
    for check in ("gradient_scale", "gradient_direction", "accumulation", "norm", "replicas", "collectives"):
        assert report.checks[check].status == "not checked"
        assert "ranks 2, 3" in report.checks[check].reason
    assert report.checks["update"].status == "passed"
    assert not report.errors


def test_a_fault_in_the_ranks_that_are_there_is_still_found(traces):
    leading = zl.diagnose(traces("experts divided by their holders", ranks=[0, 2])).findings[0]
    assert (leading.check, leading.ranks) == ("gradient_scale", (0, 2))


@pytest.mark.parametrize("skipped", [False, True])
def test_a_rank_that_died_with_its_last_step(skipped):
    steps = pd.DataFrame({"rank": [0, 1, 1], "step": [0, 0, 1], "skipped": [False, False, skipped]})
    ending = pd.DataFrame([{"rank": 1, "step": 2, "how": "raised", "error": "Connection reset by peer"}])
    calls = steps.assign(op="all_reduce", group_ranks="0,1")
    tables = {"steps": steps, "norms": steps, "endings": ending, "collectives": calls}
    report = zl.diagnose(TraceData(RunInfo(world_size=2, ranks=[0, 1]), tables))
    (finding,) = report.errors
    assert ("rank 0 never left it" if skipped else "rank 0 died") in finding.message
    assert report.checks["collectives"].status == "not checked"


def keep_overflow_local(engine):
    engine._is_usable = lambda norm: bool(engine.shards["first.weight"].grad.isfinite().all())


def wait_in_different_groups(engine):
    groups = [dist.new_group(), dist.new_group(group_desc="experts")]
    train(engine, 1)
    dist.all_reduce(torch.ones(3), group=groups[engine.global_rank])


@pytest.mark.parametrize(
    ("scenario", "check", "words"),
    [
        (
            Scenario(make_config(), {"ep": 0}, plant=keep_overflow_local, loop=faults.poison([1])),
            "skipped_steps",
            "rank 1 skipped this step, while rank 0 applied it",
        ),
        (Scenario(loop=wait_in_different_groups), "collectives", "Rank 1 never did, and waits in"),
    ],
)
def test_a_run_that_hangs_is_diagnosed_from_its_partial_step(scenario, check, words):
    with pytest.raises(zl.RankError) as caught:
        zl.launch(scenario, ranks=2, device="cpu", timeout=2)
    report = zl.diagnose(caught.value.trace)
    assert [(one.check, one.step) for one in report.errors] == [(check, 1)], report
    assert words in report.errors[0].message
