"""Which weights are pruned, and which way round each one is stored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from zmoe_lab.comm import control
from zmoe_lab.moe import MoE
from zmoe_lab.zero.core.shard import Shard
from zmoe_lab.zero.model import ShardedModel

_OUTPUTS_FIRST = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)
_INPUTS_FIRST = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True)
class Layer:
    """A weight seen as [rows, columns, depth]. The depth is a convolution's kernel positions, or 1."""

    shard: Shard
    inputs_first: bool  # whether its rows are the input channels

    @property
    def name(self) -> str:
        return self.shard.name

    @property
    def dims(self) -> tuple[int, int, int]:
        rows, columns, *kernel = self.shard.shape
        return rows, columns, math.prod(kernel)


def find_layers(model: ShardedModel, exclude: Sequence[str]) -> list[Layer]:
    """All ranks must call this together, since a name in `exclude` may be that of another rank's expert."""
    exclude = _agree_on(exclude, model.module)
    layers: dict[Shard, Layer] = {}
    dense: set[int] = set()
    computed = []
    for prefix, module in model.module.named_modules(remove_duplicate=False):
        # Routers are left alone: they are tiny and sensitive. So is an output layer tied to an embedding.
        if isinstance(module, MoE):
            routers = [module.gate, *([module.coefficient] if module.use_residual else [])]
            dense.update(id(param) for router in routers for param in router.parameters())
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
            dense.update(map(id, module.parameters()))
        # transformers' Conv1D is a linear layer stored the other way round.
        inputs_first = isinstance(module, _INPUTS_FIRST) or type(module).__name__ == "Conv1D"
        if not (inputs_first or isinstance(module, _OUTPUTS_FIRST)):
            continue
        for name, param in module.named_parameters(prefix, recurse=False):
            shard = model.shard_of[id(param)]
            if _is_excluded(name, exclude):
                dense.add(id(param))
            elif name.endswith("weight") and len(shard.shape) >= 2 and shard.numel:
                layers.setdefault(shard, Layer(shard, inputs_first))
        if _computes_weight(module) and not _is_excluded(prefix, exclude):
            computed.append(prefix)

    if computed := [name for names in control.all_gather_json(computed) for name in names]:
        raise ValueError(
            f"The layer {computed[0]!r} computes its weight from other parameters, as under weight_norm, so "
            "a mask would not hold. Add it to exclude, or remove its parametrization before initialize."
        )
    return [layer for shard, layer in layers.items() if id(shard.param) not in dense]


def _agree_on(exclude: Sequence[str], model: nn.Module) -> list[str]:
    """All ranks' exclusions together, because `named_modules` gives each rank only its own experts."""
    words = sorted({word for of_rank in control.all_gather_json(exclude) for word in of_rank})
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    matched = control.on_any_rank([any(_matches(name, word) for name in names) for word in words])
    if unmatched := [word for word, found in zip(words, matched, strict=True) if not found]:
        raise ValueError(f"exclude names {unmatched}, which match no layer. A name looks like {names[0]!r}.")
    return words


def _computes_weight(module: nn.Module) -> bool:
    """Whether the weight is derived from other tensors, by a parametrization or by a forward hook."""
    names = [*getattr(module, "parametrizations", ()), *vars(module)]
    return "weight" in names or "in_proj_weight" in names


def _is_excluded(name: str, exclude: Sequence[str]) -> bool:
    return any(_matches(name, word) for word in exclude)


def _matches(name: str, word: str) -> bool:
    """`word` names the parameter or a module around it, and may hold wildcards."""
    return fnmatchcase(name, word) or fnmatchcase(name, f"{word}.*")
