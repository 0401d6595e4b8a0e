"""Lesson 5: routing and capacity."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from zmoe_lab import events
from zmoe_lab.course import bench
from zmoe_lab.course.verdict import Mistake, Trial
from zmoe_lab.moe.gate import top_k_gate
from zmoe_lab.zero.access.accessors import safe_get_full_grad

_LAYERS = ((4, 1, 1.0), (4, 2, 1.0), (4, 1, 2.0), (8, 1, 1.25), (8, 3, 1.5))  # experts, k, capacity factor


def capacity(answer: bench.Answer) -> Iterator[Trial]:
    results = [
        *bench.run(_capacities, answer, _LAYERS[:3], ranks=2)[0],
        *bench.run(_capacities, answer, _LAYERS[3:], ranks=4)[0],
    ]
    for (experts, k, factor), (tokens, yours, right) in zip(_LAYERS, results, strict=True):
        share = tokens * k / experts * factor
        hint = "A fair share is the number of choices over the number of experts. Scale it by `factor`."
        if yours == right:
            hint = ""
        elif abs(yours - share) < 1:
            hint = "Nearly. Slots come whole: round up, so that an even load is never dropped."
        elif abs(yours - share / k) < 1:
            hint = f"Right for k=1, too small for k={k}. Each token takes k slots."
        elif abs(yours - share / factor) < 1:
            hint = "That is the fair share itself. `factor` adds room above it."
        setting = f"{tokens} tokens, {experts} experts, k={k}, factor {factor}"
        yield Trial(setting, f"you say {yours:g}; the layer used {right}", hint)
    yield bench.on_drawn_inputs(
        answer,
        # Powers of two and quarters, so that no way of writing the formula rounds differently.
        lambda dice: (
            dice.randint(500, 9000),
            2 ** dice.randint(2, 6),
            dice.randint(1, 4),
            dice.randint(2, 12) / 4,
        ),
        lambda tokens, experts, k, factor: math.ceil(tokens * k / experts * factor),
        operator.eq,
    )


def _capacities(
    answer: bench.Answer, layers: tuple[tuple[int, int, float], ...]
) -> list[tuple[int, float, int | None]]:
    results = []
    for experts, k, factor in layers:
        engine = bench.tiny_engine(
            model={"experts": experts, "ep_size": 2, "k": k, "capacity_factor": factor}
        )
        seen: list[events.Event] = []
        engine.hooks.subscribe(seen.append)
        engine(bench.batch())
        routed = next(event for event in seen if isinstance(event, events.Routed))
        results.append(
            (routed.tokens, bench.as_number(answer(routed.tokens, experts, k, factor)), routed.capacity)
        )
    return results


def top1_gate(answer: bench.Answer) -> Iterator[Trial]:
    for ranks, ep_size in ((2, 1), (4, 2)):
        ratio, loss, right_loss, dropped = bench.run(_train, answer, ep_size, ranks=ranks)[0]
        hint = ""
        if not bench.close(ratio, 1):
            hint = "The routing is right, but the router's gradient is not. Do not detach the weights."
        measured = (
            f"{dropped} tokens dropped; loss {loss:.5f} against the built-in gate's {right_loss:.5f}; "
            f"the router's gradient is {bench.in_words(ratio)}"
        )
        yield Trial(f"{ranks} ranks, ep={ep_size}", measured, hint)


def _train(answer: bench.Answer, ep_size: int) -> tuple[float, float, float, int]:
    dropped = []

    def gate(logits_TE: Tensor, k: int, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
        crowded = bench.to_device(bench.drawn(29, 6) + bench.drawn(6, key=1))  # so that some expert overflows
        _inspect(answer(crowded, k, 4), crowded, 4)
        choice = _inspect(answer(logits_TE, k, capacity), logits_TE, capacity)
        dropped.append(int((~choice[2]).sum()))
        return choice

    losses, gradients = [], []
    for part in (gate, None):  # with no balance loss, the router learns only through the gate's weights
        model = {"experts": 4, "ep_size": ep_size, "k": 1, "capacity_factor": 1.0, "balance_weight": 0.0}
        engine = bench.tiny_engine(model=model, gate=part)
        losses.append(float(bench.backward(engine)))
        gradients.append(safe_get_full_grad(engine.get_parameter("module.blocks.0.mlp.gate.weight")))
    return bench.factor(*gradients), losses[0], losses[1], sum(dropped)  # type: ignore[arg-type]


def _inspect(choice: Any, logits_TE: Tensor, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
    """The layer enforces the capacity itself, which would hide a gate's mistakes. So look for them here."""
    if not isinstance(choice, tuple | list) or len(choice) != 3:
        raise Mistake(f"Return `(experts, weights, kept)`. You returned {bench.describe(choice)}.")
    experts, weights, kept = (
        bench.as_tensor(part, (len(logits_TE), 1), f"`{name}`", "`keepdim=True` keeps the column.")
        for part, name in zip(choice, ("experts", "weights", "kept"), strict=True)
    )
    logits_TE = logits_TE.detach()
    right_experts, right_weights, right_kept = top_k_gate(logits_TE, 1, capacity)
    if experts.dtype != torch.int64 or not torch.equal(experts, right_experts):
        raise Mistake("`experts` must hold the index of each row's largest logit, as `argmax` gives it.")
    if kept.dtype != torch.bool:
        raise Mistake(f"`kept` must hold True and False, and yours is `{kept.dtype}`.")
    if not torch.equal(kept, right_kept):
        busiest = int(experts.flatten().bincount().argmax())
        taken = int(kept[experts == busiest].sum())
        if taken == capacity:
            raise Mistake(
                "The wrong tokens were dropped. An expert takes those that come first in the batch."
            )
        advice = (
            "The queue's count is off by one." if abs(taken - capacity) == 1 else "Drop those that come late."
        )
        raise Mistake(f"Expert {busiest} kept {taken} tokens, and its capacity is {capacity}. {advice}")
    suspects = {
        "": right_weights[kept],
        "Every weight is 1, so the router gets no gradient from the loss and never learns. Weigh by the "
        "chosen expert's softmax probability.": torch.ones_like(right_weights[kept]),
        "Those weights are raw logits. Take the softmax first.": logits_TE.gather(1, experts)[kept],
    }
    if hint := bench.first_match(weights[kept], suspects, "Take the softmax over the experts, with `dim=1`."):
        raise Mistake(hint)
    return experts, weights, kept
