"""Answers that take tensors on the device, and often communicate."""

from collections import Counter
from functools import partial

import torch
import torch.distributed as dist
from torch.nn import functional

size, rank = dist.get_world_size, dist.get_rank


def summed(x, group=None, op=dist.ReduceOp.SUM):
    total = x.clone()
    dist.all_reduce(total, op, group)
    return total


def unfinished_sum(x, group=None):
    total = x.clone()
    dist.all_reduce(total, group=group, async_op=True)
    return total


def all_of(x, group=None):
    parts = [torch.empty_like(x) for _ in range(size(group))]
    dist.all_gather(parts, x.contiguous(), group=group)
    return torch.stack(parts)


def mean_in_place(x):
    dist.all_reduce(x)
    return x / size()


def mean_after_a_wait(x):
    part = x / size()
    dist.all_reduce(part, async_op=True).wait()
    return part


def halves(x, waits=True, chunks=None, op=dist.ReduceOp.SUM, into_x=False):
    chunk, total = x.new_empty(len(x) // (chunks or size())), x if into_x else torch.empty_like(x)
    work = dist.reduce_scatter_single(chunk, x, op, async_op=True)
    if waits:
        work.wait()
    dist.all_gather_single(total, chunk.clone())
    return total


def halves_by_lists(x):
    chunks = [torch.empty_like(chunk) for chunk in x.chunk(size())]
    mine = torch.empty_like(chunks[0])
    dist.reduce_scatter(mine, list(x.chunk(size())))
    dist.all_gather(chunks, mine)
    return torch.cat(chunks)


def scattered(x):
    chunk = x.new_empty(len(x) // size())
    dist.reduce_scatter_single(chunk, x)
    return chunk


def gate(logits, k, capacity, spare=0, weigh=lambda weights: weights, fixed=None):
    weights, experts = logits.softmax(dim=1).max(dim=1, keepdim=True)
    places = functional.one_hot(experts[:, 0], logits.shape[1]).cumsum(dim=0).gather(1, experts)
    return experts, weigh(weights), places <= (fixed or capacity) + spare


def gate_with_a_loop(logits, k, capacity, on_device=True):
    experts, taken, kept = logits.argmax(dim=1, keepdim=True), Counter(), []
    for expert in experts.flatten().tolist():
        taken[expert] += 1
        kept.append([taken[expert] <= capacity])
    kept = torch.tensor(kept, device=logits.device if on_device else "cpu")
    return experts, logits.softmax(dim=-1).gather(1, experts), kept


def gate_by_pairs(logits, k, capacity):
    experts = logits.topk(k).indices
    earlier = (experts == experts.T).long().tril(-1).sum(dim=1, keepdim=True)
    return [experts, logits.log_softmax(dim=1).gather(1, experts).exp(), earlier < capacity]


def raced(tensor):
    """A round trip through the host that does not wait for the copy."""
    return tensor.to("cpu", non_blocking=True).clone().to(tensor.device)


def renamed(grad, holders):
    dist.all_reduce(grad, group=holders)
    grad = grad / size()


def positional(grad, holders):
    dist.all_reduce(grad, holders)
    grad /= size()


def by_indexing(choices, n):
    hot = torch.zeros(len(choices), n, device=choices.device)
    hot[torch.arange(len(choices), device=choices.device), choices] = 1
    return hot.sum(dim=0)


def zeros_for(choices, n):
    return torch.zeros(n, dtype=torch.long, device=choices.device)


def mixtral(logits, k, weigh=lambda best: best.softmax(dim=1)):
    best, experts = logits.topk(k)
    return experts, weigh(best)


def mixtral_as_transformers(logits, k):
    weights, experts = logits.softmax(dim=-1, dtype=torch.float).topk(k, dim=-1)
    return experts, weights / weights.sum(dim=-1, keepdim=True)


def mixtral_by_sorting(logits, k):
    experts = logits.argsort(dim=1)[:, -k:]
    return experts, logits.gather(1, experts).softmax(dim=1)


def biased(logits, bias, k, choose=1, weigh=0, normalise=True, score=torch.sigmoid):
    experts = (logits.sigmoid() + choose * bias).topk(k).indices
    weights = (score(logits) + weigh * bias).gather(1, experts)
    return experts, weights / weights.sum(dim=1, keepdim=True) if normalise else weights


def biased_by_sorting(logits, bias, k):
    experts = (logits.sigmoid() + bias).argsort(dim=1)[:, -k:]
    return experts, functional.normalize(logits.gather(1, experts).sigmoid(), p=1, dim=1)


def biased_in_logs(logits, bias, k):
    experts = (bias + 1 / (1 + (-logits).exp())).topk(k).indices
    return [experts, functional.logsigmoid(logits).gather(1, experts).softmax(dim=1)]


def towards_even(total):
    return (total.float().mean() - total).sign()


def bias_by_where(bias, load, rate):
    total = summed(load)
    excess = total * len(total) - total.sum()
    bias.copy_(torch.where(excess > 0, bias - rate, torch.where(excess < 0, bias + rate, bias)))


def bias_spoils_load(bias, load, rate):
    dist.all_reduce(load)
    bias += rate * towards_even(load)


RACE = "a race"

WRONG = {
    "mean_over_ranks": [
        (summed, "That is the sum"),
        (lambda x: summed(x) / 4, "divides by 4"),
        (mean_in_place, "clone first"),
        (lambda x: summed(x) / world_size, "`dist.get_world_size()`"),  # noqa: F821
        (lambda x: unfinished_sum(x / size()), RACE),
        (lambda x: summed(x).cpu() / size(), "on the host"),
    ],
    "two_halves": [
        (summed, "calls `all_reduce` itself"),
        (scattered, "the shape of `x`"),
        (lambda x: all_of(x).sum(dim=0), "exactly two calls"),
        (partial(halves, waits=False), RACE),
        (partial(halves, chunks=4), "stopped"),
        (partial(halves, into_x=True), "clone first"),
        (lambda x: halves(x) / size(), "That is the mean"),
    ],
    "top1_gate": [
        (partial(gate, spare=1), "off by one"),
        (partial(gate, weigh=torch.ones_like), "never learns"),
        (partial(gate, weigh=lambda weights: weights.detach()), "Do not detach"),
        (partial(gate, fixed=4), "its capacity is"),
        (partial(gate_with_a_loop, on_device=False), "on the host"),
        (partial(gate, weigh=raced), RACE),
    ],
    "average_gradient": [
        (lambda grad, holders: grad.copy_(summed(grad) / size()), "`group=holders`"),
        (lambda grad, holders: grad.copy_(summed(grad, holders) / holders.size()), "too large at ep=2"),
        (lambda grad, holders: grad.copy_(summed(grad, holders) / 4), "divides by 4"),
        (lambda grad, holders: summed(grad, holders) / size(), "has not changed"),
        (renamed, "makes a new tensor"),
        (positional, "Name the group"),
        (lambda grad, holders: dist.all_reduce(grad.div_(size()), group=holders, async_op=True), RACE),
    ],
    "any_overflow": [
        (lambda chunk: not chunk.isfinite().all(), "ranks disagree"),
        (lambda chunk: summed(chunk.isinf().sum()) > 0, "a NaN is not"),
        (lambda chunk: summed((chunk.isnan() | (chunk == torch.inf)).sum()) > 0, "negative"),
        (lambda chunk: summed(chunk.isfinite().all().long()) < 2, "no rank reported it"),
        (lambda chunk: True, "Every element is finite"),
        (lambda chunk: unfinished_sum((~chunk.isfinite()).sum()) > 0, RACE),
    ],
    "count_tokens": [
        (lambda choices, n: choices.bincount(minlength=n), "first for `bincount`"),
        (lambda c, n: torch.tensor([(c == e).sum().item() for e in range(n)]), "`item`"),
        (lambda c, n: c.to("cpu", non_blocking=True).bincount(minlength=n), RACE),
        (by_indexing, "The host waited"),
        (lambda c, n: functional.one_hot(c % 4, 4).sum(dim=0), "one count per expert"),
        (lambda c, n: zeros_for(c, n) + len(c) // n, "The layer counted"),
    ],
    "masked_mean": [
        (lambda losses, mask: losses[mask].mean(), "The host waited"),
        (lambda losses, mask: (losses * mask).mean(), "padding included"),
        (lambda losses, mask: (losses * mask).sum() / 22, "must equal"),
        (lambda losses, mask: (losses * mask).sum() / int(mask.to("cpu", non_blocking=True).sum()), RACE),
        (lambda losses, mask: (losses * mask).sum().detach() / mask.sum(), "Do not detach"),
        (lambda losses, mask: losses.mul_(mask).sum() / mask.sum(), "has changed"),
    ],
    "mixtral_router": [
        (lambda logits, k: logits.softmax(dim=1).topk(k)[::-1], "add up to 1"),
        (lambda logits, k: logits.topk(k), "`experts` comes first"),
        (lambda logits, k: mixtral(logits, 2), "shape"),
        (lambda logits, k: mixtral(logits.detach(), k), "Do not detach"),
        (partial(mixtral, weigh=lambda best: torch.full_like(best, 0.5)), "Weigh by"),
        (partial(mixtral, weigh=lambda best: raced(best).softmax(dim=1)), RACE),
    ],
    "biased_router": [
        (partial(biased, choose=0), "plus its bias"),
        (partial(biased, weigh=1), "must not get into their weights"),
        (partial(biased, normalise=False), "add up to 1"),
        (partial(biased, score=torch.exp), "softmax"),
        (lambda logits, bias, k: biased(logits, bias, 2), "shape"),
        (lambda logits, bias, k: biased(logits, raced(bias), k), RACE),
    ],
    "update_bias": [
        (lambda bias, load, rate: bias.add_(rate * towards_even(load)), "its own load"),
        (lambda bias, load, rate: bias.sub_(rate * towards_even(summed(load))), "wrong way round"),
        (lambda bias, load, rate: bias + rate * towards_even(summed(load)), "has not changed"),
        (lambda bias, load, rate: bias.add_(0.001 * towards_even(summed(load))), "exactly `rate`"),
        (lambda bias, load, rate: bias.add_(rate * towards_even(unfinished_sum(load))), RACE),
        (bias_spoils_load, "clone first"),
    ],
}  # fmt: skip

RIGHT = {
    "mean_over_ranks": [mean_after_a_wait, lambda x: all_of(x).mean(dim=0), lambda x: summed(x / size())],
    "two_halves": [halves, halves_by_lists, lambda x: all_of(scattered(x)).flatten()],
    "top1_gate": [gate, gate_with_a_loop, gate_by_pairs],
    "average_gradient": [
        lambda grad, holders: dist.all_reduce(grad.div_(size()), group=holders),
        lambda grad, holders: grad.copy_(all_of(grad, holders).sum(dim=0) / size()),
        lambda grad, holders: dist.all_reduce(grad.mul_(1 / size()), group=holders, async_op=True).wait(),
    ],
    "any_overflow": [
        lambda chunk: not all_of(chunk).isfinite().all(),
        lambda chunk: summed(chunk.isfinite().all().long(), op=dist.ReduceOp.MIN) == 0,
        lambda chunk: not summed(chunk.float().sum()).isfinite().item(),
    ],
    "count_tokens": [
        lambda c, n: functional.one_hot(c, n).float().sum(dim=0),
        lambda c, n: zeros_for(c, n).scatter_add_(0, c, torch.ones_like(c)),
        lambda c, n: torch.stack([(c == expert).sum() for expert in range(n)]),
    ],
    "masked_mean": [
        lambda losses, mask: (losses * mask).sum() / mask.sum(),
        lambda losses, mask: losses @ (mask / mask.sum()),
        lambda losses, mask: losses.masked_fill(~mask, 0).mean() / mask.float().mean(),
    ],
    "mixtral_router": [
        mixtral_as_transformers,
        mixtral_by_sorting,
        partial(mixtral, weigh=lambda best: functional.normalize(best.exp(), p=1, dim=1)),
    ],
    "biased_router": [biased, biased_by_sorting, biased_in_logs],
    "update_bias": [
        bias_by_where,
        lambda bias, load, rate: bias.add_(towards_even(all_of(load).sum(dim=0)), alpha=rate),
        lambda bias, load, rate: bias.sub_(-rate * towards_even(summed(load.float()))),
    ],
}
