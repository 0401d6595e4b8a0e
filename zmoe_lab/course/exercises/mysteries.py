"""Lesson 11: name a hidden fault, and write a check of your own."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from zmoe_lab.course import bench
from zmoe_lab.course.verdict import Mistake, Trial
from zmoe_lab.ranks import launch
from zmoe_lab.zero.core.norm import NormShare, global_norm

if TYPE_CHECKING:
    from zmoe_lab.tracing import Trace


def mystery(guess: object, run: Any = None) -> Iterator[Trial]:
    from zmoe_lab.checks import diagnose

    if not hasattr(run, "suspects"):
        raise TypeError('Pass the mystery too: course.check("mystery", guess, zl.cases.mystery(seed)).')
    name = str(guess).strip().lstrip("#")
    if name not in run.suspects:
        raise Mistake(f"`{guess}` is not a suspect. Give one of {', '.join(run.suspects)}.")
    findings = [finding for finding in diagnose(run.trace).findings if finding.check == run.case.check]
    if name == run.case.name:
        yield Trial(f"{name}: {run.suspects[name]}", findings[0].message if findings else run.case.story)
        return
    hint = f"Not that one. What fails in this run is the check called `{run.case.check}`."
    if findings and findings[0].view:
        hint += f" Look at `zl.views.{findings[0].view}` for step {findings[0].step or 0}."
    yield Trial(f"{name}: {run.suspects[name]}", "not what was planted", hint)


def _healthy(shares: Sequence[NormShare], device: torch.device) -> Tensor:
    """The right norm, in fp32 as on a GPU. In float64 it can equal the measured one, and `!=` would pass."""
    return global_norm(shares, device).float()


def _averaged(shares: Sequence[NormShare], device: torch.device) -> Tensor:
    mine = torch.stack([share.squared for share in shares]).sum().sqrt()
    dist.all_reduce(mine)
    return mine / dist.get_world_size()


def _doubled(shares: Sequence[NormShare], device: torch.device) -> Tensor:
    return global_norm(shares, device) * 2


def _last_rank_is_off(shares: Sequence[NormShare], device: torch.device) -> Tensor:
    return global_norm(shares, device) * (1.05 if dist.get_rank() == dist.get_world_size() - 1 else 1)


# Each run's norm, and the hint for misjudging it.
_NORMS = {
    "a healthy norm": (_healthy, "A false alarm. The two columns differ by rounding: allow, say, 0.1%."),
    "twice the norm, on all ranks": (
        _doubled,
        "Missed. The ranks agree and are all wrong: compare with `true`.",
    ),
    "the ranks' norms averaged": (
        _averaged,
        "Missed. A norm that is too small is as wrong as one too large.",
    ),
    "5% off, on one rank": (
        _last_rank_is_off,
        "Missed. One row that is 5% off is enough: look at every row.",
    ),
}


def norm_is_wrong(answer: bench.Answer) -> Iterator[Trial]:
    traces = [launch(_record, norm, ranks=2, device="cpu").trace for norm, _ in _NORMS.values()]
    alarms = bench.run(_judge, answer, traces, ranks=1)[0]
    for (setting, (norm, hint)), alarm in zip(_NORMS.items(), alarms, strict=True):
        misjudged = alarm == (norm is _healthy)
        yield Trial(setting, "you raise the alarm" if alarm else "you let it pass", hint if misjudged else "")


def _record(norm: bench.Answer) -> None:
    from zmoe_lab.tracing import trace

    engine = bench.tiny_engine(model={"experts": 4, "ep_size": 2}, norm=norm)
    with trace(engine):
        for window in range(2):
            bench.backward(engine, window)
            engine.step()


def _judge(answer: bench.Answer, traces: "list[Trace]") -> list[bool]:
    return [bench.as_truth(answer(trace)) for trace in traces]
