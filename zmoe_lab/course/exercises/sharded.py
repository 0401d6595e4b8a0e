"""Lesson 10: reading and writing parameters that no rank has whole."""

from collections.abc import Iterator

import torch
from torch import Tensor

from zmoe_lab.course import bench
from zmoe_lab.course.verdict import Mistake, Trial
from zmoe_lab.zero.access.accessors import safe_get_full_fp32_param, safe_get_full_grad

_LAYOUTS = ((4, 3), (3, 3), (2, 2))  # ranks, stage
_WEIGHTS = ("head.weight", "blocks.0.mlp.up.weight", "blocks.0.attention.qkv.weight")


def snip_scores(answer: bench.Answer) -> Iterator[Trial]:
    for ranks, stage in _LAYOUTS:
        by_rank = bench.run(_score, answer, stage, ranks=ranks)
        yours, weight, grad = (torch.stack(part) for part in zip(*by_rank, strict=True))
        suspects = {
            "": (weight * grad).abs(),
            "Some scores are negative. A large change either way matters: take the absolute value.": weight
            * grad,
            "That is the weight's magnitude alone. SNIP multiplies it by the gradient.": weight.abs(),
            "That is the gradient's magnitude alone. SNIP multiplies it by the weight.": grad.abs(),
        }
        hint = bench.first_match(yours, suspects, "The score is `|weight × gradient|`, element by element.")
        measured = f"{yours[0].numel()} scores; they {'differ from' if hint else 'are'} SNIP's"
        yield Trial(f"{ranks} ranks, stage {stage}", measured, hint)


def _score(answer: bench.Answer, stage: int) -> list[Tensor]:
    engine = bench.tiny_engine(stage)
    bench.backward(engine)
    param = engine.module.get_parameter(bench.dice().choice(_WEIGHTS))
    weight, grad = safe_get_full_fp32_param(param), safe_get_full_grad(param)
    assert grad is not None
    advice = "The `local` accessors give one rank's flat chunk, and the `full` ones the whole."
    yours = bench.as_tensor(answer(param), tuple(weight.shape), advice=advice)
    if not torch.equal(weight, safe_get_full_fp32_param(param)):
        raise Mistake("The weights have changed. Scoring only reads them.")
    return [tensor.detach().cpu() for tensor in (yours, weight, grad)]


def prune_lowest(answer: bench.Answer) -> Iterator[Trial]:
    for ranks, stage in _LAYOUTS:
        before, after, scores, count = bench.run(_prune, answer, stage, ranks=ranks)[0]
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


def _prune(answer: bench.Answer, stage: int) -> tuple[Tensor, Tensor, Tensor, int]:
    engine, dice = bench.tiny_engine(stage, config={"bf16": {"enabled": True}}), bench.dice()
    param = engine.module.get_parameter(dice.choice(_WEIGHTS))
    bench.backward(engine)
    engine.step()  # now the masters have digits that the working weights lack, and those must survive
    before, count = safe_get_full_fp32_param(param), dice.randint(30, 100)
    scores = bench.drawn(before.numel()).argsort().view(before.shape) / before.numel()
    answer(param, bench.to_device(scores), count)
    return before.cpu(), safe_get_full_fp32_param(param).cpu(), scores, count
