"""The profiler's part in a CUDA trace. All but the `cuda` tests use made-up or recorded events."""

from dataclasses import replace

import pandas as pd
import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests.gpus import needs
from tests.tracing.runs import make_config, make_engine, train
from zmoe_lab.device import Accelerator
from zmoe_lab.events import (
    BucketFilled,
    BucketFlushed,
    CollectiveStarted,
    CollectiveTimed,
    PhaseEnded,
    PhaseStarted,
)
from zmoe_lab.tables.data import TraceData
from zmoe_lab.tracing.assembly.chunk import StepRows
from zmoe_lab.tracing.gpu_times import GpuTimes, add_profile, without_own_reads
from zmoe_lab.tracing.probes.timeline import TimelineProbe
from zmoe_lab.tracing.profiler import from_events
from zmoe_lab.tracing.profiler.spans import earliest
from zmoe_lab.tracing.profiler.stream import read_events
from zmoe_lab.tracing.recording import record
from zmoe_lab.tracing.sources.pytorch import PyTorchSource


def span(category, name, start, length, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 1,
        "tid": 1,
        "ts": start,
        "dur": length,
        "args": args,
    }


def test_waits_join_the_traces_clock_and_phases_without_the_tracers_own():
    events = [
        span("cuda_runtime", "cudaLaunchKernel", 100, 5, correlation=1),
        span("kernel", "gemm", 110, 50, correlation=1, stream=7),
        span("cuda_runtime", "cudaStreamSynchronize", 120, 40, correlation=2),
        span("user_annotation", "zmoe_lab reads", 200, 50),
        span("cuda_runtime", "cudaLaunchKernel", 205, 5, correlation=3),
        span("kernel", "take", 260, 5, correlation=3, stream=7),
        span("cuda_runtime", "cudaStreamSynchronize", 220, 10, correlation=4),
    ]
    rows = StepRows()
    rows.add("phases", phase="forward", micro=1, start_us=1000, end_us=1100)
    add_profile(rows, from_events(without_own_reads(events)), start_us=1000)
    assert [
        (row["phase"], row["micro"], row["start_us"], row["duration_us"]) for row in rows.single["syncs"]
    ] == [("forward", 1, 1020, 40)]
    assert [row["name"] for row in rows.single["kernels"]] == ["gemm"]


def nccl(op, launch, start, numel):
    what = {"Collective name": op, "In msg nelems": numel, "dtype": "Float"}
    return [
        span("cuda_runtime", "cudaLaunchKernel", launch, 2, correlation=launch),
        span("kernel", "ncclDevKernel_Generic", start, 30, correlation=launch, stream=20, **what),
    ]


def on_a_real_gpu(events, calls):
    """The rows of a backward pass in which the host makes each call at its time, and never waits."""
    gpu = Accelerator()
    gpu.name, gpu.now_us = "cuda", lambda: now
    now = 0
    timeline = TimelineProbe(gpu, dict, often=False)
    for now, event in [(0, PhaseStarted("backward", 0, 0)), *calls, (99, PhaseEnded("backward", 0, 0))]:
        timeline.record(event)
        if isinstance(event, CollectiveStarted):
            timeline.record(CollectiveTimed(event.id, now, now + 1))
    if events:
        add_profile(timeline.rows, from_events([span("cpu_op", "begin", 0, 1), *events]), start_us=0)
    return TraceData(tables={name: pd.DataFrame(rows) for name, rows in timeline.rows.single.items() if rows})


def call(at, op, numel=8, label="", device="cuda", backend="cuda:nccl"):
    event = CollectiveStarted(at, op, "world", (0, 1), label, numel, 4 * numel, "float32", device, at, "")
    return at, replace(event, backend=backend)


CALLS = [
    (15, BucketFilled(0, "dense", "weight", 8)),
    (16, BucketFlushed(0, "dense", "full", ("weight",), 8, 8, 32, "all_reduce", (0, 1))),
    call(20, "all_reduce", label="bucket 0"),
    call(30, "all_reduce", label="bucket 0"),
    call(40, "barrier", 0, device="cpu"),
    call(50, "all_reduce", device="cpu", backend="cpu:gloo"),
    call(60, "all_reduce"),  # a group of one rank, which launches nothing
    call(80, "all_to_all"),
]


