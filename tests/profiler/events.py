"""Small profiles written as the PyTorch profiler writes them."""

import gzip
import json


def event(cat, name, ts, dur, tid=1, pid=100, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}


def training_step(number=7, at=1000.0, pid=100):
    """Forward with an `.item()`, backward with an all-reduce, and the optimizer."""
    events = [
        event("user_annotation", f"ProfilerStep#{number}", 0, 1000),
        event("gpu_user_annotation", f"ProfilerStep#{number}", 20, 900, tid=7),
        event("python_function", "nn.Module: Net_0", 5, 300),
        event("python_function", "moe/gate.py(41): forward", 6, 290),
        event("python_function", "torch/_tensor.py(9): wrapped", 7, 280),
        event("cuda_runtime", "cudaLaunchKernel", 10, 5, correlation=1),
        event("kernel", "gemm", 20, 200, tid=7, stream=7, correlation=1),
        event("cpu_op", "aten::item", 30, 200),
        event("cuda_runtime", "cudaMemcpyAsync", 32, 4, correlation=2),
        event(
            "gpu_memcpy", "Memcpy DtoH (Device -> Pinned)", 220, 2, tid=7, stream=7, correlation=2, bytes=4
        ),
        event("cuda_runtime", "cudaStreamSynchronize", 38, 186.5, correlation=3),
        event("cuda_sync", "Stream Sync", 39, 185, tid=7, stream=7, correlation=3),
        event("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 400, 200, tid=2),
        event("cpu_op", "c10d::allreduce_", 450, 50, tid=2),
        event(
            "user_annotation",
            "nccl:all_reduce",
            455,
            40,
            tid=2,
            **{"Input Dims": [[3, 5]], "Input type": ["float"]},
        ),
        event("cuda_runtime", "cudaLaunchKernel", 460, 5, tid=2, correlation=4),
        event("kernel", "ncclDevKernel_Generic", 470, 300, tid=9, stream=9, correlation=4),
        event("user_annotation", "Optimizer.step#Adam.step", 800, 100),
    ]
    return [{**one, "ts": one["ts"] + at, "pid": pid} for one in reversed(events)]


def write(file, events, **distributed):
    text = json.dumps({"traceEvents": events, "distributedInfo": distributed}, indent=1).encode()
    file.write_bytes(gzip.compress(text) if file.suffix == ".gz" else text)
    return file
