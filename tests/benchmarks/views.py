"""How long each control takes to redraw its view, from the change of value to the finished PNG.

python -m tests.benchmarks.views [--rounds 9] [--cpu-time]
"""

import argparse
import statistics
import sys
import time
from itertools import cycle

from tests.benchmarks import harness
from tests.views.runs import traced
from tests.views.synthetic import synthetic
from zmoe_lab import views
from zmoe_lab.views.catalog import VIEWS


def two_values(control):
    if hasattr(control, "options"):
        return [option[1] if isinstance(option, tuple) else option for option in control.options[-2:]]
    if isinstance(control.value, tuple):
        return [(0, control.max / 2), (0, control.max * 0.9)]
    return [control.max // 2, control.max - 1]


def contenders(trace):
    """Each has a widget of its own, and moves one control back and forth."""
    found = {}
    for name, view in VIEWS.items():
        for argument in ("step", *(control.argument for control in view.controls)):
            widget = views.widget(name, trace)
            control = widget._step if argument == "step" else widget._panel().controls[argument].input
            values = cycle(two_values(control))
            found[f"{name}: {argument}"] = lambda c=control, v=values: setattr(c, "value", next(v))
    return found


def median_seconds(redraw, rounds, clock):
    redraw()
    samples = []
    for _ in range(rounds):
        start = clock()
        redraw()
        samples.append(clock() - start)
    return statistics.median(samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine; a redraw uses one thread"
    )
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    cases = {  # each with the seconds that a redraw may take
        "teaching run": (lambda: traced(steps=12, experts=4, ep_size=2, stall=True), 0.2),
        "800 steps": (lambda: synthetic(steps=800, kernels=3), 1.0),
        "2 steps": (lambda: synthetic(ranks=8, steps=2, layers=24, kernels=220), 1.0),
    }
    columns, met = {}, []
    for name, (make, budget) in cases.items():
        trace = make()
        medians = {
            key: median_seconds(redraw, options.rounds, clock) for key, redraw in contenders(trace).items()
        }
        columns[f"{name}, {sum(map(len, trace.tables.values())):,} rows"] = medians
        met.append(
            harness.verdict(f"Budget over the slowest redraw, {name}", budget / max(medians.values()), 1)
        )
    print(f"\n{harness.machine()}\n\n| Median, ms | {' | '.join(columns)} |\n|---{'|--:' * len(columns)}|")
    for control in medians:
        print(f"| {control} | {' | '.join(f'{column[control] * 1e3:.0f}' for column in columns.values())} |")
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