def test_device_times_are_the_kernels_also_beside_a_barrier_and_calls_with_no_kernel():
    events = [
        span("cuda_runtime", "cudaLaunchKernel", 10, 2, correlation=1),
        span("kernel", "gemm", 500, 100, correlation=1, stream=7),
        span("cuda_runtime", "cudaLaunchKernel", 90, 2, correlation=2),
        span("kernel", "gemm", 600, 50, correlation=2, stream=7),
        *nccl("allreduce", 22, 600, 8),
        *nccl("allreduce", 32, 700, 8),
        *nccl("allreduce", 42, 800, 1),
        *nccl("allreduce", 70, 900, 12345),  # from C++, with no call of its own
        *nccl("all_to_allv", 82, 1000, 8),
    ]
    seen = on_a_real_gpu(events, CALLS)
    assert seen.collectives["start_us"].fillna(-1).tolist() == [600, 700, 800, 50, -1, 1000]
    assert seen.buckets[["start_us", "end_us"]].values.tolist() == [[600, 730]]
    assert seen.phases[["device_start_us", "device_end_us"]].values.tolist() == [[500, 650]]
    assert seen.fills["time_us"].tolist() == [600]


def test_with_no_profile_no_host_time_passes_for_the_devices():
    seen = on_a_real_gpu([], CALLS)
    assert seen.collectives["start_us"].notna().tolist() == [False, False, False, True, False, False]
    assert seen.buckets["end_us"].isna().all()
    assert seen.phases["device_start_us"].isna().all()
    assert seen.fills["time_us"].isna().all()


def test_the_collectives_of_a_real_profile_find_their_calls(shared_data):
    """The host's side of each call is taken from the operator that the profile has for it."""
    events = list(read_events(next((shared_data / "traces/param_dlrm_8rank").glob("worker0*")), {}))
    seen, rows, origin = from_events(events), StepRows(), earliest(events)
    operators = [one for one in events if one.get("cat") == "cpu_op" and one["name"].startswith("c10d::")]
    for one in sorted(operators, key=lambda one: one["ts"]):
        op = "all_to_all" if "alltoall" in one["name"] else "all_reduce"
        rows.add("collectives", op=op, device="cuda", numel=-1, label="", issue_us=one["ts"] - origin)
    add_profile(rows, seen, start_us=0)
    assert len(seen.collectives) > 3
    assert [row.get("end_us") for row in rows.single["collectives"]] == seen.collectives["end_us"].tolist()


@pytest.mark.filterwarnings("ignore")
def test_it_leaves_the_users_profiler_alone_and_ends_its_own():
    times = GpuTimes(enabled=True)
    with torch.profiler.profile():
        times.start(float)
        times.stop(StepRows())
        assert torch.autograd._profiler_enabled()
    times.start(float)
    assert torch.autograd._profiler_enabled()
    with times.own_reads():
        torch.ones(3).sum()
    torch.ones(3).sum()
    times.stop(StepRows())
    assert not torch.autograd._profiler_enabled()
    times.close()


def on_gpu():
    engine = make_engine(make_config())
    engine.module.moe.register_forward_hook(lambda module, inputs, output: output[2].cpu() is None or None)
    with zl.trace(engine):
        for _ in range(2):
            train(engine, 1, between=lambda engine: dist.barrier())
            log_something(engine)


def log_something(engine):
    torch.ones((), device=engine.device).item()


@pytest.mark.cuda
@needs("pydantic")
def test_a_cuda_trace_has_waits_and_the_devices_times(gpu_ranks):
    trace = gpu_ranks(2).run(on_gpu).trace
    assert len(trace.kernels)
    ours = trace.syncs[trace.syncs["site"].str.contains("test_gpu_times")]
    assert "forward" in set(ours["phase"])
    assert set(ours.loc[ours["code"].str.contains("item"), "step"]) == {1, 2}
    passes = trace.phases.query("phase != 'step'")
    assert (passes["device_start_us"] >= passes["start_us"]).all()
    assert trace.buckets.query("kind == 'dense'")["end_us"].notna().all()
    assert not zl.diagnose(trace).errors


def beside_the_jobs_profiler():
    """A plain model, traced without `zl.trace`, since that imports the engine and so pydantic."""
    model, counts = torch.nn.Linear(8, 8).cuda(), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    plan = torch.profiler.schedule(wait=2, warmup=1, active=1, repeat=1)
    theirs = torch.profiler.profile(schedule=plan, on_trace_ready=lambda it: counts.append(len(it.events())))
    with record(PyTorchSource(model, optimizer), None), theirs:
        for _ in range(6):
            loss = model(torch.randn(4, 8, device="cuda")).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            theirs.step()
    return counts


@pytest.mark.cuda
@pytest.mark.exhaustive
def test_a_plain_loop_is_traced_beside_its_own_profiler(gpu_ranks):
    run = gpu_ranks(1).run(beside_the_jobs_profiler)
    (count,), trace = run[0], run.trace
    assert count > 20
    assert {0, 1, 5} <= set(trace.kernels["step"])
    assert {1, 6} <= set(trace.syncs.loc[trace.syncs["site"].str.contains("test_gpu_times"), "step"])
    assert not zl.diagnose(trace).errors
