"""The parameter counts that the planner works from: those of a module, a `config.json` or a bare number."""

import math
import os
import re
from collections import Counter
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import torch
from torch import nn

from zmoe_lab.comm.layout import module_layouts
from zmoe_lab.engine.config import text
from zmoe_lab.moe import MoE, gate
from zmoe_lab.zero.formulas import Weights
from zmoe_lab.zero.model import owner_of

_SIZE = re.compile(r"([0-9]*\.?[0-9]+(?:e[0-9]{1,2})?) ?([kmbt]?)", re.IGNORECASE)
_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


@dataclass(frozen=True)
class ParameterCount:
    """The elements in those of a model's parameters that are alike in size, type and sharding."""

    each: float  # elements in one parameter; infinite where the model is only a number
    total: float  # elements in all of them, counting the experts of every rank
    expert: bool = False
    ep_size: int = 1
    itemsize: int = 4
    trained: bool = True

    def weights(self, ep_size: int | None, itemsize: int | None, persistence_threshold: int) -> Weights:
        ep_size = (ep_size or self.ep_size) if self.expert else 1
        persistent = self.each <= persistence_threshold
        return Weights(self.total, ep_size, itemsize or self.itemsize, self.trained, persistent)


def parse_count(value: object, name: str) -> float:
    """7.5e9 or "7.5B"."""
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().replace(",", ""))):
        value = float(match[1]) * _SUFFIXES[match[2].lower()]
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 1e18:
        raise ValueError(f'{name} must be a count, such as 7.5e9 or "7.5B", not {value!r}.')
    return float(value)


def count_number(parameters: object, expert_parameters: object) -> list[ParameterCount]:
    total = parse_count(parameters, "The model")
    experts = parse_count(expert_parameters, "expert_parameters")
    if total < 1:
        raise ValueError("The model needs at least one parameter.")
    if experts > total:
        raise ValueError("expert_parameters is a part of the model's parameters, so it cannot be more.")
    counts = [ParameterCount(math.inf, total - experts), ParameterCount(math.inf, experts, expert=True)]
    return [count for count in counts if count.total]


def count_module(model: nn.Module) -> list[ParameterCount]:
    alike: Counter[tuple[int, bool, int, int, bool]] = Counter()
    seen = set()
    layouts = module_layouts(model)
    for name, module in model.named_modules():
        layout = layouts[module]
        expert = layout.kind == "expert" or "experts" in name.split(".")  # as Hugging Face names them
        for param in module.parameters(recurse=False):
            if id(param) not in seen:
                seen.add(id(param))
                owner = owner_of(param)  # under stage 3, ours or DeepSpeed's, the parameter itself is empty
                numel = (
                    owner.shard_of[id(param)].numel if owner else getattr(param, "ds_numel", param.numel())
                )
                alike[numel, expert, layout.ep_size, param.element_size(), param.requires_grad] += 1
    if not any(numel for numel, *_ in alike):
        raise ValueError("The model has no parameters.")
    return [
        ParameterCount(numel, numel * count * ep_size, expert, ep_size, itemsize, trained)
        for (numel, expert, ep_size, itemsize, trained), count in alike.items()
    ]


def slots_of(layer: MoE, tokens: int) -> int:
    """The rows that a rank sends to the experts in one call. With a capacity, empty slots travel too."""
    if not layer.drop_tokens:
        return tokens * layer.k
    factor, least = layer.capacity_factor, layer.min_capacity
    return layer.num_experts * gate.expert_capacity(tokens, layer.num_experts, layer.k, factor, least)


def is_path(model: object) -> bool:
    return isinstance(model, os.PathLike) or (isinstance(model, str) and model.endswith(".json"))


def build_without_memory(path: str | os.PathLike[str]) -> nn.Module:
    """The model that a Hugging Face `config.json` describes, on the meta device."""
    entries = dict(text.load(path))
    if "model_type" not in entries:
        raise ValueError(
            f'{path} does not describe a model: it has no "model_type". A DeepSpeed config goes second, '
            f'as in zl.plan("7B", {Path(path).name!r}, ranks=8).'
        )
    try:
        import transformers
    except ImportError:
        raise ValueError(f"To plan from {path}, install transformers, or give the parameter count.") from None
    config = transformers.AutoConfig.for_model(**entries)
    # Only classes that transformers itself has: a file must not bring code.
    named = getattr(transformers, str((config.architectures or [""])[0]), None)
    is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    with torch.device("meta"):
        if named is not None and is_model:
            return named(config).float()
        return transformers.AutoModel.from_config(config, trust_remote_code=False).float()
