"""Lesson 13: ZeRO from scratch. An answer gets a model, and returns the function that ends each window."""

import copy
import gc
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zmoe_lab import device, events, first_reading
from zmoe_lab.course import bench
from zmoe_lab.course.contract import in_time, listening
from zmoe_lab.course.verdict import Mistake, Trial

_WINDOWS, _MICRO_BATCHES = 3, 2


@dataclass
class Training:
    """One rank's training. Memory and traffic are in units of the whole model's size."""

    # After each update, how far the model's output on one fixed input has moved.
    moves: list[Tensor] = field(default_factory=list)
    right_moves: list[Tensor] = field(default_factory=list)
    optimized: float = 0.0
    is_offloaded: bool = False
    held: float = 0.0  # the most, in the middle or at the end of a forward or a backward pass
    sent: float = 0.0  # in one window, with an all-reduce counting twice


def stage_0(answer: bench.Answer) -> Iterator[Trial]:
    return _stage(answer, 0)


def stage_1(answer: bench.Answer) -> Iterator[Trial]:
    return _stage(answer, 1)


def stage_2(answer: bench.Answer) -> Iterator[Trial]:
    return _stage(answer, 2)


def stage_3(answer: bench.Answer) -> Iterator[Trial]:
    return _stage(answer, 3)


def _stage(answer: bench.Answer, stage: int) -> Iterator[Trial]:
    for ranks in (4, 3):
        outcomes = list(bench.run(_dense, answer, ranks=ranks))
        first = outcomes[0]
        hint = _arithmetic_hint(outcomes) or _cost_hint(first, stage, ranks)
        cost = f"it holds {first.held:.2f} and sends {first.sent:.2f} times the model's size"
        yield Trial(f"{ranks} ranks", f"{_agreement(outcomes)}; {cost}", hint)


def finish_the_engine(answer: bench.Answer) -> Iterator[Trial]:
    # Clipping hides a wrong divisor, so two world sizes go unclipped.
    for ranks, ep_size, max_norm in ((4, 2, 100.0), (3, 1, 100.0), (4, 2, 0.05), (2, 2, 0.05)):
        outcomes = list(bench.run(_with_experts, answer, ep_size, max_norm, ranks=ranks))
        hint = _arithmetic_hint(outcomes)
        if hint and max_norm < 1:  # the trials in which nothing is clipped have passed
            hint = (
                "Right until clipping takes effect. Add up the squares of every chunk over all ranks, dense "
                "or expert, take the root, and multiply every chunk by min(1, max_norm / norm)."
            )
        elif hint == _UNEXPLAINED:
            hint = "Sum each gradient over its own group, and divide by the size of the whole world."
        if not hint and outcomes[0].optimized > 1.05 * ep_size / ranks:
            hint = "The optimizer has more than this rank's chunks. Shard each parameter over its group."
        if not (hint or outcomes[0].is_offloaded):
            hint = "It trains right, but the optimizer's tensors are on the device. Keep them on the host."
        yield Trial(f"{ranks} ranks, ep={ep_size}, max_norm {max_norm:g}", _agreement(outcomes), hint)


def _right_updates(outcomes: list[Training]) -> int:
    """How many updates in a row were right on every rank."""
    wrong = (
        update
        for update in range(_WINDOWS)
        if not all(bench.close(one.moves[update], one.right_moves[update], 2e-3) for one in outcomes)
    )
    return next(wrong, _WINDOWS)


def _agreement(outcomes: list[Training]) -> str:
    return f"{_right_updates(outcomes)} of {_WINDOWS} updates match one process that has all the data"


_UNEXPLAINED = "The update is not that of the mean gradient. Sum over all ranks, then divide by their number."


def _arithmetic_hint(outcomes: list[Training]) -> str:
    if (right_updates := _right_updates(outcomes)) == _WINDOWS:
        return ""
    if right_updates:
        return "The first update is right, and a later one is not. Start each window with no gradient."
    yours, right = outcomes[0].moves[0], outcomes[0].right_moves[0]
    if not yours.any():
        return "The model has not changed. Step the optimizer, and bring what it updated to the parameters."
    if not all(bench.close(one.moves[0], yours, 2e-3) for one in outcomes):
        return "The ranks now have different models. Each needs all ranks' gradients, and all updated chunks."
    ratio = float((yours * right).sum() / right.square().sum())
    if not bench.close(yours, ratio * right, 0.1) or 0.8 < ratio < 1.2:
        return _UNEXPLAINED
    size = bench.in_words(round(ratio, 2) if ratio < 1.5 else round(ratio))
    return f"The update is about {size}. Divide the sum by the number of ranks, once."


def _cost_hint(outcome: Training, stage: int, ranks: int) -> str:
    if stage >= 1 and outcome.optimized > 1.05 / ranks:
        return (
            "It trains right, but the optimizer has more than this rank's chunks. Give it only the masters."
        )
    # Each rank may hold four chunks: of the weights, their master, its gradient and the optimizer's state.
    if stage == 2 and outcome.held > 1.1 + 4 / ranks:
        return "It trains right, but whole gradients outlive backward. Reduce and drop each one in its hook."
    if stage == 3 and outcome.held > 0.2 + 4 / ranks:
        return (
            "It trains right, but whole weights or gradients outlive their module. Free each after its use."
        )
    most = (2, 2, _MICRO_BATCHES + 1, 3 * _MICRO_BATCHES)[stage]
    if outcome.sent > 1.05 * most:
        return (
            f"It trains right, but sends too much: {most} times the model's size is enough for a window of "
            f"{_MICRO_BATCHES} micro-batches. An all-reduce counts twice."
        )
    return ""


