"""Plan a backward pass so that it cannot deadlock, even if the ranks' graphs differ.

Suppose that rank 1 does not use a parameter between two MoE layers. Rank 0 may then wait for that
parameter's bucket while rank 1 waits for rank 0 in the next all-to-all, and both wait for ever.

So each rank looks at its autograd graph first, and the ranks compare what they see. Only if their graphs
match may a rank wait for a bucket while backward is running.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zmoe_lab.comm import control
from zmoe_lab.comm.all_to_all import AllToAll, AllToAllNode
from zmoe_lab.comm.control import Message, Replies
from zmoe_lab.comm.replay import not_static
from zmoe_lab.zero.consistency.changes import Changes
from zmoe_lab.zero.core.buckets import BucketRule, plan_buckets
from zmoe_lab.zero.core.reducer import BackwardPlan, Reducer
from zmoe_lab.zero.core.shard import Shard

Node = Any  # torch.autograd.graph.Node, whose type hides `_sequence_nr` and `variable`
_AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
_WARM_UP = 2  # passes with the same graph, after which the ranks expect it again


class GraphInfo(NamedTuple):
    """Autograd numbers its nodes as forward makes them, and backward runs them from the highest down."""

    nodes: list[Node]  # in backward's order
    # For each gradient, in the order of arrival: its parameter's position among the trained ones, and the
    # number of the node that completes it.
    arrivals: dict[int, int]
    all_to_alls: list[Node]
    checkpoints: list[Node]  # reentrant activation checkpoints, which hide a graph of their own


def inspect_graph(loss: Tensor, trained: Sequence[Shard]) -> GraphInfo:
    positions = {id(shard.param): position for position, shard in enumerate(trained)}
    numbers: dict[Node, int] = {}
    arrivals: dict[int, int] = {}
    stack: list[Node] = [loss.grad_fn] if loss.grad_fn else []
    while stack:
        node = stack.pop()
        if node in numbers:
            continue
        number = numbers[node] = node._sequence_nr()
        for child, _ in node.next_functions:
            if type(child) is not _AccumulateGrad:
                stack += [child] if child is not None else []
            elif (position := positions.get(id(child.variable))) is not None:
                arrivals[position] = min(number, arrivals.get(position, number))

    nodes = sorted(numbers, key=numbers.__getitem__, reverse=True)
    custom: list[Node] = [
        node for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction)
    ]
    return GraphInfo(
        nodes=nodes,
        arrivals=dict(sorted(arrivals.items(), key=lambda item: item[::-1], reverse=True)),
        all_to_alls=[node for node in custom if isinstance(node, AllToAllNode)],
        # Libraries each have their own checkpoint function, and only the name tells them from others.
        checkpoints=[node for node in custom if "checkpoint" in node.name().lower()],
    )


class Gathers(NamedTuple):
    """At stage 3, the calls of modules with sharded parameters that were made since the last backward."""

    calls: int = 0
    in_graph: Sequence[int] = ()  # which of them this rank's graph has, counted from the last
    node_numbers: Sequence[int] = ()  # where backward gathers or frees their weights
    ignores_some: bool = False  # a call has made nodes that are not in the graph


_NO_GATHERS = Gathers()


class Graphs(Enum):
    """How this rank's autograd graph compares with the others'."""

    MATCH = auto()
    DIFFER = auto()  # and all ranks know it
    # The others repeat their last pass and have not heard of this graph, so this rank keeps to their order.
    FOLLOW_OTHERS = auto()


class GraphCheck(NamedTuple):
    """The comparison of the graphs, in two halves. `steady.py` may put all of backward between them."""

    message: Message
    reduces: bool
    may_be_late: bool
    exchange: Callable[[], Replies]
    conclude: Callable[[Replies], Graphs]


# A context around backward that makes the check. It gets a function that flushes the next bucket.
Checker = Callable[[GraphCheck, Callable[[], None]], AbstractContextManager[Graphs]]


def check_at_once(check: GraphCheck, _: object) -> AbstractContextManager[Graphs]:
    return nullcontext(check.conclude(check.exchange()))


class BackwardPlanner:
    def __init__(self, trained: list[Shard], reducer: Reducer, changes: Changes, rule: BucketRule) -> None:
        self._trained, self._reducer, self._changes, self._rule = trained, reducer, changes, rule
        self.checker: Checker = check_at_once
        self.static: bool | None = None  # as `initialize` got it
        self.graphs = Graphs.MATCH  # in the latest pass
        # For passes that reduce and for those that do not: the last graph, and how often in a row all ranks
        # have had it.
        self._streaks: dict[bool, tuple[Message, int]] = {}
        self._had_late_gradients = False
        self._flush_order: list[int] = []  # the buckets' numbers, in the latest pass that reduced

    @contextmanager
    def plan(self, graph: GraphInfo, reduces: bool, gathers: Gathers = _NO_GATHERS) -> Iterator[BackwardPlan]:
        """A context around backward."""
        self._changes.run_user_hooks_first()
        try:
            with (
                self.checker(self._check(graph, reduces, gathers), self._flush_next) as graphs,
                ExitStack() as hooks,
            ):
                self.graphs = graphs
                yield self._plan_for(graph, hooks)
        except control.RankMismatchError:
            self._reducer.flush_and_wait([], "")  # their memory must outlive the reductions in flight
            raise
        if reduces:
            self._flush_order = self._reducer.flushed

    def _check(self, graph: GraphInfo, reduces: bool, gathers: Gathers) -> GraphCheck:
        """The same message also shows whether the user has changed something on only some of the ranks."""
        message, facts = _describe(graph, reduces, gathers), self._changes.facts()
        last, streak = self._streaks.get(reduces, (message, 0))
        sent = message._replace(extra=control.fingerprint(facts))

        def exchange() -> Replies:
            if not (self.static and streak >= _WARM_UP):
                return control.send(sent)
            if message != last:
                raise not_static(f"{message.place}, with another graph than before")
            return Replies([message.values * control.group().size], extras=(0,), replays=())

        def conclude(replies: Replies) -> Graphs:
            self._changes.conclude(facts, hashes_match=len(set(replies.extras)) == 1)
            match = len(set(replies.values[0])) == 1
            is_known = match and not graph.checkpoints  # what a checkpoint hides may still differ
            repeats = streak if message == last else 0
            self._streaks[reduces] = message, repeats + 1 if is_known else 0
            return Graphs.MATCH if match else Graphs.DIFFER

        # If another rank's graph had a call that this one ignores, it would have to say so at once.
        return GraphCheck(sent, reduces, not gathers.ignores_some, exchange, conclude)

    def _plan_for(self, graph: GraphInfo, hooks: ExitStack) -> BackwardPlan:
        if not self._reducer.buckets:
            self._plan_buckets(graph)
        expected = {self._trained[position] for position in graph.arrivals}
        if graph.checkpoints:
            # A reentrant checkpoint hides its parameters from the graph, so expect those of the last pass.
            # A gradient that was not expected is reduced after backward ends.
            expected.update(self._reducer.arrived or self._trained)

        if self.graphs is Graphs.FOLLOW_OTHERS:  # `_flush_next` is called wherever they flush
            return BackwardPlan(expected, flush_when_full=False, may_wait=True)
        if self.graphs is Graphs.DIFFER:
            # NCCL can deadlock if ranks start collectives on several groups in different orders.
            may_flush = self._reducer.accelerator.backend != "nccl"
            return BackwardPlan(expected, flush_when_full=may_flush, may_wait=False)
        # What a checkpoint hides may still differ, so after each one the ranks agree on what to flush.
        for node in graph.checkpoints:
            hooks.enter_context(node.register_hook(self._flush_what_is_full_everywhere))
        return BackwardPlan(expected, flush_when_full=not graph.checkpoints, may_wait=True)

    def _flush_next(self) -> None:
        """Flush the bucket that other ranks flush now, full or not. What it lacks is reduced later."""
        due = self._flush_order[len(self._reducer.flushed) :][:1]
        self._reducer.flush_in_order(lambda bucket: bucket.number in due, "full on other ranks")

    def _plan_buckets(self, graph: GraphInfo) -> None:
        """All ranks pack their buckets once, in the order of rank 0's first backward pass."""
        seen = [] if graph.checkpoints else graph.arrivals
        last_built_first = reversed(range(len(self._trained)))  # a guess, for those that the graph lacks
        order = control.all_gather_ints(list(dict.fromkeys([*seen, *last_built_first])))[0]
        shards = [self._trained[position] for position in order]
        self._reducer.set_buckets(plan_buckets(shards, self._reducer.settings.reduce_bucket_size, self._rule))

    def _flush_what_is_full_everywhere(self, *_: object) -> None:
        reducer = self._reducer
        incomplete = control.on_any_rank([bool(reducer.missing[bucket]) for bucket in reducer.buckets])
        reducer.flush_in_order(lambda bucket: not incomplete[bucket.number])

    def reduce_late_gradients(self) -> None:
        """A reentrant checkpoint can produce a gradient whose bucket has been flushed. Flush that again."""
        reducer = self._reducer
        is_steady = self._streaks[True][1] > _WARM_UP and self.static is not False
        if is_steady and not self._had_late_gradients:  # the same graphs give none this time either
            if reducer.filling:
                raise RuntimeError(
                    "A gradient came after its bucket had been reduced, which no earlier backward pass "
                    "through this graph led the ranks to expect. Pass static=False to initialize."
                )
            return
        (late,) = control.gather_at("finishes backward", len(reducer.filling))
        if self._streaks[True][1] <= 1:  # a new graph, of which earlier passes say nothing
            self._had_late_gradients = False
        if any(late):
            self._had_late_gradients = True
            refilled = control.on_any_rank([bucket in reducer.filling for bucket in reducer.buckets])
            reducer.flush_and_wait(compress(reducer.buckets, refilled), "late gradient")


def _describe(graph: GraphInfo, reduces: bool, gathers: Gathers) -> Message:
    """It is an error if the ranks' keys differ, as they do if the graphs have different all-to-alls.

    Their values are equal if each gradient arrives between the same two collectives on all ranks.
    """
    nodes = *graph.all_to_alls, *graph.checkpoints
    marks = sorted([*gathers.node_numbers, *(node._sequence_nr() for node in nodes)])
    arrivals = [(which, bisect_right(marks, when)) for which, when in graph.arrivals.items()]
    ages = [AllToAll.calls - node.number for node in graph.all_to_alls]
    place = f"starts backward through {len(ages)} all-to-alls"
    place += f", first {graph.all_to_alls[0].label}" if ages else ""
    place += f", after {gathers.calls} calls of modules with sharded parameters" if gathers.calls else ""
    place += "" if reduces else ", and only accumulates"
    key, outline = ("backward", ages, gathers.calls, reduces), (len(marks), arrivals, gathers.in_graph)
    return Message(place, control.fingerprint(key), (control.fingerprint(outline),))
