"""Run every check, and list each finding that follows from another under that cause."""

from dataclasses import replace
from types import ModuleType

import numpy as np

from zmoe_lab.checks.coverage import coverage
from zmoe_lab.checks.distributed import bucket_contents, collectives, placement, unfinished
from zmoe_lab.checks.finding import Finding
from zmoe_lab.checks.gradients import accumulation, gradient_direction, gradient_scale
from zmoe_lab.checks.loop import loss_scaling, no_gradient, same_data, token_weights
from zmoe_lab.checks.moe import dispatch, expert_load, tokens
from zmoe_lab.checks.optimizer import (
    clipping,
    learning_rate,
    non_finite,
    norm,
    optimizer_state,
    skipped_steps,
    update,
)
from zmoe_lab.checks.performance import bucket_fill, memory_growth, stragglers, syncs
from zmoe_lab.checks.report import Outcome, Report
from zmoe_lab.checks.requirements import NotCheckedError, need_all_ranks, need_last_step
from zmoe_lab.checks.weights import frozen, master_weights, pruning, replicas
from zmoe_lab.tables.data import TraceData
from zmoe_lab.tables.evidence import Evidence

_GRADIENTS = (accumulation, gradient_direction, gradient_scale)
_WEIGHTS = (frozen, master_weights, update, replicas)
_AFTER_REDUCTION = (non_finite, norm, clipping, *_WEIGHTS)
# These compare ranks. A trace that lacks some ranks can show that they fail, but never that they pass.
_ACROSS_RANKS = (*_GRADIENTS, bucket_contents, collectives, skipped_steps, non_finite, replicas)

# Every check, and the other checks that its fault can make fail too. The order breaks ties between findings
# of one step, so a cause stands above its consequences.
_CONSEQUENCES: dict[ModuleType, tuple[ModuleType, ...]] = {
    placement: (collectives, unfinished),
    bucket_contents: (collectives, *_GRADIENTS, replicas, norm, clipping, bucket_fill, unfinished),
    skipped_steps: (collectives, *_GRADIENTS, *_AFTER_REDUCTION, unfinished),
    collectives: (*_GRADIENTS, *_AFTER_REDUCTION, unfinished),
    non_finite: (norm, clipping, *_WEIGHTS, tokens, expert_load, skipped_steps, unfinished),
    tokens: (expert_load,),
    dispatch: (no_gradient,),
    loss_scaling: (*_GRADIENTS, skipped_steps),
    accumulation: (gradient_direction, gradient_scale, norm, clipping, no_gradient, loss_scaling),
    no_gradient: (*_GRADIENTS, frozen, clipping),
    gradient_direction: (gradient_scale, norm, clipping, replicas),
    gradient_scale: (gradient_direction, accumulation),
    norm: (clipping, replicas),
    frozen: (master_weights, update, clipping, replicas),
    clipping: (replicas,),
    learning_rate: (update, replicas),
    optimizer_state: (update, replicas, learning_rate),
    update: (master_weights, replicas, non_finite),
    master_weights: (replicas, frozen, pruning),
    pruning: (replicas,),
    replicas: (),
    unfinished: (),
    same_data: (),
    syncs: (),
    stragglers: (),
    bucket_fill: (),
    expert_load: (),
    memory_growth: (),
    token_weights: (),
}
CHECKS = {module.__name__.rpartition(".")[2]: module for module in _CONSEQUENCES}


def diagnose(trace: TraceData) -> Report:
    """Say what is wrong with a run, where, by how much and what to change, from its trace alone."""
    if not isinstance(trace, TraceData):
        hint = (
            "The run traced nothing: call `zl.trace(engine)` on its ranks."
            if trace is None
            else "Pass `run.trace` or `zl.load_trace(path)`."
        )
        raise TypeError(f"diagnose takes a trace, not {type(trace).__name__}. {hint}")
    evidence = Evidence(trace)
    findings: list[Finding] = []
    outcomes = {}
    for name, module in CHECKS.items():
        try:
            with np.errstate(all="ignore"):  # a trace may hold infinities and NaNs, which checks look for
                found = list(module.check(evidence))
            if not found and module in _ACROSS_RANKS:
                need_all_ranks(trace)
                need_last_step(trace)
        except NotCheckedError as why:
            outcomes[name] = Outcome("not checked", str(why))
            continue
        failed = any(finding.severity != "note" for finding in found)
        outcomes[name] = Outcome("failed" if failed else "passed", module.__doc__ or "")
        findings += found
    return Report(_fold(findings), outcomes, list(trace.info.notes), coverage(evidence))


def _fold(findings: list[Finding]) -> list[Finding]:
    """Sort the findings, earliest error first. One that an error explains becomes its consequence."""
    order = {name: place for place, name in enumerate(CHECKS)}

    def urgency(finding: Finding) -> tuple[int, int, int]:
        severity = ("error", "warning", "note").index(finding.severity)
        return severity, finding.step if finding.severity == "error" else finding.minor, order[finding.check]

    leading: list[Finding] = []
    for finding in sorted(findings, key=urgency):
        for place, cause in enumerate(leading):
            if (
                cause.severity == "error"
                and not finding.standalone
                and CHECKS[finding.check] in _CONSEQUENCES[CHECKS[cause.check]]
                and cause.step <= finding.step
            ):
                leading[place] = replace(cause, consequences=(*cause.consequences, finding))
                break
        else:
            leading.append(finding)
    return leading