def _dense(answer: bench.Answer) -> Training:
    width, *hidden = bench.dice().sample((37, 41, 43, 47, 53, 59), 6)  # no number of ranks divides a prime
    torch.manual_seed(bench.dice().getrandbits(30))
    layers = [(nn.Linear(*sizes), nn.Tanh()) for sizes in pairwise((width, *hidden, width))]
    model = nn.Sequential(*(layer for pair in layers for layer in pair))
    return _train(answer, model, copy.deepcopy(model), width)


def _with_experts(answer: bench.Answer, ep_size: int, max_norm: float) -> Training:
    grid = torch.arange(dist.get_world_size()).view(-1, ep_size)
    row, column, alone = (
        dist.new_subgroups_by_enumeration(ranks.tolist())[0] for ranks in (grid, grid.T, grid.view(-1, 1))
    )

    def build(ep_group: dist.ProcessGroup) -> nn.Module:
        torch.manual_seed(bench.dice().getrandbits(30))
        return nn.Sequential(first_reading.MoE(ep_group), nn.Linear(first_reading.WIDTH, first_reading.WIDTH))

    model, plain = build(row), build(alone)

    def group_of(param: Tensor) -> Any:
        is_expert = any(one is param and "experts" in name for name, one in model.named_parameters())
        return column if is_expert else dist.group.WORLD

    return _train(answer, model, plain, first_reading.WIDTH, group_of, max_norm)


def _train(answer: bench.Answer, model: nn.Module, plain: nn.Module, width: int, *more: Any) -> Training:
    """`plain` is the same model, which this rank trains alone on the data of all."""
    lab, outcome, optimizers = device.current(), Training(), []
    numel, ranks = sum(param.numel() for param in model.parameters()), dist.get_world_size()
    probe = bench.to_device(bench.drawn(16, width))

    def make_optimizer(tensors: Iterable[Tensor]) -> torch.optim.Optimizer:
        optimizers.append(torch.optim.SGD(tensors, lr=0.2, momentum=0.9))  # Adam would hide a wrong factor
        return optimizers[-1]

    def loss_of(net: nn.Module, rank: int, micro: int) -> Tensor:
        x = bench.to_device(bench.drawn(1 + 7 * bool(more), width, key=1 + 100 * micro + rank))
        return (net(x) - x.flip(1)).square().mean() / _MICRO_BATCHES

    optimizer, start = make_optimizer(plain.to(lab.device).parameters()), plain(probe).detach().cpu()
    for window in range(_WINDOWS):
        for micro in range(window * _MICRO_BATCHES, (window + 1) * _MICRO_BATCHES):
            torch.stack([loss_of(plain, rank, micro) for rank in range(ranks)]).mean().backward()
        nn.utils.clip_grad_norm_(plain.parameters(), more[-1] if more else math.inf)
        optimizer.step()
        optimizer.zero_grad()
        outcome.right_moves.append(plain(probe).detach().cpu() - start)

    optimizers.clear()
    gc.collect()
    baseline = lab.allocated_bytes() or 0

    def note_memory() -> None:
        outcome.held = max(outcome.held, ((lab.allocated_bytes() or 0) - baseline) / (4 * numel))

    def note_memory_both_ways(module: nn.Module, inputs: object, output: Tensor) -> None:
        note_memory()
        output.register_hook(lambda _: note_memory())

    for module in (module for module in model.modules() if isinstance(module, nn.Tanh)):  # between two layers
        module.register_forward_hook(note_memory_both_ways)
    step: Callable[[], object] = answer(model.to(lab.device), make_optimizer, *more)
    if not callable(step):
        raise Mistake(
            f"Return your `step` function, without calling it. You returned {bench.describe(step)}."
        )
    if not optimizers:
        raise Mistake("Get your optimizer from `make_optimizer(tensors)`.")
    for window in range(_WINDOWS):
        with listening() as heard, in_time(bench.LIMITS):
            for micro in range(window * _MICRO_BATCHES, (window + 1) * _MICRO_BATCHES):
                loss = loss_of(model, dist.get_rank(), micro)
                note_memory()
                loss.backward()
                note_memory()
            step()
        outcome.moves.append(model(probe).detach().cpu() - start)
    calls = [event for event in heard if isinstance(event, events.CollectiveStarted)]
    outcome.sent = sum(call.numel * (2 if call.op == "all_reduce" else 1) for call in calls) / numel
    tensors = [tensor for one in optimizers for group in one.param_groups for tensor in group["params"]]
    outcome.optimized = sum(tensor.numel() for tensor in tensors) / numel
    outcome.is_offloaded = all(tensor.is_cpu for tensor in tensors)
    return outcome
