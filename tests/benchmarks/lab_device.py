"""What `lab` costs over `cpu`, on two ranks of one thread: python -m tests.benchmarks.lab_device"""

import sys

import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests.benchmarks.harness import interleave, machine, report
from zmoe_lab.device import select
from zmoe_lab.models import GPT, GPTConfig

# The model, its bucket size, and the most that lab may cost.
WORKLOADS = {
    "Compute-bound": (GPTConfig(vocab_size=256, context=128, width=256, layers=4), 500_000, 1.2),
    "Teaching model": (GPTConfig(experts=4, ep_size=2), 50_000, 3.0),
}


def stepper(device, shape, bucket):
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": bucket, "overlap_comm": True},
    }
    engine, *_ = zl.initialize(model=GPT(shape), config=config, device=device)
    batch = torch.randint(shape.vocab_size, (8, shape.context + 1)).to(engine.device)

    def step():
        select(device)
        engine.backward(engine(batch))
        engine.step()

    return step


def race(shape, bucket):
    torch.set_num_threads(1)
    return interleave(
        {device: stepper(device, shape, bucket) for device in ("cpu", "lab")}, before=dist.barrier
    )


def main():
    print(machine())
    met = True
    for name, (shape, bucket, limit) in WORKLOADS.items():
        timings = zl.launch(race, shape, bucket, ranks=2, device="lab")[0]
        report(name, timings, "lab")
        cost = timings["cpu"].speedup_over(timings["lab"])
        print(f"\nlab takes {cost:.2f}× as long, limit {limit}×: {'met' if cost <= limit else 'MISSED'}")
        met &= cost <= limit
    return met


if __name__ == "__main__":
    sys.exit(not main())
