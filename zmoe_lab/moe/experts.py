"""The experts that live on this rank, named by their index in the whole layer."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from zmoe_lab.comm import ExpertContainer, world


def run_expert(expert: nn.Module, tokens: Tensor, layer_name: str) -> Tensor:
    result = expert(tokens)
    if isinstance(result, tuple):  # Megatron's layers also return their bias
        result = result[0]
    if not isinstance(result, Tensor) or result.shape != tokens.shape:
        raise ValueError(
            f"An expert of {layer_name} must return a tensor shaped like its input, {tokens.shape}, "
            f"but it returned a {getattr(result, 'shape', type(result).__name__)}."
        )
    return result


class Experts(ExpertContainer):
    """One module per expert. Only this class knows that: the dispatcher deals in tokens alone."""

    def __init__(self, expert: nn.Module, num_experts: int, ep_size: int) -> None:
        super().__init__(ep_size)
        self.num_experts = num_experts
        local = num_experts // ep_size
        first = world.rank() % ep_size * local
        self.indices = range(first, first + local)
        for index in self.indices:
            self.add_module(str(index), copy.deepcopy(expert))
        if ep_size > 1:
            self._spread_inner_layers()

    def run(self, inputs: Iterable[Tensor], layer_name: str) -> Iterator[Tensor]:
        """Run each local expert on its tokens. One with none runs too, so all ranks build the same graph."""
        return (run_expert(expert, tokens, layer_name) for expert, tokens in zip(self, inputs, strict=True))

    def _spread_inner_layers(self) -> None:
        """An MoE layer inside an expert lives only on the ranks that hold that expert."""
        for inner in self.modules():
            if isinstance(inner, Experts) and inner is not self:
                if inner.layout.ep_size > 1:
                    raise ValueError(
                        "An MoE layer and one inside its expert both have an ep_size above 1. "
                        "Use ep_size=1 for one of them."
                    )
                inner.layout = self.layout

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[nn.Module]:
        return (self[index] for index in self.indices)

    def __getitem__(self, index: int) -> nn.Module:
        if index not in self.indices:
            raise IndexError(f"Rank {world.rank()} holds experts {list(self.indices)}, not expert {index}.")
        return self.get_submodule(str(index))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # A state dict of the whole model also holds other ranks' experts, which are not "unexpected".
        elsewhere = tuple(f"{prefix}{e}." for e in range(self.num_experts) if e not in self.indices)
        mine = {key: value for key, value in state_dict.items() if not key.startswith(elsewhere)}
        super()._load_from_state_dict(mine, prefix, *args)
