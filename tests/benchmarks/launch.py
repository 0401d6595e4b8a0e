"""How long a warm `launch` of four ranks takes, up to the end of the first training step."""

import argparse

import zmoe_lab as zl
from tests.benchmarks import harness
from zmoe_lab.cli.demo_training import CONFIG, EXPERTS
from zmoe_lab.models import GPT, GPTConfig, Text

TARGET_SECONDS = 1.0


def first_step(text):
    """The demo's model and settings: ZeRO-2, ep=2, offload, and a trace."""
    model = GPT(GPTConfig(text.vocab_size, experts=EXPERTS, ep_size=2))
    engine, *_ = zl.initialize(model=model, config=CONFIG)
    with zl.trace(engine):
        engine.backward(engine(text.batches(1)[0].to(engine.device)))
        engine.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds, text = parser.parse_args().rounds, Text()
    contenders = {
        "first step on lab": lambda: zl.launch(first_step, text, ranks=4, device="lab"),
        "first step on cpu": lambda: zl.launch(first_step, text, ranks=4, device="cpu"),
        "empty function on cpu": lambda: zl.launch(int, ranks=4, device="cpu"),
    }
    print(harness.machine())
    timings = harness.interleave(contenders, rounds, warmup=1)
    harness.report("Warm launch of 4 ranks, until they have ended", timings, "first step on lab")
    for device in ("lab", "cpu"):
        median = timings[f"first step on {device}"].median
        harness.verdict(f"{TARGET_SECONDS:.0f} s over the time on {device}", TARGET_SECONDS / median, 1)


if __name__ == "__main__":
    main()
