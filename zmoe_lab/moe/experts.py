"""The experts that live on this rank, named by their index in the whole layer."""

import copy
from collections.abc import Iterator
from typing import Any

from torch import nn

from zmoe_lab.comm import ExpertContainer, Group, world


class Experts(ExpertContainer):
    def __init__(self, expert: nn.Module, num_experts: int, ep_size: int) -> None:
        super().__init__(ep_size)
        self.num_experts = num_experts
        self._own_layout = self.layout  # a layer around this one may spread its weights further
        local = num_experts // ep_size
        first = world.rank() % ep_size * local
        self.indices = range(first, first + local)
        for index in self.indices:
            self.add_module(str(index), copy.deepcopy(expert))
        if ep_size > 1:
            self._spread_inner_layers()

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

    def ep_group(self) -> Group:
        """The ranks that trade tokens for this layer."""
        return self._own_layout.ep_group()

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
