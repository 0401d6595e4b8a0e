"""`trace(engine)` on our own engine."""

import gc
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests.tracing.runs import batch, make_config, make_engine, train
from zmoe_lab.events import HostWaited
from zmoe_lab.tables.schema import SCHEMA


def run_once(config, traced):
    engine = make_engine(config)
    waits, start_us = [], engine.accelerator.now_us()
    unsubscribe = engine.subscribe(lambda event: isinstance(event, HostWaited) and waits.append(event.site))
    recording = zl.trace(engine) if traced else None
    train(engine)
    if traced:
        recording.stop()
    unsubscribe()
    weights = torch.cat([shard.master.cpu() for shard in engine.shards.values()])
    return weights, torch.get_rng_state(), waits, engine.accelerator.now_us() - start_us


def lifecycle():
    engine = make_engine(make_config(stage=3))
    recording, sizes = zl.trace(engine), []
    for _ in range(2):
        train(engine, 1)
        sizes.append(len(recording.steps))
    recording.stop()
    recording.stop()
    train(engine, 1)
    hooks = sum(len(shard.param._backward_hooks or ()) for shard in engine.shards.values())
    left = hooks + len(engine.optimizer._optimizer_step_pre_hooks) + bool(engine.hooks)
    alive = weakref.ref(engine)
    del engine
    gc.collect()
    return {"sizes": [*sizes, len(recording.steps)], "left": left, "engine kept": alive() is not None}


def everything(folder):
    found = {"lifecycle": lifecycle()}
    for stage in (1, 3):
        config = make_config(stage, 2, offload=stage == 1)
        found[stage] = [run_once(config, traced) for traced in (False, True)]
    engine = make_engine(make_config(accumulation=2, offload=True))
    with zl.trace(engine) as own:
        train(
            engine, 2, between=lambda engine: found.update(first=engine.shards["first.weight"].grad.clone())
        )
        engine(batch(0, engine.device))
    own.save(folder)
    return found | {"own": own, "norm": engine.get_global_grad_norm(), "start": 50 * dist.get_rank()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trace")


@pytest.fixture(scope="module")
def run(folder):
    return zl.launch(everything, folder, ranks=2, device="lab")


@pytest.mark.parametrize("stage", [1, 3])
def test_tracing_changes_no_bit_no_random_state_no_wait_and_no_modelled_time(run, stage):
    for rank in range(2):
        plain, traced = run[rank][stage]
        assert torch.equal(plain[0], traced[0])
        assert torch.equal(plain[1], traced[1])
        assert plain[2] == traced[2] != []
        assert traced[3] == pytest.approx(plain[3], rel=1e-3)


def test_a_recording_grows_until_it_is_stopped_and_leaves_nothing_behind(run):
    assert run[0]["lifecycle"] == {"sizes": [1, 2, 2], "left": 0, "engine kept": False}


def test_the_launch_gives_the_last_recording_with_every_table(run):
    trace = run.trace
    assert {name for name in SCHEMA if trace.tables[name].empty} == {"pruning", "edits"}
    assert (trace.info.ranks, trace.info.stage, trace.info.ep_size, trace.info.clock) == (
        [0, 1],
        2,
        2,
        "modelled",
    )
    sent = trace.buckets.query("kind == 'dense'")  # each expert has one holder, so it needs no collective
    assert (sent["end_us"] > sent["start_us"]).all()
    assert trace.syncs.query("phase == 'step'")["by_engine"].all()
    assert list(trace.endings["how"]) == ["stopped"] * 2


def test_the_tables_hold_the_tensors_values(run):
    trace = run.trace
    assert np.allclose(trace.scaling["measured"], 1 / 4, rtol=1e-5)
    assert np.allclose(trace.norms.query("step == 1")["true"], run[0]["norm"], rtol=1e-6)
    assert np.allclose(trace.norms["clip_factor"], 0.1 / trace.norms["true"], rtol=1e-4)
    rows = trace.updates.merge(trace.coordinates).query("step == 1 and parameter == 'first.weight'")
    assert {0, 49, 50, 99} <= set(rows["index"])  # the ends of the tensor and of both shards
    for rank, index, reduced in zip(rows["rank"], rows["index"], rows["reduced"], strict=True):
        assert reduced == run[rank]["first"][index - run[rank]["start"]].item()


def test_saves_of_single_ranks_merge_into_the_same_trace(run, folder):
    loaded = zl.load_trace(folder)
    assert loaded.info == run.trace.info
    for name in SCHEMA:
        assert loaded.tables[name].equals(run.trace.tables[name]), name


def test_one_ranks_trace_knows_what_it_cannot_tell(run):
    own = run[1]["own"]
    assert own.info.ranks == [1]
    assert own.norms["true"].isna().all()
    assert set(own.scaling["kind"]) == {"expert"}  # no other rank holds these
    assert zl.diagnose(own).checks["norm"].status == "not checked"
    assert pickle.loads(pickle.dumps(own)).steps.equals(own.steps)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"engine": torch.nn.Identity()}, TypeError, "not a Identity"),
        ({"engine": (None,) * 4}, TypeError, "first item"),
        ({"engine": None, "max_bytes": 0}, ValueError, "max_bytes"),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        zl.trace(**arguments)


def test_importing_the_tracer_needs_no_plotting():
    code = "import sys, zmoe_lab.tracing; sys.exit(bool({'matplotlib', 'ipywidgets'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
