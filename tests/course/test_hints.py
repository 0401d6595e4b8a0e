"""Plausible wrong answers, and the hint that each must get. The solution notebooks hold the right ones."""

import math
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl
from zmoe_lab.course.exercises import EXERCISES


def summed(x, group=None):
    total = x.clone()
    dist.all_reduce(total, group=group)
    return total


def mean_in_place(x):
    dist.all_reduce(x)
    return x / dist.get_world_size()


def scattered(x):
    chunk = x.new_empty(len(x) // dist.get_world_size())
    dist.reduce_scatter_single(chunk, x)
    return chunk


def gathered_without_a_sum(x):
    out = torch.empty_like(x)
    dist.all_gather_single(out, x.chunk(dist.get_world_size())[dist.get_rank()].clone())
    return out


def gate(logits, k, capacity, spare=0, weigh=lambda weights: weights):
    weights, experts = logits.softmax(dim=1).max(dim=1, keepdim=True)
    places = (experts == torch.arange(logits.shape[1])).cumsum(dim=0).gather(1, experts)
    return experts, weigh(weights), places <= capacity + spare


def squares(shares, once=True):
    return sum(share.squared / (share.copies if once else 1) for share in shares)


def adam(weight, grad, m, v, step, lr, betas, eps, decay, correct=True, l2=False, in_place=True):
    if l2:
        grad, decay = grad + decay * weight, 0
    if not in_place:
        m, v = m.clone(), v.clone()
    m.lerp_(grad, 1 - betas[0])
    v.lerp_(grad**2, 1 - betas[1])
    first, second = (1 - beta**step if correct else 1 for beta in betas)
    weight -= lr * (m / first / ((v / second).sqrt() + eps) + decay * weight)


def prune(param, scores, count, largest=False, write=True):
    weights = zl.safe_get_full_fp32_param(param)
    weights.view(-1)[scores.flatten().topk(count, largest=largest).indices] = 0
    if write:
        zl.safe_set_full_fp32_param(param, weights)


def norm_error(trace):
    return trace.norms["reported"] / trace.norms["true"] - 1


WRONG = [
    ("mean_over_ranks", summed, "That is the sum"),
    ("mean_over_ranks", lambda x: summed(x) / 4, "divides by 4"),
    ("mean_over_ranks", mean_in_place, "clone first"),
    ("mean_over_ranks", lambda x: summed(x) / world_size, "`dist.get_world_size()`"),  # noqa: F821
    ("two_halves", summed, "calls `all_reduce` itself"),
    ("two_halves", scattered, "shape [12]"),
    ("two_halves", gathered_without_a_sum, "exactly two calls"),
    ("chunk_bounds", lambda n, r, w: (r * (n // w), (r + 1) * (n // w)), "Round `numel / world_size` up"),
    ("chunk_bounds", lambda n, r, w: (r * math.ceil(n / w), (r + 1) * math.ceil(n / w)), "past the end"),
    ("state_bytes", lambda p, w, stage: 16 * p / (w if stage else 1), "Stage 1 shards the 12 bytes"),
    ("state_bytes", lambda p, w, stage: 4 * p + 8 * p / (w if stage else 1), "master weight"),
    ("make_it_fit", {"stage": 1}, "whole gradient"),
    ("make_it_fit", {"stage": 2}, "`reduce_bucket_size`"),
    ("make_it_fit", {"stage": 2, "offload_optimizer": {"device": "cpu"}}, "lesson 8"),
    ("bucket_rule", lambda filled, incoming, capacity: filled >= capacity, "incoming gradient too"),
    ("bucket_rule", lambda filled, incoming, capacity: filled + incoming >= capacity, "exact fit"),
    ("bucket_size", 1, "Too small"),
    ("bucket_size", 5e8, "Too large"),
    ("capacity", lambda tokens, experts, k, factor: math.ceil(tokens / experts * factor), "k slots"),
    ("capacity", lambda tokens, experts, k, factor: int(tokens * k / experts * factor), "round up"),
    ("top1_gate", partial(gate, spare=1), "off by one"),
    ("top1_gate", partial(gate, weigh=torch.ones_like), "never learns"),
    ("top1_gate", partial(gate, weigh=lambda weights: weights.detach()), "Do not detach"),
    ("divisor", lambda w, ep, a, is_expert: w / ep * a, "right at ep=1, twice too large at ep=2"),
    ("divisor", lambda w, ep, a, is_expert: w * ep * a, "right at ep=1, twice too small at ep=2"),
    ("divisor", lambda w, ep, a, is_expert: w, "Right with one micro-batch, 3 times too large with 3"),
    ("average_gradient", lambda grad, holders: summed(grad) / 4, "`group=holders`"),
    ("average_gradient", lambda grad, holders: summed(grad, holders) / holders.size(), "too large at ep=2"),
    ("global_norm", lambda shares, device: squares(shares).sqrt(), "its own shard"),
    ("global_norm", lambda shares, device: summed(squares(shares, once=False).to(device)).sqrt(), "stage 0"),
    ("global_norm", lambda shares, device: summed(squares(shares)).sqrt(), "`.to(device)`"),
    ("clip_factor", lambda norm, limit: max(1, limit / norm), "`max` where you meant `min`"),
    ("clip_factor", lambda norm, limit: limit / norm, "only ever shrinks"),
    ("any_overflow", lambda chunk: not chunk.isfinite().all(), "ranks disagree"),
    ("any_overflow", lambda chunk: summed(chunk.isinf().sum()) > 0, "a NaN is not"),
    ("adam_step", partial(adam, correct=False), "start at zero"),
    ("adam_step", partial(adam, l2=True), "decay went into the gradient"),
    ("adam_step", partial(adam, in_place=False), "`exp_avg` did not change"),
    ("count_tokens", lambda choices, n: choices.bincount(minlength=n), "first for `bincount`"),
    ("count_tokens", lambda c, n: torch.tensor([(c == e).sum().item() for e in range(n)]), "`item`"),
    ("masked_mean", lambda losses, mask: losses[mask].mean(), "The host waited"),
    ("masked_mean", lambda losses, mask: (losses * mask).mean(), "padding included"),
    ("snip_scores", lambda p: (p * p.grad).abs(), "`param.grad` is `None`"),
    ("snip_scores", lambda p: (p * zl.safe_get_full_grad(p)).abs(), "empty placeholder"),
    ("snip_scores", lambda p: zl.safe_get_full_fp32_param(p) * zl.safe_get_full_grad(p), "absolute value"),
    ("prune_lowest", partial(prune, write=False), "returns a copy"),
    ("prune_lowest", partial(prune, largest=True), "highest scores"),
    ("norm_is_wrong", lambda trace: (norm_error(trace) != 0).any(), "false alarm"),
    ("norm_is_wrong", lambda trace: (norm_error(trace) > 1e-3).any(), "too small is as wrong"),
]  # fmt: skip


def halves_by_lists(x):
    chunks = [torch.empty_like(chunk) for chunk in x.chunk(dist.get_world_size())]
    mine = torch.empty_like(chunks[0])
    dist.reduce_scatter(mine, list(x.chunk(dist.get_world_size())))
    dist.all_gather(chunks, mine)
    return torch.cat(chunks)


def gate_with_a_loop(logits, k, capacity):
    experts, taken, kept = logits.argmax(dim=1, keepdim=True), Counter(), []
    for expert in experts.flatten().tolist():
        taken[expert] += 1
        kept.append([taken[expert] <= capacity])
    return experts, logits.softmax(dim=-1).gather(1, experts), torch.tensor(kept)


# Right, and unlike the solution.
ALSO_RIGHT = [
    ("two_halves", halves_by_lists),
    ("top1_gate", gate_with_a_loop),
    ("global_norm", lambda shares, device: math.sqrt(summed(squares(shares).float().to(device)).item())),
    ("adam_step", adam),
    ("count_tokens", lambda choices, n: torch.nn.functional.one_hot(choices, n).float().sum(dim=0)),
    ("masked_mean", lambda losses, mask: (losses * mask).sum() / mask.sum()),
    ("prune_lowest", prune),
]


@pytest.mark.notebook
@pytest.mark.parametrize(("exercise", "answer"), ALSO_RIGHT, ids=[row[0] for row in ALSO_RIGHT])
def test_another_right_answer_passes(exercise, answer):
    verdict = zl.course.check(exercise, answer)
    assert verdict.solved, verdict


def test_every_exercise_has_two_wrong_answers():
    counts = Counter(exercise for exercise, _, _ in WRONG)
    assert {exercise for exercise in EXERCISES if counts[exercise] < 2} == {"mystery"}  # which is below


@pytest.mark.notebook
@pytest.mark.parametrize(("exercise", "answer", "hint"), WRONG, ids=[row[0] for row in WRONG])
def test_a_wrong_answer_gets_its_hint(exercise, answer, hint):
    verdict = zl.course.check(exercise, answer)
    assert verdict.status == "not right yet"
    assert hint in verdict.hint, verdict


@pytest.mark.notebook
def test_a_wrong_guess_points_to_the_evidence_without_naming_the_fault():
    mystery = zl.cases.mystery(2)
    assert zl.course.check("mystery", f"#{mystery.case.name}", mystery).solved
    assert "not a suspect" in zl.course.check("mystery", "experts", mystery).hint
    view = next(
        found.view for found in zl.diagnose(mystery.trace).findings if found.check == mystery.case.check
    )
    for guess in [name for name in mystery.suspects if name != mystery.case.name][:2]:
        verdict = zl.course.check("mystery", guess, mystery)
        assert not verdict.solved
        assert f"zl.views.{view}" in verdict.hint
        assert mystery.case.name not in repr(verdict)
