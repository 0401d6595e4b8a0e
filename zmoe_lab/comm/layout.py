"""The grid of ranks. With 4 ranks and ep_size 2:

                     holds experts 0-1   holds experts 2-3
    expert-parallel       rank 0              rank 1           a row trades tokens
    expert-parallel       rank 2              rank 3           a column holds the same weights

A dense parameter is the case ep_size = 1: one column, in which every rank is a holder.
"""

from dataclasses import dataclass

from torch import nn

from zmoe_lab.comm import groups, world
from zmoe_lab.events import Kind


@dataclass(frozen=True)
class Layout:
    kind: Kind = "dense"
    ep_size: int = 1

    def holders(self, purpose: str, on_host: bool = False) -> groups.Group:
        """The ranks that hold the same parameters as this one: its column."""
        columns = [range(first, world.size(), self.ep_size) for first in range(self.ep_size)]
        return groups.get(f"{self.kind} {purpose}", columns, on_host)

    def partners(self) -> groups.Group:
        """The ranks that hold one whole set of experts between them: this rank's row."""
        rows = [range(first, first + self.ep_size) for first in range(0, world.size(), self.ep_size)]
        return groups.get("expert parallel", rows)


class ExpertContainer(nn.Module):
    """A module whose contents differ along a row of the grid. This is how ZeRO tells experts apart."""

    def __init__(self, ep_size: int) -> None:
        super().__init__()
        self.layout = Layout("expert", ep_size)


def module_layouts(model: nn.Module) -> dict[nn.Module, Layout]:
    """The layout of each module's own parameters and buffers."""
    layouts = dict.fromkeys(model.modules(), Layout())
    for container in model.modules():
        if isinstance(container, ExpertContainer):
            layouts.update(dict.fromkeys(container.modules(), container.layout))
    return layouts
