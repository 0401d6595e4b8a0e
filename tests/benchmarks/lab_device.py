"""What `lab` and virtual CUDA cost over `cpu`, on two ranks: python -m tests.benchmarks.lab_device"""

import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests.benchmarks.harness import interleave, machine, report
from zmoe_lab.device import select
from zmoe_lab.models import GPT, GPTConfig

# The model, its bucket size, and the most that each device may cost.
WORKLOADS = {
    "Compute-bound": (
        GPTConfig(vocab_size=256, context=128, width=256, layers=4),
        500_000,
        {"lab": 1.2, "virtual": 1.25},
    ),
    "Teaching model": (GPTConfig(experts=4, ep_size=2), 50_000, {"lab": 1.3, "virtual": 3.0}),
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


def race(tested, shape, bucket):
    torch.set_num_threads(1)
    return interleave(
        {device: stepper(device, shape, bucket) for device in ("cpu", tested)}, rounds=40, before=dist.barrier
    )


def main():
    print(machine())
    for name, (shape, bucket, limits) in WORKLOADS.items():
        for tested, limit in limits.items():
            timings = zl.launch(race, tested, shape, bucket, ranks=2, device=tested)[0]
            report(name, timings, tested)
            cost = timings["cpu"].speedup_over(timings[tested])
            low, high = timings["cpu"].speedup_interval(timings[tested])
            print(
                f"\n{tested} takes {cost:.2f}× as long (95% confidence: {low:.2f}× to {high:.2f}×), ", end=""
            )
            print(f"limit {limit}×: {'met' if cost <= limit else 'MISSED'}")


if __name__ == "__main__":
    main()
