"""Lesson 10: reading and writing parameters that no rank has whole."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from zmoe_lab.course import bench
from zmoe_lab.course.verdict import Trial
from zmoe_lab.zero.access.accessors import safe_get_full_fp32_param, safe_get_full_grad

_LAYOUTS = ((4, 3), (3, 3), (2, 2))  # ranks, stage
_WEIGHT = "module.head.weight"


def snip_scores(answer: bench.Answer) -> Iterator[Trial]:
    for ranks, stage in _LAYOUTS:
        yours, weight, grad = bench.run(_score, answer, stage, ranks=ranks)[0]
        suspects = {
            "": (weight * grad).abs(),
            "Some scores are negative. A large change either way matters: take the absolute value.": weight
            * grad,
            "That is the weight's magnitude alone. SNIP multiplies it by the gradient.": weight.abs(),
            "That is the gradient's magnitude alone. SNIP multiplies it by the weight.": grad.abs(),
        }
        hint = bench.first_match(yours, suspects, "The score is `|weight × gradient|`, element by element.")
        measured = f"{yours.numel()} scores; they {'differ from' if hint else 'are'} SNIP's"
        yield Trial(f"{ranks} ranks, stage {stage}", measured, hint)


def _score(answer: bench.Answer, stage: int) -> tuple[Tensor, Tensor, Tensor | None]:
    engine = bench.tiny_engine(stage)
    bench.backward(engine)
    param = engine.get_parameter(_WEIGHT)
    weight, grad = safe_get_full_fp32_param(param), safe_get_full_grad(param)
    advice = "The `local` accessors give one rank's flat chunk, and the `full` ones the whole."
    return bench.as_tensor(answer(param), tuple(weight.shape), advice=advice), weight, grad


def prune_lowest(answer: bench.Answer) -> Iterator[Trial]:
    for (ranks, stage), count in zip(_LAYOUTS, (100, 57, 200), strict=True):
        before, after, scores = bench.run(_prune, answer, stage, count, ranks=ranks)[0]
        zeros, places = after == 0, scores.flatten().argsort().argsort().view_as(scores)
        if torch.equal(after, before):
            hint = (
                "Nothing changed. A getter returns a copy: write it back with `zl.safe_set_full_fp32_param`."
            )
        elif torch.equal(zeros, places >= scores.numel() - count):
            hint = "Those are the highest scores, the weights that matter most. Zero the lowest."
        elif int(zeros.sum()) != count:
            hint = f"{int(zeros.sum())} weights are zero, and {count} should be."
        elif not torch.equal(zeros, places < count):
            hint = "The number is right, but these are not the lowest of `scores` over the whole tensor."
        else:
            hint = "" if torch.equal(after, before * ~zeros) else "The other weights must stay as they were."
        measured = f"{int(zeros.sum())} of {after.numel()} master weights are zero"
        yield Trial(f"{ranks} ranks, stage {stage}, count {count}", measured, hint)


def _prune(answer: bench.Answer, stage: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    engine = bench.tiny_engine(stage, config={"bf16": {"enabled": True}})
    param: nn.Parameter = engine.get_parameter(_WEIGHT)
    before = safe_get_full_fp32_param(param)
    scores = torch.rand(before.shape, generator=torch.Generator().manual_seed(1))
    answer(param, scores.clone(), count)
    return before, safe_get_full_fp32_param(param), scores
