"""`plan`: memory and traffic per rank at each stage, for a job too large to run here."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from zmoe_lab.apps.parameter_counts import build_without_memory, count_module, count_number, is_path, slots_of
from zmoe_lab.apps.plans import Plan
from zmoe_lab.engine.config import read_config
from zmoe_lab.engine.initialize import hidden_size
from zmoe_lab.engine.settings import Choice, Settings
from zmoe_lab.moe import MoE
from zmoe_lab.zero.formulas import Workload, token_elements
from zmoe_lab.zero.settings import ZeroSettings

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
OFFLOADS = {
    "none": (False, False),
    "optimizer": (True, False),
    "parameters": (False, True),
    "all": (True, True),
}
_MOST_RANKS = 2**20


def plan(
    model: Any,
    config: Any = None,
    *,
    ranks: int,
    precision: str | None = None,
    accumulation_steps: int | None = None,
    offload: str | None = None,
    ep_size: int | None = None,
    expert_parameters: float | str = 0,
    tokens: int | None = None,
    device_gb: float | None = None,
) -> Plan:
    """What each ZeRO stage would hold and send per rank. Displays as a figure and a table.

    `model` is a parameter count (7.5e9, "7.5B"), a module or the path of a Hugging Face `config.json`.
    `config` is a DeepSpeed config, which the keywords override; with neither, the plan is for bf16 and Adam.
    `tokens` per rank and micro-batch adds the all-to-alls of the model's `zl.MoE` layers.
    """
    ranks = _count("ranks", ranks)
    ep_size = None if ep_size is None else _count("ep_size", ep_size)
    if device_gb is not None and not (isinstance(device_gb, int | float) and 0 < device_gb < 1e9):
        raise ValueError(f"device_gb must be a positive number of GB, not {device_gb!r}.")
    model = build_without_memory(model) if is_path(model) else model
    is_module = isinstance(model, nn.Module)
    if is_module and expert_parameters:
        raise ValueError("expert_parameters goes with a parameter count. A module's experts are found in it.")
    counts = count_module(model) if is_module else count_number(model, expert_parameters)
    layers = [layer for layer in model.modules() if isinstance(layer, MoE)] if is_module else []

    settings = None if config is None else read_config(config).resolve(ranks, hidden_size(model))
    workload = _workload(ranks, settings, accumulation_steps, offload)
    dtype = settings.dtype if settings else torch.bfloat16
    dtype = dtype if precision is None else _choose("precision", precision, PRECISIONS)
    threshold = (settings.zero if settings else ZeroSettings()).param_persistence_threshold
    weights = [count.weights(ep_size, dtype.itemsize if dtype else None, threshold) for count in counts]

    has_experts = any(count.expert for count in counts)
    if ep_size not in (None, 1) and not has_experts:
        raise ValueError("ep_size needs experts: give expert_parameters, or a model with MoE layers.")
    for size in {part.ep_size for part in weights}:
        if ranks % size:
            raise ValueError(f"ep_size ({size}) must divide ranks ({ranks}).")
    for layer in layers:
        if ep_size and layer.num_experts % ep_size:
            raise ValueError(f"ep_size ({ep_size}) must divide the number of experts ({layer.num_experts}).")

    routed = 0.0
    if tokens is not None:
        if not layers:
            raise ValueError("tokens needs a model with zl.MoE layers: nothing else sends tokens.")
        for layer in layers:
            slots = slots_of(layer, _count("tokens", tokens, 2**40))
            routed += token_elements(
                slots, layer.hidden_size, ep_size or layer.ep_size, workload.accumulation_steps
            )
    expert_numel = sum(count.total for count in counts if count.expert)
    chosen_stage = settings.zero.stage if settings else None
    return Plan(weights, workload, expert_numel, routed, chosen_stage, device_gb * 1e9 if device_gb else None)


def _workload(
    ranks: int, settings: Settings | None, accumulation_steps: int | None, offload: str | None
) -> Workload:
    workload = Workload(ranks, stage=0)
    if settings is not None:
        sent, summed = settings.communication_dtype, settings.accumulation_dtype
        workload = replace(
            workload,
            accumulation_steps=settings.accumulation_steps,
            offload_optimizer=settings.zero.offload_optimizer,
            offload_param=settings.zero.offload_param,
            moments=_moments(settings.optimizer),
            communication_itemsize=sent.itemsize if sent else None,
            accumulation_itemsize=summed.itemsize if summed else None,
        )
    if accumulation_steps is not None:
        workload = replace(workload, accumulation_steps=_count("accumulation_steps", accumulation_steps))
    if offload is not None:
        optimizer, parameters = _choose("offload", offload, OFFLOADS)
        workload = replace(workload, offload_optimizer=optimizer, offload_param=parameters)
    return workload


def _moments(choice: Choice | None) -> int:
    """Found by taking a step. A config with no optimizer is taken to mean Adam."""
    if choice is None or choice.name in ("Adam", "AdamW"):
        return 2 + bool(choice and choice.params.get("amsgrad"))
    weight = torch.zeros(2, device="cpu")
    weight.grad = torch.ones_like(weight)
    optimizer = getattr(torch.optim, choice.name)([weight], **choice.params)
    optimizer.step()
    return sum(getattr(value, "shape", None) == weight.shape for value in optimizer.state[weight].values())


def _count(name: str, value: Any, most: int = _MOST_RANKS) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 1 <= value <= most:
        raise ValueError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}.")
    return operator.index(value)


def _choose(name: str, value: object, options: dict[str, Any]) -> Any:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return options[value]
