"""`syncs`, `placement` and `bucket_fill` judge by what the trace holds, and name the user's own line."""

from contextlib import suppress
from dataclasses import replace

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch import nn

import zmoe_lab as zl
from tests.profiler.events import event
from tests.tracing.runs import make_config, make_engine, train
from zmoe_lab.device.observer import call_site, code_at
from zmoe_lab.tables.data import RunInfo
from zmoe_lab.tracing.profiler import from_events


def of_check(trace, check):
    return [found for found in zl.diagnose(trace).findings if found.check == check]


class Waits(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        chosen = y[y > 0]
        return chosen.sum() + y.prod()


def trace_model(make, make_input):
    engine, *_ = zl.initialize(model=make(), config=make_config())
    x = make_input().to(engine.device)
    with zl.trace(engine):
        engine.backward(engine(x).sum())
        engine.step()


def test_a_wait_in_a_backward_formula_has_the_line_of_its_operator(ranks):
    trace = ranks(1).run(trace_model, lambda: Waits(4, 4), lambda: torch.randn(2, 4)).trace
    waits = trace.syncs.query("phase == 'backward'")
    assert set(waits.code) == {"chosen = y[y > 0]", "return chosen.sum() + y.prod()"}
    assert not waits.by_engine.any()
    found = of_check(trace, "syncs")
    assert {one.severity for one in found} == {"warning"}
    (mask,) = [one.message for one in found if "y[y > 0]" in one.message]
    assert "in forward and backward" in mask
    assert "torch.where" in mask


def test_a_wait_in_a_module_of_torchs_is_not_the_engines(ranks):
    def model():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=None))  # it reads its counter

    trace = ranks(1).run(trace_model, model, lambda: torch.randn(2, 4)).trace
    waits = trace.syncs.query("phase == 'forward'")
    assert set(zip(waits.code, waits.by_engine, strict=True)) == {("engine.backward(engine(x).sum())", False)}


def test_in_a_profile_a_backward_formula_is_not_the_engines_either():
    events = [
        event("python_function", "deepspeed/runtime/engine.py(9): backward", 0, 100),
        event("cpu_op", "autograd::engine::evaluate_function: IndexBackward0", 10, 80),
        event("cpu_op", "aten::nonzero", 20, 60),
        event("cuda_runtime", "cudaStreamSynchronize", 30, 40, correlation=1),
    ]
    (row,) = from_events(events).syncs.to_dict("records")
    assert (row["site"], row["by_engine"]) == (
        "aten::nonzero in autograd::engine::evaluate_function: IndexBackward0",
        False,
    )


def profile_of(*waits):
    """Each wait is (site, phase, microseconds on rank 0, operators, the direction of its copy)."""
    syncs, transfers = [], []
    for rank in (0, 1):
        for site, phase, duration, code, direction in waits:
            at = {"rank": rank, "step": 0, "site": site, "phase": phase}
            timing = {"start_us": 5, "duration_us": duration * (1 + 2 * rank)}
            syncs.append({**at, **timing, "op": "cudaStreamSynchronize", "code": code})
            transfers += [{**at, "direction": direction, "blocking": True, "issue_us": 1}] * bool(direction)
    steps = [{"rank": rank, "step": 0, "start_us": 0, "end_us": 10_000} for rank in (0, 1)]
    tables = {"syncs": syncs, "transfers": transfers, "steps": steps}
    return zl.Trace(RunInfo(), {name: pd.DataFrame(rows) for name, rows in tables.items()})


@pytest.mark.parametrize(
    ("code", "direction", "advice"),
    [
        ("aten::to > aten::copy_", "to_device", "Create the tensor on the device"),
        ("aten::to > aten::copy_", "to_host", "Keep the value on the device"),
        ("aten::index > aten::to > aten::copy_", "to_device", "The index is on the host"),
        ("aten::index > aten::nonzero", "to_host", "Use a fixed size"),
        ("aten::item", "to_host", "Keep the value on the device"),
        ("", "", "Remove the call"),
    ],
)
def test_the_advice_follows_the_direction_and_the_cause(code, direction, advice):
    (found,) = of_check(profile_of(("a.py:1", "forward", 500, code, direction)), "syncs")
    assert advice in found.message
    assert (
        "1 ms, 10% of the step, as a mean over 2 ranks (from 0.5 ms on rank 0 to 1.5 ms on rank 1)"
        in found.message
    )


