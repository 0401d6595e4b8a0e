"""Which weights are pruned, and which way round each one is stored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from zmoe_lab.comm import control
from zmoe_lab.moe import MoE
from zmoe_lab.zero.model import ShardedModel
from zmoe_lab.zero.shard import Shard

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
    layers: dict[Shard, Layer] = {}
    names: dict[Shard, list[str]] = {}
    dense: set[int] = set()
    for prefix, module in model.module.named_modules(remove_duplicate=False):
        # A router is tiny and decides everything; an embedding may be tied to the output layer.
        if isinstance(module, MoE):
            routers = [module.gate, *([module.coefficient] if module.use_residual else [])]
            dense.update(id(router.weight) for router in routers)
        elif isinstance(module, nn.Embedding):
            dense.add(id(module.weight))
        # transformers' Conv1D is a linear layer stored the other way round.
        inputs_first = isinstance(module, _INPUTS_FIRST) or type(module).__name__ == "Conv1D"
        if inputs_first or isinstance(module, _OUTPUTS_FIRST):
            for name, param in module.named_parameters(prefix, recurse=False):
                shard = model.shard_of[id(param)]
                names.setdefault(shard, []).append(name)
                if name.endswith("weight") and len(shard.shape) >= 2 and shard.numel:
                    layers.setdefault(shard, Layer(shard, inputs_first))

    everything = [name for name, _ in model.module.named_parameters(remove_duplicate=False)]
    matched = control.on_any_rank([any(_matches(name, word) for name in everything) for word in exclude])
    if unmatched := [word for word, found in zip(exclude, matched, strict=True) if not found]:
        raise ValueError(
            f"exclude names {unmatched}, which match no layer. A name looks like {everything[0]!r}."
        )
    return [
        layer
        for shard, layer in layers.items()
        if id(shard.param) not in dense
        and not any(_matches(n, word) for n in names[shard] for word in exclude)
    ]


def _matches(name: str, word: str) -> bool:
    """`word` names the parameter or a module around it, and may hold wildcards."""
    return fnmatchcase(name, word) or fnmatchcase(name, f"{word}.*")
