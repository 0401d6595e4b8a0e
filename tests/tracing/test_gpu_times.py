"""The profiler's part in a CUDA trace. All but the last test use made-up events, and need no GPU."""

import pytest
import torch

import zmoe_lab as zl
from tests.tracing.runs import make_config, make_engine, train
from zmoe_lab.tracing.assembly.chunk import StepRows
from zmoe_lab.tracing.gpu_times import GpuTimes, add_profile, without_own_reads
from zmoe_lab.tracing.profiler import from_events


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


def on_gpu():
    engine = make_engine(make_config())
    engine.module.moe.register_forward_hook(lambda module, inputs, output: output[2].cpu() is None or None)
    with zl.trace(engine):
        train(engine)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_trace_has_measured_waits():
    trace = zl.launch(on_gpu, ranks=1, device="cuda").trace
    assert len(trace.kernels)
    assert trace.syncs.query("phase == 'forward'")["site"].str.contains("test_gpu_times").any()
    assert not zl.diagnose(trace).errors
