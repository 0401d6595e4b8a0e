"""Lesson 11: name a hidden fault, and write a check of your own."""

import copy
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from zmoe_lab.course import bench
from zmoe_lab.course.verdict import Mistake, Trial
from zmoe_lab.ranks import launch
from zmoe_lab.zero.core.norm import NormShare, global_norm

if TYPE_CHECKING:
    from zmoe_lab.tracing import Trace


def mystery(guess: object, run: Any = None) -> Iterator[Trial]:
    from zmoe_lab.checks import diagnose
    from zmoe_lab.views.catalog import VIEWS

    if not hasattr(run, "suspects"):
        raise TypeError('Pass the mystery too: course.check("mystery", guess, zl.cases.mystery(seed)).')
    names = {
        _plain(spelling): name
        for name, title in run.suspects.items()
        for spelling in (name, title, f"{name} {title}")
    }
    if (name := names.get(_plain(str(guess)))) is None:
        raise Mistake(
            f"`{guess}` is not a suspect. Give one's title, or its number: {', '.join(run.suspects)}."
        )
    findings = [finding for finding in diagnose(run.trace).findings if finding.check == run.case.check]
    if name == run.case.name:
        yield Trial(f"{name}: {run.suspects[name]}", findings[0].message if findings else run.case.story)
        return
    hint = "Not that one. Which number would that suspect make wrong, and is it wrong here?"
    if findings and (view := findings[0].view):
        place = f"the tab {VIEWS[view].title}" if view in VIEWS else f"`zl.views.{view}`"
        hint += f" Look at {place}, in step {findings[0].step or 0}."
    yield Trial(f"{name}: {run.suspects[name]}", "not what was planted", hint)


def _plain(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


_STEPS = 4
# The rows of `norms` in which the reported norm is wrong, by what factor, and the hint for misjudging that.
_FAULTS = {
    "a healthy norm": ("rank < 0", 1.0, "A false alarm. The columns differ by rounding: allow, say, 0.1%."),
    "twice too large": ("rank >= 0", 2.0, "Missed. The ranks agree and are all wrong: compare with `true`."),
    "too small": ("rank >= 0", 0.6, "Missed. A norm that is too small is as wrong as one too large."),
    "5% off on the last rank": ("rank == rank.max()", 1.05, "Missed. One rank is enough: look at every row."),
    "5% off in the last step": ("step == step.max()", 1.05, "Missed. It may begin late: look at every step."),
    "2% off in one row": ("rank == {rank} and step == {step}", 0.98, "Missed. One row, 2% off, is enough."),
}


def norm_is_wrong(answer: bench.Answer) -> Iterator[Trial]:
    for ranks in (2, 3):
        healthy = launch(_record, ranks=ranks, device=bench.STRICT).trace
        alarms = bench.run(_judge, answer, healthy, ranks=1)[0]
        for fault, (_, factor, hint) in _FAULTS.items():
            said = "you raise the alarm" if alarms[fault] else "you let it pass"
            yield Trial(f"{ranks} ranks, {fault}", said, hint if alarms[fault] == (factor == 1) else "")


def _in_fp32(shares: Sequence[NormShare], device: torch.device) -> Tensor:
    """As on a GPU. In float64 the norm can equal the measured one, and `!=` would pass."""
    return global_norm(shares, device).float()


def _record() -> None:
    from zmoe_lab.tracing import trace

    engine = bench.tiny_engine(norm=_in_fp32)
    with trace(engine):
        for window in range(_STEPS):
            bench.backward(engine, window)
            engine.step()


def _judge(answer: bench.Answer, healthy: "Trace") -> dict[str, bool]:
    """Each fault is written into a copy of the trace. They come in a drawn order."""
    dice, alarms = bench.dice(), {}
    for fault in dice.sample(list(_FAULTS), len(_FAULTS)):
        rows, factor, _ = _FAULTS[fault]
        rows = rows.format(rank=dice.choice(healthy.info.ranks), step=dice.randrange(1, _STEPS - 1))
        trace = copy.deepcopy(healthy)
        trace.norms.loc[trace.norms.query(rows).index, "reported"] *= factor
        alarms[fault] = bench.as_truth(answer(trace))
    return alarms
