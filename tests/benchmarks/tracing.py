"""What tracing costs a step, and how traces, `diagnose` and MoE dispatch grow with ten times the work."""

import argparse
from functools import partial

import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests import peers
from tests.benchmarks import harness, trainers
from zmoe_lab.models import GPT, GPTConfig
from zmoe_lab.models.gpt import FeedForward


def overhead(build, rounds):
    torch.set_num_threads(1)
    steps = {name: build(trainers.COMPUTE_BOUND, trainers.Mode(2)) for name in ("never", "stopped", "on")}
    with zl.trace(steps["stopped"].engine):
        steps["stopped"]()
    with zl.trace(steps["on"].engine) as recording:
        timings = harness.interleave(steps, rounds, before=dist.barrier)
    assert len(recording.steps) > rounds
    return timings


def traced(steps, layers):
    model = GPT(GPTConfig(width=16, layers=layers, experts=2, ep_size=2))
    config = {"optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 2, "reduce_bucket_size": 3000}}
    engine = zl.initialize(model=model, config=config)[0]
    with zl.trace(engine):
        for _ in range(steps):
            engine.backward(engine(torch.randint(128, (2, 9))))
            engine.step()


def growth():
    sizes = {"base": (10, 2), "10× the steps": (100, 2), "10× the layers": (10, 20)}
    traces = {name: zl.launch(traced, *size, ranks=2, device="cpu").trace for name, size in sizes.items()}
    rows = {name: sum(map(len, trace.tables.values())) for name, trace in traces.items()}
    timings = harness.interleave({name: partial(zl.diagnose, t) for name, t in traces.items()}, 5, warmup=1)
    for name in list(sizes)[1:]:
        slower = timings["base"].speedup_over(timings[name])
        print(f"\n{name}: {rows[name] / rows['base']:.1f}× the rows, diagnose takes {slower:.1f}× as long")

    torch.set_num_threads(1)
    layer = zl.MoE(64, FeedForward(64), num_experts=8, k=2)
    inputs = {count: torch.randn(count, 64, requires_grad=True) for count in (400, 4000)}
    timings = harness.interleave({n: lambda x=x: layer(x)[0].sum().backward() for n, x in inputs.items()})
    print(f"\n10× the tokens: an MoE layer takes {timings[400].speedup_over(timings[4000]):.1f}× as long")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    rounds = parser.parse_args().rounds
    peers.deepspeed_path()
    print(harness.machine())
    for name, build in (("zmoe_lab", trainers.ours), ("DeepSpeed", trainers.deepspeed)):
        timings = zl.launch(overhead, build, rounds, ranks=2, device="cpu", timeout=None)[0]
        harness.report(f"Tracing {name}, compute-bound, stage 2", timings, "never")
        harness.verdict("Speed while traced", timings["on"].speedup_over(timings["never"]), 0.952)
    growth()


if __name__ == "__main__":
    main()
