"""Lesson 3: ZeRO's stages."""

import math
from collections.abc import Iterator
from random import Random
from typing import Any

import torch
import torch.distributed as dist

from zmoe_lab.course import bench
from zmoe_lab.course.verdict import Mistake, Trial
from zmoe_lab.device import Lab
from zmoe_lab.engine import initialize
from zmoe_lab.models import GPT, GPTConfig
from zmoe_lab.ranks import RankError, launch

CAPACITY = 6_000_000  # bytes; the lesson states this figure and has the same model


def chunk_bounds(answer: bench.Answer) -> Iterator[Trial]:
    for ranks in (2, 4, 7):
        rows = [row for rows in bench.run(_bounds, answer, ranks=ranks) for row in rows]
        wrong = [row for row in rows if row[2] != row[3]]
        if not wrong:
            yield Trial(f"{ranks} ranks", f"all {len(rows)} chunks are the engine's")
            continue
        numel, rank, yours, right = wrong[0]
        if max(yours) > numel:
            hint = "The bounds run past the end of the tensor. Padding is not owned: cap both at `numel`."
        elif yours[1] - yours[0] < right[1] - right[0]:
            hint = "Your chunk is too short. Round `numel / world_size` up, or some elements have no owner."
        else:
            hint = "Every chunk has `ceil(numel / world_size)` places, and rank r's starts at r times that."
        yield Trial(f"{ranks} ranks", f"of {numel} elements, rank {rank} owns {right}, not {yours}", hint)

    def draw(dice: Random) -> tuple[int, int, int]:
        world_size = dice.randint(1, 64)
        return dice.randint(1, dice.choice((50, 10**6))), dice.randrange(world_size), world_size

    def right_bounds(numel: int, rank: int, world_size: int) -> tuple[int, ...]:
        return tuple(min(numel, edge * math.ceil(numel / world_size)) for edge in (rank, rank + 1))

    yield bench.on_drawn_inputs(answer, draw, right_bounds, lambda yours, right: tuple(yours) == right)


def _bounds(answer: bench.Answer) -> list[tuple[int, int, tuple[int, ...], tuple[int, int]]]:
    rows, rank = [], dist.get_rank()
    for shard in bench.tiny_engine(stage=1).shards.values():
        yours = answer(shard.numel, rank, dist.get_world_size())
        if not isinstance(yours, tuple | list) or len(yours) != 2:
            raise Mistake(f"Return the pair `(start, stop)`. You returned {bench.describe(yours)}.")
        rows.append((shard.numel, rank, tuple(yours), (shard.start, shard.stop)))
    return rows


_WHAT_IS_SHARDED = (
    "Stage 0 shards nothing: 2 bytes of weight, 2 of gradient and 12 of optimizer state.",
    "Stage 1 shards the 12 bytes of optimizer state, and nothing else.",
    "Stage 2 shards the 2 bytes of gradient as well as the optimizer's 12.",
    "Stage 3 shards all 16 bytes.",
)


def state_bytes(answer: bench.Answer) -> Iterator[Trial]:
    for ranks in (4, 2):
        for stage, (yours, held) in enumerate(bench.run(_bytes, answer, ranks=ranks)[0]):
            # The 2% allows for padding.
            hint = "" if math.isclose(yours, held, rel_tol=0.02) else _WHAT_IS_SHARDED[stage]
            if stage == 0 and bench.close(yours / held, 12 / 16, 0.02):
                hint = "4 bytes a parameter are missing: the optimizer's fp32 master weight."
            yield Trial(
                f"{ranks} ranks, stage {stage}", f"you say {yours:,.0f}; with padding it is {held:,}", hint
            )
    yield bench.on_drawn_inputs(
        answer,
        lambda dice: (dice.randint(10**6, 10**11), dice.randint(1, 1024), dice.randint(0, 3)),
        lambda count, ranks, stage: count * (16 - (0, 12, 14, 16)[stage] * (1 - 1 / ranks)),
        lambda yours, right: bench.close(bench.as_number(yours), right, 1e-3),
    )


def _bytes(answer: bench.Answer) -> list[tuple[float, int]]:
    rows = []
    for stage in range(4):
        engine = bench.tiny_engine(stage, config={"bf16": {"enabled": True}})
        bench.backward(engine)
        engine.step()
        state = engine.memory()["device"]
        yours = answer(sum(shard.numel for shard in engine.shards.values()), dist.get_world_size(), stage)
        rows.append((bench.as_number(yours), state.parameters + state.gradients + state.optimizer))
    return rows


def make_it_fit(zero: Any) -> Iterator[Trial]:
    if not isinstance(zero, dict) or "stage" not in zero:
        raise Mistake('Give the `zero_optimization` section as a dict, such as `{"stage": 1}`.')
    for ranks in (4, 5):
        yield (trial := _try_to_fit(zero, ranks))
        if trial.hint:
            return


def _try_to_fit(zero: dict[str, Any], ranks: int) -> Trial:
    setting = f"{ranks} ranks of {CAPACITY / 1e6:g} MB"
    try:
        peak, stage, offloads = max(
            launch(_fit, zero, ranks=ranks, device=Lab(capacity=CAPACITY, strict=True))
        )
    except RankError as error:
        if not isinstance(error.exception, torch.OutOfMemoryError):
            raise
        hint = "The whole gradient is still on every rank. Which stage shards it?"
        if zero["stage"] not in (0, 1):
            hint = (
                "The stage is high enough, but a buffer is as large as the model. Limit both "
                "`reduce_bucket_size` and `allgather_bucket_size`; they count elements."
            )
        return Trial(setting, "out of memory", hint)
    hint = "It fits, but stage 3 sends half as much again. A lower stage will do." if stage == 3 else ""
    if offloads:
        hint = "It fits, but offload is for lesson 8. Keep everything on the device."
    return Trial(setting, f"fits, with a peak of {peak / 1e6:.2f} MB", hint)


def _fit(zero: dict[str, Any]) -> tuple[int, int, bool]:
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
        "zero_optimization": zero,
    }
    engine = initialize(model=GPT(GPTConfig(context=8, width=128, layers=4)), config=config)[0]
    torch.get_device_module(engine.device).reset_peak_memory_stats()
    for _ in range(2):
        engine.backward(engine(torch.randint(128, (1, 9)).to(engine.device)))
        engine.step()
    settings = engine.settings.zero
    peak = torch.get_device_module(engine.device).max_memory_allocated()
    return peak, settings.stage, settings.offload_optimizer or settings.offload_param
