"""Lesson 15: a GPU script with three faults."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from zmoe_lab.course.verdict import Mistake, Trial
from zmoe_lab.device import Lab, check_virtual_cuda

if TYPE_CHECKING:
    from zmoe_lab.tracing import Trace

# What the lesson's script does, and must still do when it is mended.
_PARAMETERS, _MICRO_BATCHES, _STEPS = 8_580, 4, 8
_CHECKS = ("same_data", "loss_scaling", "syncs", "gradient_scale", "replicas")


def capstone(path: object) -> Iterator[Trial]:
    from zmoe_lab.checks import diagnose
    from zmoe_lab.scripts import run_script

    if not (isinstance(path, str | os.PathLike) and os.path.isfile(path)):
        raise Mistake(f"There is no script at `{path}`. Run the cell that writes it, and pass its path.")
    try:
        check_virtual_cuda()
    except RuntimeError as error:
        raise Mistake(f"This exercise cannot be checked here. {error}") from None
    for ranks in (2, 3):
        run = run_script(path, ranks=ranks, device=Lab(cuda=True, strict=True), steps=_STEPS, timeout=30)
        try:
            trace = run.trace
        except LookupError:
            raise Mistake(
                "The script took no optimizer step. Mend the training, and do not remove it."
            ) from None
        _refuse_another_job(trace, ranks)
        report = diagnose(trace)
        if left := list(dict.fromkeys(one.check for one in report.findings if one.severity != "note")):
            hint = (
                f"`zmoe-lab run --ranks {ranks}` still reports `{'`, `'.join(left)}`. Start with the first."
            )
            yield Trial(f"{ranks} ranks", f"findings left: {len(left)}", hint)
            return
        for name in (name for name in _CHECKS if report.checks[name].status != "passed"):
            raise Mistake(f"The check `{name}` can no longer run. {report.checks[name].reason}")
        yield Trial(f"{ranks} ranks", "no error and no warning")


def _refuse_another_job(trace: "Trace", ranks: int) -> None:
    """A finding also goes away with the code that it is about."""
    if len(trace.info.ranks) != ranks:
        raise Mistake("The ranks no longer train one model together. Keep the process group and DDP.")
    if trace.parameters.query("rank == 0 and trainable")["numel"].sum() != _PARAMETERS:
        raise Mistake("That is another model. All of the original must still train.")
    losses = trace.steps.groupby("step")["loss"].mean()
    if len(losses) < _STEPS:
        raise Mistake(f"The script ended after {len(losses)} steps. Let it train for at least {_STEPS}.")
    if len(trace.backwards) != ranks * _STEPS * _MICRO_BATCHES:
        raise Mistake(f"Each step must still accumulate {_MICRO_BATCHES} micro-batches.")
    if not losses.iloc[-2:].mean() < 0.95 * losses.iloc[0]:
        raise Mistake("The loss no longer falls.")
