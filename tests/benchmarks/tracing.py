"""What tracing costs a step, and how traces, `diagnose` and MoE dispatch grow with ten times the work."""

import argparse
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests import peers
from tests.benchmarks import harness, trainers
from zmoe_lab.models import GPT, GPTConfig
from zmoe_lab.models.gpt import FeedForward

STEPS = 3  # in each timing
# As many parameter tensors and buckets as the compute-bound model, with next to nothing to compute.
TINY = trainers.Workload("Tiny", width=16, sequences=1, context=8, bucket=2000)


def overhead(build, work, rounds):
    """Some of a recording's hooks are the whole process's, so it is stopped before each untraced step."""
    torch.set_num_threads(1)
    step = build(work)

    @contextmanager
    def around(name):
        optimizer = getattr(step, "optimizer", None)
        with zl.trace(step.engine, optimizer=optimizer) if name == "traced" else nullcontext() as recording:
            step()  # not timed: only a recording's first step looks for schedulers and idle parameters
            yield
        assert recording is None or len(recording.steps) == 1 + STEPS

    steps = dict.fromkeys(("untraced", "traced"), lambda: [step() for _ in range(STEPS)])
    return harness.interleave(steps, rounds, warmup=1, before=dist.barrier, around=around)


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
    parser.add_argument("--only", help="time only the trainer whose name has this in it")
    options = parser.parse_args()
    rounds = options.rounds
    peers.deepspeed_path()
    print(harness.machine())
    builds = {
        "zmoe_lab at stage 2": partial(trainers.ours, mode=trainers.Mode(2)),
        "DeepSpeed at stage 2": partial(trainers.deepspeed, mode=trainers.Mode(2)),
        "DDP": trainers.ddp,
        "FSDP2": trainers.fsdp2,
    }
    for name, build in builds.items():
        if options.only and options.only not in name:
            continue
        timings, tiny = (
            zl.launch(overhead, build, work, rounds, ranks=2, device="cpu", timeout=None)[0]
            for work in (trainers.COMPUTE_BOUND, TINY)
        )
        target = 0.98 if name.startswith("zmoe_lab") else 0.97
        harness.report(f"Tracing {name}, {STEPS} compute-bound steps", timings, "untraced")
        harness.verdict("Speed while traced", timings["traced"].speedup_over(timings["untraced"]), target)
        low, high = timings["traced"].speedup_interval(timings["untraced"])
        print(f"95% confidence interval: {low:.3f}× to {high:.3f}×")
        added = (tiny["traced"].median - tiny["untraced"].median) / STEPS
        print(f"Added to a step of a tiny model: {added * 1e3:.0f} ms")
    if not options.only:
        growth()


if __name__ == "__main__":
    main()
