"""Lesson 8: overflow, and Adam on the host."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zmoe_lab.course import bench
from zmoe_lab.course.contract import Contract
from zmoe_lab.course.verdict import Mistake, Trial
from zmoe_lab.zero.access.accessors import safe_get_full_fp32_param, safe_get_local_grad, safe_set_local_grad

# Each step's bad value, and the rank that gets it. None is a drawn one.
_PLANTED = {
    "all finite": (None, None),
    "inf on the last rank": (math.inf, -1),
    "NaN on one rank": (math.nan, None),
    "−inf on the first rank": (-math.inf, 0),
    "all finite again": (None, None),
}


def any_overflow(answer: bench.Answer) -> Iterator[Trial]:
    for ranks in (2, 4):
        run = bench.run(_overflows, answer, ranks=ranks, contract=Contract(on_device=False))
        for planted, rows in zip(_PLANTED, zip(*run, strict=True), strict=True):
            votes, skipped = [vote for vote, _ in rows], rows[0][1]
            if set(votes) == {skipped}:
                hint = ""
            elif len(set(votes)) > 1:
                hint = "The ranks disagree: some would skip while others step. All-reduce the flag."
            elif not skipped:
                hint = (
                    "Every element is finite, and you reported an overflow. Return True for a bad gradient."
                )
            elif "NaN" in planted:
                hint = "An infinity is caught and a NaN is not. `torch.isfinite` covers both."
            elif "−inf" in planted:
                hint = "This one is negative, and on rank 0. `torch.isfinite` covers both signs."
            else:
                hint = "One bad element on one rank is enough to spoil the step, and no rank reported it."
            measured = (
                f"{sum(votes)} of {ranks} ranks say skip; the engine {'skipped' if skipped else 'stepped'}"
            )
            yield Trial(f"{ranks} ranks, {planted}", measured, hint)


def _overflows(answer: bench.Answer) -> list[tuple[bool, bool]]:
    engine = bench.tiny_engine(config={"fp16": {"enabled": True, "initial_scale_power": 4}})
    param, rows = engine.get_parameter("module.head.weight"), []
    dice, ranks = bench.dice(), range(dist.get_world_size())
    for window, (value, where) in enumerate(_PLANTED.values()):
        bench.backward(engine, window)
        chunk = safe_get_local_grad(param)
        assert chunk is not None
        rank, place = dice.choice(ranks) if where is None else ranks[where], dice.randrange(50)
        if value is not None and dist.get_rank() == rank:
            chunk[place] = value
        safe_set_local_grad(param, chunk)
        vote, before = bench.as_truth(answer(chunk)), engine.skipped_steps
        engine.step()
        rows.append((vote, engine.skipped_steps > before))
    return rows


_SLIPS = {
    "": "",
    "bias": "The moments start at zero, so early on they are too small. Divide each by `1 - beta**step`.",
    "late": "The bias correction is one step ahead. `step` already counts from 1.",
    "eps": "`eps` is under the square root. Add it after.",
    "no decay": "Weight decay is missing: first shrink the weight by `lr * weight_decay` of itself.",
    "l2": "The decay went into the gradient, as in the original Adam. AdamW takes it off the weight.",
}


def adam_step(answer: bench.Answer) -> Iterator[Trial]:
    for ranks, stage in ((2, 2), (3, 3)):
        error = max(
            bench.run(_train, answer, stage, ranks=ranks, contract=Contract((0, 2, 3), on_device=False))
        )
        hint = (
            "" if error < 1e-3 else "Each step looks right alone, but the run drifts. Use only the arguments."
        )
        measured = f"after 3 steps the update differs from the C kernel's by {error:.0e} of its size"
        yield Trial(f"{ranks} ranks, stage {stage}", measured, hint)


def _train(answer: bench.Answer, stage: int) -> float:
    def part(weight: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, *settings: Any) -> None:
        before = [tensor.double() for tensor in (weight, grad, exp_avg, exp_avg_sq)]
        answer(weight, grad, exp_avg, exp_avg_sq, *settings)
        if before[1].any():  # a chunk that is all padding proves nothing
            _inspect(before, [weight - before[0], exp_avg, exp_avg_sq], settings)

    # A large eps and decay, so that putting either in the wrong place shows.
    lr, beta1, beta2, eps, decay = (
        value * bench.dice().uniform(0.9, 1) for value in (0.01, 0.8, 0.9, 1e-3, 0.2)
    )
    adam = {"type": "AdamW", "params": {"lr": lr, "betas": [beta1, beta2], "eps": eps, "weight_decay": decay}}
    updates, zero = [], {"offload_optimizer": {"device": "cpu"}}
    for function in (part, None):
        engine = bench.tiny_engine(stage, None, zero, {"optimizer": adam}, adam_step=function)
        start = torch.cat([safe_get_full_fp32_param(param).flatten() for param in engine.parameters()])
        for window in range(3):
            bench.backward(engine, window)
            engine.step()
        updates.append(
            torch.cat([safe_get_full_fp32_param(p).flatten() for p in engine.parameters()]) - start
        )
    return float((updates[0] - updates[1]).norm() / updates[1].norm())


def _inspect(before: list[Tensor], yours: list[Tensor], settings: tuple[Any, ...]) -> None:
    for slip, hint in _SLIPS.items():
        expected = _adam(slip, *before, *settings)
        if all(bench.close(mine, theirs, 1e-3) for mine, theirs in zip(yours, expected, strict=True)):
            if slip:
                raise Mistake(hint)
            return
    right = _adam("", *before, *settings)
    for name, index, old in (("exp_avg", 1, before[2]), ("exp_avg_sq", 2, before[3]), ("weight", 0, 0)):
        if not (yours[index] - old).any():
            raise Mistake(
                f"`{name}` did not change. Update it in place: `x = ...` only renames, `x.copy_(...)` writes."
            )
        if not bench.close(yours[index], right[index], 1e-3):
            size = bench.in_words(bench.factor(yours[index], right[index]))
            what = f"`{name}`" if index else "change of `weight`"
            raise Mistake(f"At step {settings[0]} the {what} is {size}. Hold that line against the formula.")


def _adam(slip: str, weight: Tensor, grad: Tensor, m: Tensor, v: Tensor, *settings: Any) -> list[Tensor]:
    """The weight's change and the new moments in float64, with one of the usual mistakes or none."""
    step, lr, (beta1, beta2), eps, decay = settings
    if slip == "l2":
        grad = grad + decay * weight
    m, v = beta1 * m + (1 - beta1) * grad, beta2 * v + (1 - beta2) * grad**2
    step = {"bias": math.inf, "late": step + 1}.get(slip, step)
    mean, square = m / (1 - beta1**step), v / (1 - beta2**step)
    spread = (square + eps).sqrt() if slip == "eps" else square.sqrt() + eps
    shrink = 0 if slip in ("l2", "no decay") else decay * weight
    return [-lr * (mean / spread + shrink), m, v]
