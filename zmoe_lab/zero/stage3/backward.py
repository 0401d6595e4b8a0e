"""Stage 3 in backward: gather each module's parameters again, just before its gradients are computed.

Autograd numbers its nodes as forward makes them, and backward runs them from the highest number down.
Forward has recorded the numbers at which each module call began and ended. So backward goes through that
record in reverse: it unshards where a call ended, and reshards where the call began.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, islice
from typing import NamedTuple

import torch

from zmoe_lab.comm import control
from zmoe_lab.zero.consistency.backward import Gathers, GraphInfo, Graphs
from zmoe_lab.zero.core.shard import Shard
from zmoe_lab.zero.stage3.coordinator import ParameterCoordinator


@dataclass(eq=False)
class ModuleCall:
    """One call of a module. It made the autograd nodes numbered from `first` to just before `last`."""

    name: str
    shards: list[Shard] = field(default_factory=list)
    first: int = -1
    last: int = -1


class Boundary(NamedTuple):
    """The beginning or the end of a call."""

    call: ModuleCall
    is_end: bool

    @property
    def node_number(self) -> int:
        return self.call.last if self.is_end else self.call.first


class ExecutionOrder(list[Boundary]):
    """The calls since the last optimizer step that a backward pass could go through."""

    def __init__(self) -> None:
        super().__init__()
        self._new_calls = 0  # with sharded parameters, since the last backward pass
        self._wanted: list[int] = []  # the ages of the calls that the last backward pass went through

    def begin(self, call: ModuleCall) -> None:
        if torch.is_grad_enabled():
            call.first = torch.autograd._get_sequence_nr()
            self.append(Boundary(call, is_end=False))

    def end(self, call: ModuleCall) -> None:
        if call.first >= 0:
            call.last = torch.autograd._get_sequence_nr()
            self.append(Boundary(call, is_end=True))
            self._new_calls += bool(call.shards)

    def clear(self) -> None:
        super().clear()
        self._new_calls = 0

    def summary(self, graph: GraphInfo) -> Gathers:
        """What the ranks compare before backward."""
        calls, in_graph = self._calls(), self._in_graph(graph)
        new = {age for age, call in enumerate(calls[: self._new_calls]) if call.last > call.first}
        numbers = [boundary.node_number for boundary in self._boundaries(in_graph)]
        return Gathers(self._new_calls, in_graph, numbers, ignores_some=not new.issubset(in_graph))

    def for_backward(self, graph: GraphInfo, graphs: Graphs) -> list[Boundary]:
        """Reversed, and with only the calls that are in the graph of at least one rank.

        A rank that ignored a call's result must still join its gathers, because the others need its chunks.
        """
        mine, count = self._in_graph(graph), len(self._calls())
        if graphs is Graphs.MATCH:
            self._wanted = mine
        elif graphs is Graphs.FOLLOW_OTHERS:  # they want the same calls as in the last pass
            self._wanted = sorted({*self._wanted, *mine})
        else:
            control.assert_ranks_agree(
                f"starts backward after {count} calls of modules with sharded parameters"
            )
            self._wanted = list(
                compress(range(count), control.on_any_rank([n in mine for n in range(count)]))
            )
        self._new_calls = 0
        return self._boundaries(self._wanted)

    def _calls(self) -> list[ModuleCall]:
        """Those with parameters to gather, the latest first. A call's place in this list is its age."""
        return [call for call, is_end in reversed(self) if is_end and call.shards]

    def _in_graph(self, graph: GraphInfo) -> list[int]:
        ages = enumerate(self._calls())
        return [age for age, call in ages if _nodes_from(graph, call.last) < _nodes_from(graph, call.first)]

    def _boundaries(self, ages: list[int]) -> list[Boundary]:
        calls = self._calls()
        wanted = {calls[age] for age in ages}
        return [boundary for boundary in reversed(self) if boundary.call in wanted]


def _nodes_from(graph: GraphInfo, number: int) -> int:
    """How many nodes have `number` or a higher one. Backward runs those first."""
    return bisect_right(graph.nodes, -number, key=lambda node: -node._sequence_nr())


class BackwardGathers:
    """The gathers of one backward pass. Hooks on the graph's nodes trigger them."""

    def __init__(
        self, boundaries: list[Boundary], graph: GraphInfo, coordinator: ParameterCoordinator
    ) -> None:
        self._boundaries, self._coordinator = boundaries, coordinator
        self.checks_ranks = True  # before each gather; there is no need if their graphs are known to match
        self.recomputed: list[Shard] = []  # unsharded by activation checkpointing, until their backward ends
        self._needed = [shard for call, is_end in self._boundaries if is_end for shard in call.shards]
        self._passed = self._gathered = 0  # how far backward has come in `_boundaries` and in `_needed`
        self._open: list[ModuleCall] = []

        # `graph.nodes` is in backward's order. Hook the first node that runs after each boundary. Where
        # several boundaries share a node, the highest count stays in the dict, and passes them all.
        due = {_nodes_from(graph, one.node_number): count for count, one in enumerate(boundaries, start=1)}
        self._handles = [
            graph.nodes[position].register_prehook(partial(self._advance, count))
            for position, count in due.items()
            if position < len(graph.nodes)
        ]
        self._handles += [node.register_hook(self._reshard_recomputed) for node in graph.checkpoints]

    def _advance(self, count: int, *_: object) -> None:
        """Pass the first `count` boundaries."""
        while self._passed < count:
            call, is_end = self._boundaries[self._passed]
            self._passed += 1
            if is_end:
                self._gathered += len(call.shards)
                place = f"gathers for the backward of {call.name}" if self.checks_ranks else None
                self._coordinator.unshard(call.shards, islice(self._needed, self._gathered, None), place)
                self._open.append(call)
            else:
                self._open.remove(call)
                done = [shard for shard in self.recomputed if shard in call.shards]
                self.recomputed[:] = [shard for shard in self.recomputed if shard not in call.shards]
                self._coordinator.reshard([*call.shards, *done])

    def _reshard_recomputed(self, *_: object) -> None:
        self._coordinator.reshard(self.recomputed)
        self.recomputed.clear()

    def finish(self) -> None:
        """Pass the boundaries that lie before this rank's first node."""
        self._advance(len(self._boundaries))

    def close(self) -> None:
        """Reshard everything, also when backward has failed half-way."""
        for handle in self._handles:
            handle.remove()
        for call in self._open:
            self._coordinator.reshard(call.shards)
        self._reshard_recomputed()
        self._coordinator.reshard_unused(kept_too=True)
