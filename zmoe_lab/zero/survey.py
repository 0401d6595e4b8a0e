"""A look at the autograd graph before backward runs.

It tells which gradients will come and in what order. A parameter that this rank did not use then holds
no bucket back, and ranks can find out whether they will all do the same things at the same points.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from zmoe_lab.comm.all_to_all import AllToAllNode

Node = Any  # torch.autograd.graph.Node, whose type hides `_sequence_nr` and `variable`


@dataclass(frozen=True)
class Survey:
    nodes: list[Node]  # in the order that autograd runs them: the newest first
    numbers: list[int]  # their sequence numbers, which count up through the forward pass
    arrivals: dict[int, int]  # parameter's position -> number of the node that completes its gradient
    all_to_alls: list[Node]
    checkpoints: list[Node]  # reentrant checkpoints, which hide a graph of their own

    @property
    def order(self) -> list[int]:
        """The parameters' positions, as their gradients will arrive."""
        return sorted(self.arrivals, key=lambda position: (-self.arrivals[position], -position))

    def outline(self, landmarks: Sequence[int]) -> object:
        """Equal on two ranks if each gradient arrives between the same two collectives on both."""
        marks = sorted(
            [*landmarks, *(node._sequence_nr() for node in (*self.all_to_alls, *self.checkpoints))]
        )
        return len(marks), [
            (position, bisect_right(marks, self.arrivals[position])) for position in self.order
        ]


def survey(loss: Tensor, positions: Mapping[int, int]) -> Survey:
    """Walk the graph behind `loss`. `positions` maps each trained parameter's `id` to its position."""
    numbers: dict[Node, int] = {}
    arrivals: dict[int, int] = {}
    stack: list[Node] = [loss.grad_fn] if loss.grad_fn else []
    while stack:
        node = stack.pop()
        if node in numbers:
            continue
        number = numbers[node] = node._sequence_nr()
        for child, _ in node.next_functions:
            if type(child).__name__ != "AccumulateGrad":
                stack += [child] if child is not None else []
            elif (position := positions.get(id(child.variable))) is not None:
                arrivals[position] = min(number, arrivals.get(position, number))

    nodes = sorted(numbers, key=numbers.__getitem__, reverse=True)
    custom = [node for node in nodes if hasattr(node, "_forward_cls")]  # autograd.Functions
    return Survey(
        nodes=nodes,
        numbers=[numbers[node] for node in nodes],
        arrivals=arrivals,
        all_to_alls=[node for node in custom if isinstance(node, AllToAllNode)],
        checkpoints=[node for node in custom if "checkpoint" in node.name().lower()],
    )