def test_the_dearest_wait_comes_first_and_trifles_share_a_note():
    trifles = [(f"small.py:{n}", "forward", n, "aten::item", "to_host") for n in (1, 2)]
    others = [("end.py:3", "", 1500, "", ""), ("torch/autograd/profiler.py:9", "", 2000, "", "")]
    long, small = of_check(profile_of(*trifles, *others), "syncs")
    assert (long.severity, small.severity) == ("note", "note")
    assert long.message.startswith("end.py:3 ")
    assert "at 2 sites, add up to 0.006 ms" in small.message


def run_with(*waits, steps=8):
    """Each wait is (site, phase, its steps, how many in each). Only rank 0 waits, 100 µs each time."""
    syncs = [
        {"rank": 0, "step": step, "site": site, "phase": phase, "duration_us": 100, "op": "synchronize"}
        | {"by_engine": "deepspeed" in site}
        for site, phase, when, times in waits
        for step in [*when] * times
    ]
    rows = [{"rank": r, "step": step, "start_us": 0, "end_us": 1000} for r in (0, 1) for step in range(steps)]
    tables = {"syncs": pd.DataFrame(syncs), "steps": pd.DataFrame(rows)}
    return zl.Trace(RunInfo(clock="modelled", ranks=[0, 1]), tables)


@pytest.mark.parametrize(
    ("phase", "when", "times", "steps"),
    [("", [5], 60, 8), ("", [8], 157, 8), ("", [1], 60, 1), ("forward", [1], 2, 8), ("forward", [1], 2, 2)],
    ids=["a checkpoint", "after the loop", "after the only step", "DDP's rebuild", "in a run of two steps"],
)
def test_a_wait_in_one_step_or_after_the_loop_is_no_finding(phase, when, times, steps):
    assert of_check(run_with(("a.py:1", phase, when, times), steps=steps), "syncs") == []


def test_a_wait_in_some_steps_is_a_note_with_its_total():
    (found,) = of_check(run_with(("a.py:1", "", [2, 4, 6], 60)), "syncs")
    assert found.severity == "note"
    assert "a.py:1 (in 3 of 8 steps). Over all 8 steps they take 18 ms of modelled time" in found.message
    assert "a step" not in found.message


def test_what_follows_the_loop_is_left_out_of_a_figure_per_step():
    trace = run_with(("a.py:1", "forward", range(8), 2), ("a.py:1", "forward", [8], 90))
    (found,) = of_check(trace, "syncs")
    assert "2 times a step, in forward, on rank 0 only: 0.2 ms of modelled time, 20% of" in found.message


def test_a_wait_after_each_step_counts_although_the_first_step_lacks_it():
    (found,) = of_check(run_with(("a.py:1", "", range(1, 9), 5)), "syncs")
    assert (found.severity, "5 times a step" in found.message) == ("warning", True)


def test_steps_that_were_not_profiled_do_not_make_a_wait_rare():
    trace = run_with(("a.py:1", "forward", range(3), 1))
    kernels = pd.DataFrame({"rank": 0, "step": range(4), "issue_us": [5, 5, 5, -5]})  # the last precedes it
    (found,) = of_check(zl.Trace(trace.info, trace.tables | {"kernels": kernels}), "syncs")
    assert found.severity == "warning"


@pytest.mark.parametrize(
    ("site", "ending"),
    [
        ("/peers/deepspeed/runtime/zero/stage_1_and_2.py:1737", "The line belongs to DeepSpeed,"),
        ("/venv/site-packages/transformers/masking_utils.py:291", "The line belongs to transformers,"),
        ("/venv/site-packages/zmoe_lab/cases/routing.py:20", "Remove the call"),
        ("/home/me/train.py:3", "Remove the call"),
    ],
)
def test_only_a_line_that_the_user_can_change_gets_advice(site, ending):
    (found,) = of_check(run_with((site, "backward", range(8), 1)), "syncs")
    assert ending in found.message
    assert ("Remove" in found.message) != ("belongs to" in found.message)


