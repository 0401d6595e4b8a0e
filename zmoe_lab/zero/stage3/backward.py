"""Stage 3 in backward: gather each module's parameters again, just before its gradients are computed.

Autograd numbers its nodes as forward makes them, and backward runs them from the highest number down.
Forward has recorded the numbers at which each module call began and ended. So backward goes through that
record in reverse: it unshards where a call ended, and reshards where the call began.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch

from zmoe_lab.comm import control
from zmoe_lab.zero.consistency.backward import GraphInfo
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


class ExecutionOrder(list[Boundary]):
    """The calls since the last optimizer step that a backward pass could go through."""

    def begin(self, call: ModuleCall) -> None:
        if torch.is_grad_enabled():
            call.first = torch.autograd._get_sequence_nr()
            self.append(Boundary(call, is_end=False))

    def end(self, call: ModuleCall) -> None:
        if call.first >= 0:
            call.last = torch.autograd._get_sequence_nr()
            self.append(Boundary(call, is_end=True))

    def for_backward(self, graph: GraphInfo) -> list[Boundary]:
        """Reversed, and with only the calls that are in the graph of at least one rank.

        A rank that ignored a call's result must still join its gathers, because the others need its chunks.
        """
        calls = [call for call, is_end in self if is_end and call.shards]
        control.assert_ranks_agree(
            f"starts backward after {len(calls)} calls of modules with sharded parameters"
        )
        in_graph = [_nodes_from(graph, call.last) < _nodes_from(graph, call.first) for call in calls]
        wanted = {call for call, flag in zip(calls, control.on_any_rank(in_graph), strict=True) if flag}
        return [boundary for boundary in reversed(self) if boundary.call in wanted]


def _nodes_from(graph: GraphInfo, number: int) -> int:
    """How many nodes have `number` or a higher one. Backward runs those first."""
    return bisect_right(graph.nodes, -number, key=lambda node: -node._sequence_nr())


class BackwardGathers:
    """The gathers of one backward pass. Hooks on the graph's nodes trigger them."""

    def __init__(self, order: ExecutionOrder, graph: GraphInfo, coordinator: ParameterCoordinator) -> None:
        self._boundaries, self._coordinator = order.for_backward(graph), coordinator
        self.node_numbers = [call.last if is_end else call.first for call, is_end in self._boundaries]
        self.checks_ranks = True  # before each gather; there is no need if their graphs are known to match
        self.recomputed: list[Shard] = []  # unsharded by activation checkpointing, until their backward ends
        self._needed = [shard for call, is_end in self._boundaries if is_end for shard in call.shards]
        self._passed = self._gathered = 0  # how far backward has come in `_boundaries` and in `_needed`
        self._open: list[ModuleCall] = []

        # `graph.nodes` is in backward's order. Hook the first node that runs after each boundary. Where
        # several boundaries share a node, the highest count stays in the dict, and passes them all.
        due = {_nodes_from(graph, number): count for count, number in enumerate(self.node_numbers, start=1)}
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
