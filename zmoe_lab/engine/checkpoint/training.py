"""The small state of a run: counters, hyperparameters, the schedule, the loss scale and randomness."""

import copy
import random
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch

from zmoe_lab.engine.checkpoint.manifest import CheckpointError
from zmoe_lab.engine.state import EngineState
from zmoe_lab.optim import CPUAdam
from zmoe_lab.optim.schedules import set_rates

# These say how this process runs the optimizer, and may differ when a run resumes with or without offload.
_OF_THIS_PROCESS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
_TWISTER_WORDS = 624


@dataclass(frozen=True)
class Wanted:
    """What to restore besides the module."""

    progress: bool  # step counters and random state
    optimizer: bool
    scheduler: bool


def capture(engine: EngineState) -> dict[str, Any]:
    optimizer, scheduler = engine.optimizer, engine.lr_scheduler
    groups = [] if optimizer is None else optimizer.param_groups
    return {
        "global_steps": engine.global_steps,
        "skipped_steps": engine.skipped_steps,
        "optimizer": _kind(optimizer),
        "groups": [{key: group[key] for key in group if key not in _OF_THIS_PROCESS} for group in groups],
        "loss_scale": engine.scaler.state_dict() if engine.scaler.dynamic else None,
        "scheduler": _kind(scheduler),
        "schedule": None if scheduler is None else scheduler.state_dict(),
        "random": {
            "python": random.getstate(),
            # Its keys are uint32, which safetensors stores only from 0.6 on.
            "numpy": tuple(x.astype(np.int64) if np.ndim(x) else x for x in cast(Any, np.random.get_state())),
            "torch": torch.get_rng_state(),  # `lab` draws from this one too
            "cuda": torch.cuda.get_rng_state(engine.device) if engine.device.type == "cuda" else None,
        },
    }


def rehearse(engine: EngineState, saved: dict[str, Any], wanted: Wanted) -> None:
    """Raise whatever `restore` would, and change nothing."""
    now = copy.deepcopy(capture(engine))
    for part, flag in (("optimizer", "load_optimizer_states"), ("scheduler", "load_lr_scheduler_states")):
        if getattr(wanted, part) and saved[part] != now[part]:
            raise CheckpointError(
                f"The checkpoint's {part} is {saved[part]}, and this engine's is {now[part]}. "
                f"Pass {flag}=False to load the rest."
            )
    if (wanted.optimizer or wanted.scheduler) and len(saved["groups"]) != len(now["groups"]):
        raise CheckpointError(
            f"The checkpoint has {len(saved['groups'])} parameter groups, and this optimizer has "
            f"{len(now['groups'])}. Pass load_module_only=True to load the weights alone."
        )
    for key in saved["schedule"].keys() - now["schedule"].keys() if wanted.scheduler else ():
        if hasattr(engine.lr_scheduler, key):  # torch's schedulers set any attribute that they are given
            raise CheckpointError(f"The saved schedule would overwrite the scheduler's {key!r}.")
    groups = [] if engine.optimizer is None else engine.optimizer.param_groups
    originals = [dict(group) for group in groups]
    try:
        restore(engine, copy.deepcopy(saved), wanted)
    finally:
        restore(engine, now, wanted)
        for group, original in zip(groups, originals, strict=True):
            group.clear()
            group.update(original)


def restore(engine: EngineState, saved: dict[str, Any], wanted: Wanted) -> None:
    if wanted.progress:
        engine.global_steps, engine.skipped_steps = int(saved["global_steps"]), int(saved["skipped_steps"])
        if saved["random"] is not None:
            _restore_random(saved["random"], engine.device)
    if wanted.optimizer and saved["loss_scale"] is not None:
        engine.scaler.load_state_dict(saved["loss_scale"])
    if wanted.scheduler:
        engine.lr_scheduler.load_state_dict(copy.copy(saved["schedule"]))  # some schedulers remove keys
    if engine.optimizer is not None and (wanted.optimizer or wanted.scheduler):
        rates = wanted.optimizer if engine.lr_scheduler is None else wanted.scheduler  # the learning rates
        for group, settings in zip(engine.optimizer.param_groups, saved["groups"], strict=True):
            for key in settings.keys() - _OF_THIS_PROCESS - {"lr"}:
                if rates if key.endswith("_lr") else wanted.optimizer:
                    group[key] = settings[key]
        if rates:
            set_rates(engine.optimizer, [settings["lr"] for settings in saved["groups"]])


def _restore_random(saved: dict[str, Any], device: torch.device) -> None:
    random.setstate(saved["python"])
    _, _, position, *_ = saved["numpy"]
    if not 0 <= position <= _TWISTER_WORDS:  # NumPy would read past its buffer
        raise CheckpointError(f"The saved random state has the position {position}, which cannot be.")
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"])
    if device.type == "cuda" and saved["cuda"] is not None:
        torch.cuda.set_rng_state(saved["cuda"], device)


def _kind(part: object) -> str | None:
    if isinstance(part, torch.optim.Adam | torch.optim.AdamW | CPUAdam):  # their states are interchangeable
        return "Adam"
    return None if part is None else type(part).__name__
