"""Times contenders side by side. Only ratios within one run mean anything, so each round runs them all."""

import os
import platform
import random
import statistics
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass
class Timing:
    """One contender's seconds, a sample per round."""

    samples: list[float]

    @property
    def median(self):
        return statistics.median(self.samples)

    @property
    def spread(self):
        """The interquartile range, as a share of the median."""
        if len(self.samples) < 2:
            return float("nan")
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / self.median

    def speedup_over(self, other):
        """The median of the rounds' ratios, in which a slow spell of the machine cancels out."""
        return statistics.median(self._ratios(other))

    def speedup_interval(self, other):
        """The 95% confidence interval of `speedup_over`, which is a median."""
        ratios = sorted(self._ratios(other))
        # Each ratio falls below the true median with a chance of one half, so their count is binomial.
        deviation = len(ratios) ** 0.5 / 2
        outside = max(0, int(len(ratios) / 2 - 1.96 * deviation) - 1)
        return ratios[outside], ratios[-1 - outside]

    def _ratios(self, other):
        return [theirs / ours for ours, theirs in zip(self.samples, other.samples, strict=True)]


def interleave(contenders, rounds=15, warmup=2, before=lambda: None, around=nullcontext):
    """Calls each function of {name: function} once a round, and returns {name: Timing}.

    The order is shuffled, the same way in every process, so that nobody always inherits the same cache.
    `before` runs untimed ahead of each call: a barrier, for example. So does the context `around(name)`.
    """
    timings = {name: Timing([]) for name in contenders}
    shuffler = random.Random(0)
    for index in range(warmup + rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            with around(name):
                before()
                start = time.perf_counter()
                contenders[name]()
                if index >= warmup:
                    timings[name].samples.append(time.perf_counter() - start)
    return timings


def report(title, timings, ours):
    """Prints a Markdown table, with the speed of `ours` relative to each contender."""
    print(f"\n### {title}\n\n| Contender | Median, ms | Spread | Speed of {ours} |\n|---|--:|--:|--:|")
    for name, timing in timings.items():
        ratio = timings[ours].speedup_over(timing)
        print(f"| {name} | {timing.median * 1e3:.2f} | {timing.spread:.0%} | {ratio:.2f}× |")


def verdict(what, ratio, target):
    """Prints whether a ratio reaches its target, and returns the answer."""
    print(f"\n{what}: {ratio:.2f}×, target {target}×: {'met' if ratio >= target else 'MISSED'}")
    return ratio >= target


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return (
        f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores, {platform.system()}, "
        f"Python {platform.python_version()}, torch {torch.__version__}"
    )
