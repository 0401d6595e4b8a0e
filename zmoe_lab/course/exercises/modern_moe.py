"""Lesson 14: Mixtral's router, and balancing by a bias."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zmoe_lab.comm import groups
from zmoe_lab.course import bench
from zmoe_lab.course.contract import Contract
from zmoe_lab.course.verdict import Mistake, Trial
from zmoe_lab.moe.bias import ExpertBias
from zmoe_lab.moe.gate import top_k_gate

_ADVICE = "A router runs in every layer and pass, so keep all its numbers on the device."
_LAYOUTS = ((2, 8, 2), (3, 16, 4))  # ranks, experts, k


def mixtral_router(answer: bench.Answer) -> Iterator[Trial]:
    return _router(answer, has_bias=False)


def biased_router(answer: bench.Answer) -> Iterator[Trial]:
    return _router(answer, has_bias=True)


def _router(answer: bench.Answer, has_bias: bool) -> Iterator[Trial]:
    for ranks, experts, k in _LAYOUTS:
        ratio = bench.run(
            _route, answer, experts, k, has_bias, ranks=ranks, contract=Contract(no_wait=_ADVICE)
        )[0]
        hint = (
            ""
            if bench.close(ratio, 1)
            else "The weights are right, and their gradient is not. Do not detach."
        )
        measured = f"experts and weights are the engine's; the logits' gradient is {bench.in_words(ratio)}"
        yield Trial(f"{ranks} ranks, {experts} experts, k={k}", measured, hint)


def _route(answer: bench.Answer, experts: int, k: int, has_bias: bool) -> float:
    tokens, key = bench.dice().randint(20, 40), 10 * dist.get_rank()
    logits, pull = (bench.to_device(bench.drawn(tokens, experts, key=key + n)) for n in (1, 2))
    bias = bench.to_device(0.2 * bench.drawn(experts))
    logits.requires_grad_()
    scores = logits.sigmoid() if has_bias else logits.softmax(dim=1)
    chosen = (scores + bias * has_bias).topk(k).indices
    weights = top_k_gate(logits, k, None, chosen, score_func="sigmoid" if has_bias else "softmax")[1]

    def spread(indices: Tensor, values: Tensor) -> Tensor:
        """A column for each expert, so that the order of a token's choices does not matter."""
        return torch.zeros_like(pull).scatter(1, indices, values)

    def normalised(values: Tensor) -> Tensor:
        return spread(chosen, values.gather(1, chosen) / values.gather(1, chosen).sum(dim=1, keepdim=True))

    your_experts, your_weights = _pair(answer(logits, bias, k) if has_bias else answer(logits, k), tokens, k)
    if not torch.equal(your_experts.sort().values, chosen.sort().values):
        by = "the sigmoid of its logit plus its bias" if has_bias else "its logit"
        raise Mistake(f"`experts` must hold each token's k best experts, where an expert counts by {by}.")
    suspects: Mapping[str, Tensor] = {
        "": spread(chosen, weights),
        "A token's weights must add up to 1. Divide them by their sum.": spread(
            chosen, scores.gather(1, chosen)
        ),
        "The bias chooses the experts, and must not get into their weights.": normalised(scores + bias),
        "Those come from a softmax. Here each score is a sigmoid.": normalised(logits.softmax(dim=1)),
    }
    yours = spread(your_experts, your_weights.float())
    if hint := bench.first_match(
        yours, suspects, "Weigh by the chosen experts' scores, divided by their sum."
    ):
        raise Mistake(hint)
    if not yours.requires_grad:
        return 0.0
    gradients = (
        torch.autograd.grad((one * pull).sum(), logits)[0] for one in (yours, spread(chosen, weights))
    )
    return bench.factor(*gradients)


def _pair(result: Any, tokens: int, k: int) -> tuple[Tensor, Tensor]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise Mistake(f"Return `(experts, weights)`. You returned {bench.describe(result)}.")
    experts = bench.as_tensor(result[0], (tokens, k), "`experts`")
    if experts.dtype != torch.int64:
        raise Mistake("`experts` comes first, and holds indices. `topk` returns the values first.")
    return experts, bench.as_tensor(result[1], (tokens, k), "`weights`")


def update_bias(answer: bench.Answer) -> Iterator[Trial]:
    contract = Contract(in_place=(0,), on_device=False, no_wait="`sign` needs no `if`.")
    for ranks, experts, _ in _LAYOUTS:
        by_rank = bench.run(_update, answer, experts, ranks=ranks, contract=contract)
        yours, right, alone = (torch.stack(part) for part in zip(*by_rank, strict=True))
        suspects = {
            "": right,
            "Each rank went by its own load, so their routers drift apart. Sum the ranks' loads.": alone,
            "That is the wrong way round. A busy expert's bias falls.": -right,
            "An expert with exactly the mean load keeps its bias.": right + (right == 0) * yours,
        }
        hint = bench.first_match(yours, suspects, "Each bias moves by exactly `rate`, whatever the load is.")
        if not yours.any():
            hint = "`bias` has not changed. Update it in place, with `+=` or `-=`."
        agree = int(torch.isclose(yours, right, atol=1e-6).all(dim=0).sum())
        yield Trial(f"{ranks} ranks, {experts} experts", f"{agree} biases moved as the engine's do", hint)


def _update(answer: bench.Answer, experts: int) -> list[Tensor]:
    """How the bias moves: by the answer, in the engine, and by this rank's load alone."""
    rate, ranks = bench.dice().uniform(0.005, 0.05), dist.get_world_size()
    loads = (30 * bench.drawn(ranks, experts).abs()).long()
    loads[0, 1] += -loads[:, 1:].sum() % (experts - 1)  # so that the mean is whole, and expert 0 can have it
    loads[:, 0], loads[-1, 0] = 0, loads[:, 1:].sum() // (experts - 1)
    load, start = bench.to_device(loads[dist.get_rank()]), bench.to_device(0.1 * bench.drawn(experts, key=1))
    answer(bias := start.clone(), load, rate)
    balancer = ExpertBias(experts, rate).to(load.device)
    balancer.count_in_backward(output := torch.zeros((), requires_grad=True).clone(), load)
    output.backward()
    balancer.update(groups.everyone("norm"))
    return [move.cpu() for move in (bias - start, balancer.bias, rate * (load.float().mean() - load).sign())]
