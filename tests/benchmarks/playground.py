"""How long the playground takes to answer a control, once warm: `python -m tests.benchmarks.playground`."""

import statistics
import sys
import time

import zmoe_lab as zl
from tests.benchmarks.harness import machine

TARGET_S = 3.0
ROUNDS = 3
CHANGES = [
    ("stage", 3), ("offload", "all"), ("precision", "bf16"), ("bucket_size", 1_000), ("ep_size", 4),
    ("ranks", 8), ("ranks", 2), ("ranks", 4), ("bucket_size", 10_000), ("precision", "fp32"),
    ("offload", "none"), ("stage", 2),
]  # fmt: skip


def main():
    playground = zl.playground()
    seconds = {change: [] for change in CHANGES}
    for _ in range(ROUNDS):  # each round ends where it began
        for name, value in CHANGES:
            before, start = playground.trace, time.perf_counter()
            playground.controls[name].value = value
            seconds[name, value].append(time.perf_counter() - start)
            assert playground.trace is not before, f"{name}={value} did not run"

    print(f"{machine()}\n\n| Change | Median of {ROUNDS}, s |\n|---|--:|")
    medians = {change: statistics.median(samples) for change, samples in seconds.items()}
    for (name, value), median in medians.items():
        print(f"| {name} = {value} | {median:.2f} |")
    slowest = max(medians.values())
    print(f"\nSlowest: {slowest:.2f} s, target {TARGET_S} s: {'met' if slowest < TARGET_S else 'MISSED'}")
    return slowest < TARGET_S


if __name__ == "__main__":
    sys.exit(not main())
