"""Lesson 6: what a gradient is divided by."""

import math
from collections.abc import Iterator, Sequence
from random import Random

import torch
import torch.distributed as dist
from torch import Tensor

from zmoe_lab.course import bench
from zmoe_lab.course.contract import Contract
from zmoe_lab.course.verdict import Mistake, Trial
from zmoe_lab.engine import Parts
from zmoe_lab.engine.engine import Engine
from zmoe_lab.zero.access.accessors import safe_get_full_grad

Pair = tuple[dict[str, Tensor], dict[str, Tensor]]  # the answer's gradients and the right ones, by kind

# By number of ranks: the (ep_size, accumulation steps) to try.
_LAYOUTS = {4: ((1, 1), (2, 1), (4, 1), (2, 3)), 3: ((1, 2),)}


def divisor(answer: bench.Answer) -> Iterator[Trial]:
    for ranks, layouts in _LAYOUTS.items():
        ratios = _ratios(bench.run(_divide, answer, layouts, ranks=ranks))
        for (ep_size, steps), (dense, expert) in zip(layouts, ratios, strict=True):
            measured = f"dense gradients are {bench.in_words(dense)}; experts' are {bench.in_words(expert)}"
            hint = _divisor_hint(dense, expert, ranks, ep_size, steps)
            yield Trial(
                f"{ranks} ranks, ep={ep_size}, {steps} micro-batch{'es' * (steps > 1)}", measured, hint
            )

    def draw(dice: Random) -> tuple[int, int, int, bool]:
        ep_size = dice.choice((1, 1, 2, 3, 8, 64))
        return ep_size * dice.randint(1, 40), ep_size, dice.randint(1, 32), ep_size > 1 or dice.random() < 0.5

    yield bench.on_drawn_inputs(
        answer, draw, Parts().divisor, lambda yours, right: bench.close(bench.as_number(yours), right)
    )


def _ratios(by_rank: Sequence[list[Pair]]) -> Iterator[tuple[float, float]]:
    """Each layout's dense and expert factor, over all ranks: one rank's experts may have got no token."""

    def ratio(pairs: Sequence[Pair], kind: str) -> float:
        yours, right = (torch.cat([one[kind] for one in side]) for side in zip(*pairs, strict=True))
        return bench.factor(yours, right)

    for pairs in zip(*by_rank, strict=True):
        yield ratio(pairs, "dense"), ratio(pairs, "expert")


def _divisor_hint(dense: float, expert: float, ranks: int, ep_size: int, steps: int) -> str:
    """A verdict shows the first hint, so the simpler layouts before this one were right."""
    if bench.close(dense, 1) and bench.close(expert, 1):
        return ""
    if steps > 1 and steps in (round(dense, 3), round(expert, 3)):
        return (
            f"Right with one micro-batch, {bench.in_words(steps)} with {steps}. "
            "The objective is the mean over the accumulation steps too."
        )
    if not bench.close(dense, 1):
        return f"Dense gradients are {bench.in_words(dense)}. How many losses do {ranks} ranks add up?"
    if ep_size == 1:
        return f"Experts' gradients are {bench.in_words(expert)} even at ep=1, where all ranks hold them all."
    advice = (
        f"Only {ranks // ep_size} ranks hold each expert, but whose tokens has each of them seen?"
        if expert > 1
        else "The all-to-all moves tokens and never copies one, so nothing is counted twice."
    )
    return f"Experts' gradients are right at ep=1, {bench.in_words(expert)} at ep={ep_size}. {advice}"


def _divide(answer: bench.Answer, layouts: tuple[tuple[int, int], ...]) -> list[Pair]:
    def part(*arguments: object) -> float:
        if not 0 < (value := bench.as_number(answer(*arguments))) < math.inf:
            raise Mistake(f"A divisor must be a positive number, and yours is {value}.")
        return value

    pairs = []
    for ep_size, steps in layouts:
        yours, right = (_gradients(_engine(ep_size, steps, **parts)) for parts in ({"divisor": part}, {}))
        pairs.append((yours, right))
    return pairs


def _engine(ep_size: int, steps: int = 1, **parts: bench.Answer) -> Engine:
    model, config = {"experts": 4, "ep_size": ep_size}, {"gradient_accumulation_steps": steps}
    return bench.tiny_engine(2, model, None, config, **parts)


def _gradients(engine: Engine) -> dict[str, Tensor]:
    bench.backward(engine)
    return _by_kind(engine, {name: safe_get_full_grad(shard.param) for name, shard in engine.shards.items()})


def _by_kind(engine: Engine, gradients: dict[str, Tensor | None]) -> dict[str, Tensor]:
    pieces: dict[str, list[Tensor]] = {"dense": [], "expert": []}
    for name, gradient in gradients.items():
        assert gradient is not None
        pieces[engine.shards[name].kind].append(gradient.flatten().cpu())
    return {kind: torch.cat(flat) for kind, flat in pieces.items()}


def average_gradient(answer: bench.Answer) -> Iterator[Trial]:
    in_place = Contract(in_place=(0,), on_device=False)
    for ranks, ep_sizes in ((4, (1, 2, 4)), (3, (1,))):
        results = _ratios(bench.run(_average, answer, ep_sizes, ranks=ranks, contract=in_place))
        for ep_size, (dense, expert) in zip(ep_sizes, results, strict=True):
            measured = f"dense gradients are {bench.in_words(dense)}; experts' are {bench.in_words(expert)}"
            yield Trial(
                f"{ranks} ranks, ep={ep_size}", measured, _average_hint(dense, expert, ranks, ep_size)
            )


def _average_hint(dense: float, expert: float, ranks: int, ep_size: int) -> str:
    if math.isnan(dense):
        return "Dense gradients point the wrong way. Each must be summed over all ranks, in place."
    if math.isnan(expert):
        return (
            f"At ep={ep_size} the experts' gradients point the wrong way. Ranks hold different experts, "
            "so sum only over those that hold this one: pass `group=holders`."
        )
    if bench.close(dense, ranks):
        return (
            "The caller's `grad` holds the sum, undivided. `grad = grad / n` makes a new tensor, which the "
            "caller never sees. `grad /= n` divides in place."
        )
    if ranks != 4 and bench.close(dense, ranks / 4):
        return "That divides by 4 on any number of ranks. Ask `dist.get_world_size()`."
    return _divisor_hint(dense, expert, ranks, ep_size, 1)


def _average(answer: bench.Answer, ep_sizes: tuple[int, ...]) -> list[Pair]:
    """Reduce plain autograd's gradients with the answer, and compare them with the engine's."""
    pairs, everyone = [], range(dist.get_world_size())
    for ep_size in ep_sizes:
        engine = _engine(ep_size)
        model, right = bench.tiny_model(experts=4, ep_size=ep_size).to(engine.device), _gradients(engine)
        column, _ = dist.new_subgroups_by_enumeration([list(everyone[i::ep_size]) for i in range(ep_size)])
        model(bench.batch()).backward()
        grads = {name: param.grad for name, param in model.named_parameters()}
        before = _by_kind(engine, grads)["dense"]
        for name, grad in grads.items():
            answer(grad, column if engine.shards[name].kind == "expert" else dist.group.WORLD)
        pairs.append((_by_kind(engine, grads), right))
        if torch.equal(before, pairs[-1][0]["dense"]):
            raise Mistake("`grad` has not changed. Work in place: what your function returns is not used.")
    return pairs
