"""How long each control takes to redraw its view, from the change of value to the finished PNG.

python -m tests.benchmarks.views [--rounds 9]
"""

import argparse
import sys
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    cases = {  # each with the seconds that a redraw may take
        "teaching run": (traced(steps=20, experts=4, ep_size=2, stall=True), 0.2),
        "700 steps": (synthetic(steps=700, kernels=1), 1.0),
        "2 steps": (synthetic(ranks=8, steps=2, layers=24, kernels=220), 1.0),
    }
    columns = {
        name: harness.interleave(contenders(trace), rounds, warmup=1) for name, (trace, _) in cases.items()
    }
    rows = [sum(map(len, trace.tables.values())) for trace, _ in cases.values()]
    print(f"{harness.machine()}\n\nMedian, ms\n")
    print(
        "| Control | " + " | ".join(f"{name}, {n:,} rows" for name, n in zip(cases, rows, strict=True)) + " |"
    )
    print("|---" + "|--:" * len(cases) + "|")
    for control in next(iter(columns.values())):
        cells = (f"{timings[control].median * 1e3:.0f}" for timings in columns.values())
        print(f"| {control} | {' | '.join(cells)} |")
    slowest = {name: max(timing.median for timing in timings.values()) for name, timings in columns.items()}
    met = [
        harness.verdict(f"Budget over slowest, {name}", cases[name][1] / slowest[name], 1) for name in cases
    ]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
