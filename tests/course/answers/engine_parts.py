"""Answers that work on the engine's own state, or on a trace."""

import math
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests.course.answers.tensors import RACE, all_of, raced, summed, unfinished_sum

weight_of, grad_of = zl.safe_get_full_fp32_param, zl.safe_get_full_grad


def squares(shares, copies=None):
    return sum(share.squared / (copies or share.copies) for share in shares)


def share_by_share(shares, device):
    return sum(summed(share.squared.to(device)) / share.copies for share in shares) ** 0.5


def adam(weight, grad, m, v, step, lr, betas, eps, decay, correct=True, l2=False, in_place=True):
    if l2:
        grad, decay = grad + decay * weight, 0
    if not in_place:
        m, v = m.clone(), v.clone()
    m.lerp_(grad, 1 - betas[0])
    v.lerp_(grad**2, 1 - betas[1])
    first, second = (1 - beta**step if correct else 1 for beta in betas)
    weight -= lr * (m / first / ((v / second).sqrt() + eps) + decay * weight)


def adam_as_torch(weight, grad, m, v, step, lr, betas, eps, decay):
    weight.mul_(1 - lr * decay)
    m.mul_(betas[0]).add_(grad, alpha=1 - betas[0])
    v.mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])
    weight.addcdiv_(m, v.sqrt() / math.sqrt(1 - betas[1] ** step) + eps, value=-lr / (1 - betas[0] ** step))


def adam_in_numpy(weight, grad, m, v, step, lr, betas, eps, decay):
    w, g, m, v = (tensor.numpy() for tensor in (weight, grad, m, v))
    m[:], v[:] = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g * g
    w -= lr * (m / (1 - betas[0] ** step) / (np.sqrt(v / (1 - betas[1] ** step)) + eps) + decay * w)


def scores_from_chunks(param):
    chunk = (zl.safe_get_local_fp32_param(param) * zl.safe_get_local_grad(param)).abs()
    shape = zl.safe_get_shape(param)
    padded = torch.nn.functional.pad(chunk, (0, -(-shape.numel() // dist.get_world_size()) - len(chunk)))
    return all_of(padded).flatten()[: shape.numel()].view(shape)


def scores_while_gathered(param):
    grad = grad_of(param)
    with zl.GatheredParameters([param]):
        return param.detach().abs() * grad.abs()


def prune(param, scores, count, largest=False, write=True, read=weight_of):
    weights = read(param)
    weights.view(-1)[scores.flatten().topk(count, largest=largest).indices] = 0
    if write:
        zl.safe_set_full_fp32_param(param, weights)


def prune_by_places(param, scores, count):
    places = scores.flatten().argsort().argsort().view_as(scores)
    zl.safe_set_full_fp32_param(param, weight_of(param) * (places >= count))


def prune_by_threshold(param, scores, count):
    threshold = sorted(scores.flatten().tolist())[count]
    zl.safe_set_full_fp32_param(param, torch.where(scores < threshold, 0, weight_of(param)))


def error(trace):
    return trace.norms["reported"] / trace.norms["true"] - 1


WRONG = {
    "global_norm": [
        (lambda shares, device: squares(shares).sqrt(), "its own shard"),
        (lambda shares, device: summed(squares(shares, 1).to(device)).sqrt(), "stage 0"),
        (lambda shares, device: summed(squares(shares)).sqrt(), "`.to(device)`"),
        (lambda shares, device: summed(squares(shares).sqrt().to(device)) / 4, "averages the ranks' norms"),
        (lambda shares, device: (4 * all_of(squares(shares).to(device)).mean()).sqrt(), "then take the root"),
        (lambda shares, device: unfinished_sum(squares(shares).to(device)).sqrt(), RACE),
    ],
    "adam_step": [
        (partial(adam, correct=False), "start at zero"),
        (partial(adam, l2=True), "decay went into the gradient"),
        (partial(adam, in_place=False), "`exp_avg` did not change"),
        (lambda *given: adam(*given[:4], 1, *given[5:]), "At step 2"),
        (lambda *given: adam(*given[:5], 0.001, *given[6:]), "change of `weight`"),
        (lambda *given: adam(*given[:8], 0), "decay is missing"),
    ],
    "snip_scores": [
        (lambda p: (p * p.grad).abs(), "`param.grad` is `None`"),
        (lambda p: (p * grad_of(p)).abs(), "empty placeholder"),
        (lambda p: weight_of(p) * grad_of(p), "absolute value"),
        (lambda p: zl.safe_get_local_fp32_param(p).abs(), "flat chunk"),
        (lambda p: torch.ones_like(weight_of(p)), "element by element"),
        (lambda p: raced((weight_of(p) * grad_of(p)).abs()), RACE),
    ],
    "prune_lowest": [
        (partial(prune, write=False), "returns a copy"),
        (partial(prune, largest=True), "highest scores"),
        (lambda param, scores, count: prune(param, scores, 20), "should be"),
        (lambda param, scores, count: prune(param, weight_of(param).abs(), count), "not the lowest"),
        (partial(prune, read=lambda param: weight_of(param).bfloat16().float()), "must stay as they were"),
        (lambda param, scores, count: prune(param, raced(scores), count), RACE),
    ],
    "norm_is_wrong": [
        (lambda trace: (error(trace) != 0).any(), "false alarm"),
        (lambda trace: (error(trace) > 1e-3).any(), "too small is as wrong"),
        (lambda trace: (error(trace)[trace.norms["step"] == 0].abs() > 1e-3).any(), "every step"),
        (lambda trace: (error(trace)[trace.norms["rank"] == 0].abs() > 1e-3).any(), "every row"),
        (lambda trace: (error(trace).abs() > 0.03).any(), "2% off"),
        (lambda trace: True, "false alarm"),
    ],
}  # fmt: skip

RIGHT = {
    "global_norm": [
        lambda shares, device: math.sqrt(summed(squares(shares).float().to(device)).item()),
        lambda shares, device: all_of(squares(shares).sqrt().to(device)).norm(),
        share_by_share,
    ],
    "adam_step": [adam, adam_as_torch, adam_in_numpy],
    "snip_scores": [
        scores_from_chunks,
        scores_while_gathered,
        lambda p: weight_of(p).mul_(grad_of(p)).abs_(),
    ],
    "prune_lowest": [prune, prune_by_places, prune_by_threshold],
    "norm_is_wrong": [
        lambda trace: not np.allclose(trace.norms["reported"], trace.norms["true"], rtol=1e-4),
        lambda trace: error(trace).abs().max() > 0.005,
        lambda trace: any(abs(row.reported - row.true) > 1e-3 * row.true for row in trace.norms.itertuples()),
    ],
}
