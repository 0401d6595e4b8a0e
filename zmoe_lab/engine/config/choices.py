"""The optimizers and schedulers that a config can name, and the arguments that each one takes."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch

from zmoe_lab.engine.config import values
from zmoe_lab.engine.config.errors import closest, did_you_mean
from zmoe_lab.engine.config.values import Reader, boolean, integer, non_negative, per_group
from zmoe_lab.optim import SCHEDULERS

ADAMS = ("Adam", "AdamW")
# Each updates an element from that element alone, so a rank can step its shard without the rest.
OPTIMIZERS = (*ADAMS, "SGD", "Adagrad", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")

_WHOLE_TENSORS = "its update needs whole tensors, and a rank holds only a shard"
_COMPRESSED = "1-bit optimizers compress what ranks exchange"
_REFUSED = {
    "lamb": f"the LAMB optimizer is not supported: {_WHOLE_TENSORS}",
    "muon": f"the Muon optimizer is not supported: {_WHOLE_TENSORS}",
    "adafactor": f"the Adafactor optimizer is not supported: {_WHOLE_TENSORS}",
    "lbfgs": f"the L-BFGS optimizer is not supported: {_WHOLE_TENSORS}",
    "onebitadam": f"1-bit Adam is not supported: {_COMPRESSED}",
    "zerooneadam": f"0/1 Adam is not supported: {_COMPRESSED}",
    "onebitlamb": f"1-bit LAMB is not supported: {_COMPRESSED}",
    "lion": "the Lion optimizer is not built in, but initialize(optimizer=...) takes your own",
    **dict.fromkeys(("muadam", "muadamw", "musgd"), "μP optimizers are not supported"),
}

# Arguments that pick an implementation of the same update.
NO_EFFECT = ("foreach", "fused", "capturable", "differentiable", "set_grad_none", "fp32_optimizer_states")

_ADAM_ARGUMENTS: dict[str, Reader] = {
    **dict.fromkeys(("lr", "eps", "weight_decay"), non_negative),
    **dict.fromkeys(("amsgrad", "bias_correction", "torch_adam", "adam_w_mode"), boolean),
    "betas": values.betas,
}

# The scheduler arguments that are not simply a number of 0 or more.
_SCHEDULER_ARGUMENTS: dict[str, Reader] = {
    **dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "cycle_min_lr", "cycle_max_lr"), per_group),
    **dict.fromkeys(("cycle_min_mom", "cycle_max_mom"), per_group),
    **dict.fromkeys(("total_num_steps", "warmup_num_steps", "cycle_first_step_size"), integer(1)),
    **dict.fromkeys(("step_size", "total_iters", "T_max", "T_0", "T_mult"), integer(1)),
    **dict.fromkeys(("cycle_first_stair_count", "cycle_second_stair_count"), integer(0)),
    **dict.fromkeys(("cycle_second_step_size", "decay_step_size"), integer(0)),
    "last_batch_iteration": integer(-1),
    "last_epoch": integer(-1, -1),  # any other value needs an optimizer that has already stepped
    "warmup_type": values.one_of("log", "linear"),
    "cycle_momentum": boolean,
}


def optimizer_name(value: Any) -> str:
    if reason := _REFUSED.get(_normalized(value)):
        raise ValueError(f'{reason}; "AdamW" would work')
    return _canonical(value, OPTIMIZERS, "optimizer")


def scheduler_name(value: Any) -> str:
    return _canonical(value, SCHEDULERS, "scheduler")


def optimizer_arguments(name: str) -> dict[str, Reader]:
    if name in ADAMS:
        return _ADAM_ARGUMENTS
    by_type: dict[type, Reader] = {bool: boolean, tuple: values.pair}
    arguments = _arguments(getattr(torch.optim, name))
    return {a.name: by_type.get(type(a.default), non_negative) for a in arguments if a.name not in NO_EFFECT}


def scheduler_arguments(name: str) -> dict[str, Reader]:
    return {a.name: _SCHEDULER_ARGUMENTS.get(a.name, non_negative) for a in _arguments(SCHEDULERS[name])}


def required_scheduler_arguments(name: str) -> list[str]:
    return [a.name for a in _arguments(SCHEDULERS[name]) if a.default is a.empty]


def all_arguments() -> list[str]:
    """The dotted key of every argument that some optimizer or scheduler takes."""
    keys = [f"optimizer.params.{arg}" for name in OPTIMIZERS for arg in optimizer_arguments(name)]
    return keys + [f"scheduler.params.{arg}" for name in SCHEDULERS for arg in scheduler_arguments(name)]


def _arguments(constructor: Any) -> list[inspect.Parameter]:
    """All but the first, which is the parameters or the optimizer."""
    return list(inspect.signature(constructor).parameters.values())[1:]


def _normalized(value: Any) -> str:
    return "".join(filter(str.isalnum, value.lower())) if isinstance(value, str) else ""


def _canonical(value: Any, names: Iterable[str], kind: str) -> str:
    for name in names:
        if _normalized(value) == name.lower():
            return name
    if not isinstance(value, str):
        raise ValueError(f"must be one of {', '.join(names)}")
    hint = did_you_mean(closest(value, names)) or f"; choose from {', '.join(names)}"
    raise ValueError(f'the {kind} "{value[:60]}" is not supported{hint}')