def test_deepspeeds_accelerator_only_passes_a_wait_on():
    scope = {"call_site": call_site}
    exec(compile("def synchronize(): return call_site()", "/x/deepspeed/accelerator/cuda.py", "exec"), scope)
    assert code_at(scope["synchronize"]()).startswith("assert code_at(")


def test_the_real_profiles(shared_data):
    dlrm = of_check(zl.load_trace(shared_data / "traces" / "param_dlrm_8rank"), "syncs")
    assert [found.severity for found in dlrm] == ["warning", "note"]
    assert "The index is on the host" in dlrm[0].message
    assert "mean over 8 ranks" in dlrm[0].message
    long, small = of_check(zl.load_trace(shared_data / "traces" / "tracelens_h100_qwen.json.gz"), "syncs")
    assert "14.1 ms" in long.message
    assert "0.00769 ms" in small.message


def reduce_on_the_host(backend, caught):
    engine = make_engine(make_config(), ep=0)
    group = backend and dist.new_group(backend=backend)
    with suppress(RuntimeError), zl.trace(engine):
        train(engine, 1)
        with suppress(*caught):
            dist.all_reduce(torch.ones(1), group=group)


def without_backends(trace):
    return zl.Trace(trace.info, trace.tables | {"collectives": trace.collectives.drop(columns="backend")})


def test_placement_goes_by_the_backend_and_not_by_an_error(ranks):
    refused = ranks(2).run(reduce_on_the_host, None, (RuntimeError,)).trace
    assert set(refused.endings.how) == {"stopped"}
    (found,) = of_check(refused, "placement")
    assert "on the host, and its group works on lab tensors only" in found.message
    assert code_at(refused.collectives.site.iloc[-1]).startswith("dist.all_reduce(")

    allowed = ranks(2).run(reduce_on_the_host, "gloo", ()).trace
    for trace in (allowed, without_backends(allowed)):
        assert zl.diagnose(trace).checks["placement"].status == "passed"
    assert of_check(without_backends(ranks(2).run(reduce_on_the_host, None, ()).trace), "placement")


@pytest.mark.parametrize("device", ["cpu", None])
def test_placement_is_checked_on_the_cpu_and_before_the_recording_ends(ranks, device):
    trace = ranks(2, device).run(reduce_on_the_host, "gloo", ()).trace
    running = zl.Trace(trace.info, trace.tables | {"endings": None})
    for one in (running, without_backends(running)):
        assert zl.diagnose(one).checks["placement"].status == "passed"


def test_a_collective_names_the_module_that_it_is_made_in(ranks):
    def run():
        engine = make_engine(make_config())
        with zl.trace(engine):
            train(engine, 1)

    trace = ranks(2).run(run).trace
    assert set(trace.collectives.query("op == 'all_to_all' and phase == 'forward'").module) == {"moe"}
    assert set(trace.collectives.query("phase == 'step'").module) == {""}
    renamed = zl.Trace(replace(trace.info, source="profiler"), trace.tables)
    assert zl.diagnose(renamed).checks == zl.diagnose(trace).checks


@pytest.mark.parametrize(
    ("buckets", "kinds", "status"),
    [
        ([0, 1, 2, 3, 4, 5], "dedede", "passed"),  # one queue, and each bucket made way for the other kind
        ([0, 0, 1, 2, 2, 3, 4, 4, 5], "deedeedee", "failed"),  # one queue, in which the kinds may mix
        ([0, 1, 0, 2, 3, 4, 5], "deddede", "failed"),  # a queue for each kind
    ],
)
def test_the_fills_show_which_buckets_could_have_been_joined(buckets, kinds, status):
    names = {"d": "dense", "e": "expert"}
    fills = pd.DataFrame({"bucket": buckets, "kind": [names[letter] for letter in kinds]})
    flushes = pd.DataFrame({"kind": ["dense", "expert"] * 3, "reason": "full", "numel": 1, "capacity": 99})
    trace = zl.Trace(RunInfo(), {"fills": fills, "buckets": flushes})
    assert zl.diagnose(trace).checks["bucket_fill"].status == status
