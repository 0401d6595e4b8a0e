"""Lesson 4: buckets and overlap."""

from collections.abc import Iterator
from itertools import pairwise
from random import Random
from typing import Any

import torch

from zmoe_lab import events
from zmoe_lab.course import bench
from zmoe_lab.course.verdict import Mistake, Trial
from zmoe_lab.engine import Parts, initialize
from zmoe_lab.models import GPT, GPTConfig
from zmoe_lab.ranks import launch

Sizes = list[list[int]]  # the gradients of each flush, in elements


def bucket_rule(answer: bench.Answer) -> Iterator[Trial]:
    # At 250 the first three gradients fit exactly, and some later ones are larger than a bucket.
    for ranks, capacities in ((2, (700, 250)), (3, (1000,))):
        run = bench.run(_flushes, answer, capacities, ranks=ranks)
        for capacity, flushes in zip(capacities, run[0], strict=True):
            sizes = ", ".join(str(sum(flush)) for flush in flushes)
            yield Trial(f"{ranks} ranks, capacity {capacity}", f"flushed {sizes}", _fault(flushes, capacity))

    def draw(dice: Random) -> tuple[int, int, int]:
        filled, incoming = dice.randint(1, 10**6), dice.randint(1, 10**6)
        return filled, incoming, filled + incoming + dice.choice((-1, 0, 1, dice.randint(-incoming, 10**6)))

    yield bench.on_drawn_inputs(
        answer, draw, Parts().bucket_rule, lambda yours, right: bench.as_truth(yours) == right
    )


def _fault(flushes: Sizes, capacity: int) -> str:
    if len(flushes) == 1:
        return (
            "Everything left in one bucket. Return True when the bucket must leave, False when there is room."
        )
    for flush in flushes:
        if sum(flush) > capacity and len(flush) > 1:
            return f"A bucket of capacity {capacity} left with {sum(flush)}. Count the incoming gradient too."
    for flush, following in pairwise(flushes):
        together = sum(flush) + following[0]
        if together <= capacity:
            reason = (
                "An exact fit is a fit." if together == capacity else "It should leave only when it must."
            )
            return f"A bucket left with {sum(flush)} of {capacity}, but {following[0]} more fitted. {reason}"
    return ""


def _flushes(answer: bench.Answer, capacities: tuple[int, ...]) -> list[Sizes]:
    def rule(filled: int, incoming: int, capacity: int) -> bool:
        return bench.as_truth(answer(filled, incoming, capacity))

    results = []
    for capacity in capacities:
        engine = bench.tiny_engine(zero={"reduce_bucket_size": capacity}, bucket_rule=rule)
        seen: list[events.Event] = []
        engine.hooks.subscribe(seen.append)
        bench.backward(engine)
        flushes = [event for event in seen if isinstance(event, events.BucketFlushed)]
        results.append([[engine.shards[name].numel for name in flush.parameters] for flush in flushes])
    return results


_GOOD_SIZE, _ALLOWANCE = 40_000, 1.03


def bucket_size(size: Any) -> Iterator[Trial]:
    if not isinstance(size, int | float) or not size >= 1 or size % 1:
        raise Mistake(f"A bucket size is a whole number of elements, such as `1000`, not `{size!r}`.")
    for ranks in (4, 3):
        yield _race(int(size), ranks)


def _race(size: int, ranks: int) -> Trial:
    (yours, flushes), (good, _) = launch(
        _backward_times, [size, _GOOD_SIZE], ranks=ranks, device=bench.STRICT
    )[0]
    mark, hint = _ALLOWANCE * good, ""
    if yours > mark and size > _GOOD_SIZE:
        hint = "Too large: much of the gradient leaves late, with little of backward left to hide behind."
    elif yours > mark:
        hint = f"Too small: each of the {flushes} collectives pays the network's latency again."
    measured = f"{flushes} flushes, {yours:.2f} ms modelled; the time to beat is {mark:.2f} ms"
    return Trial(f"{ranks} ranks, buckets of {size:,}", measured, hint)


def _backward_times(sizes: list[int]) -> list[tuple[float, int]]:
    """For each size, on the lesson's model: backward's modelled milliseconds, and its flushes."""
    results = []
    for size in sizes:
        config = {
            "train_micro_batch_size_per_gpu": 8,
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
            "zero_optimization": {"stage": 2, "overlap_comm": True, "reduce_bucket_size": size},
        }
        engine = initialize(model=GPT(GPTConfig(context=24, width=80, layers=4)), config=config)[0]
        loss, seen = engine(torch.randint(128, (8, 25)).to(engine.device)), list[events.Event]()
        start_us, unsubscribe = engine.accelerator.stream_us(), engine.subscribe(seen.append)
        engine.backward(loss)
        unsubscribe()
        flushes = sum(isinstance(event, events.BucketFlushed) for event in seen)
        results.append(((engine.accelerator.stream_us() - start_us) / 1000, flushes))
    return results
