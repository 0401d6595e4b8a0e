"""What a steady step waits for, on `lab`'s modelled clock: other hosts, and an offloaded update."""

import torch

import zmoe_lab as zl
from tests.benchmarks import harness, trainers
from tests.benchmarks.trainers import STATE_BOUND, Mode
from zmoe_lab.events import CONTROL_GROUP, LATE_CHECK
from zmoe_lab.models import GPT, GPTConfig


def steady_step(shape, batch, zero, precision="fp32", static=None):
    config = {
        "optimizer": {"type": "AdamW"},
        "zero_optimization": zero,
        "bf16": {"enabled": precision == "bf16"},
    }
    engine = zl.initialize(model=GPT(shape), config=config, static=static)[0]
    tokens = torch.randint(shape.vocab_size, batch).to(engine.device)

    def step():
        engine.backward(engine(tokens))
        engine.step()

    for _ in range(4):
        step()
    with zl.trace(engine):
        step()


def update_times(trace):
    """Rank 0's microseconds from the start of Adam until its weights are whole, and each part's own total."""
    kernels = trace.kernels.query("rank == 0")
    copies, calls = (
        table.query("rank == 0 and phase == 'step'") for table in (trace.transfers, trace.collectives)
    )
    adam = kernels.query("stream == 'host'")
    parts = {
        "Adam": adam,
        "upload": copies.query("direction == 'to_device'"),
        "gather": calls.query("op == 'all_gather'"),
    }
    end = max(rows["end_us"].max() for rows in (kernels, copies, calls))
    return end - adam["start_us"].min(), {
        name: (p["end_us"] - p["start_us"]).sum() for name, p in parts.items()
    }


def messages():
    print("\n| Model | Stage | static=False | Default | static=True |\n|---|--:|--:|--:|--:|")
    with zl.Ranks(2, device="lab") as pool:
        for experts, stage in [(0, 0), (0, 2), (4, 2), (0, 3), (4, 3)]:
            shape, cells = GPTConfig(experts=experts, ep_size=2), []
            zero = {"stage": stage, "stage3_param_persistence_threshold": 1000}
            for static in (False, None, True):
                calls = pool.run(steady_step, shape, (2, 9), zero, "fp32", static).trace.collectives
                late = calls.query(f"rank == 0 and group == '{CONTROL_GROUP}'")["label"] == LATE_CHECK
                cells.append(f"{(~late).sum()}" + f" and {late.sum()} read later" * bool(late.any()))
            print(f"| {'MoE' if experts else 'Dense'} | {stage} | {' | '.join(cells)} |")


def offloaded_update():
    work = STATE_BOUND
    shape = GPTConfig(vocab_size=256, context=work.context, width=work.width, layers=4)
    zero = trainers.config(work, Mode(2, offload=True), overlap_comm=True)["zero_optimization"]
    for profile, precision in [("a100", "fp32"), ("a100", "bf16"), ("a100-ethernet", "fp32")]:
        batch = work.sequences, work.context + 1
        run = zl.launch(steady_step, shape, batch, zero, precision, ranks=2, device=zl.Lab(profile))
        whole, parts = update_times(run.trace)
        times = ", ".join(f"{name} {us / 1e3:.2f}" for name, us in parts.items())
        print(f"\n{profile}, {precision}: {whole / 1e3:.2f} ms, modelled, with {times}", end="")
        print(f"\nOver the longest part: {whole / max(parts.values()):.2f}×, limit 1.2×", end="")
        print(f" (one after another: {sum(parts.values()) / max(parts.values()):.2f}×)")


if __name__ == "__main__":
    print(harness.machine())
    messages()
    offloaded_update()
