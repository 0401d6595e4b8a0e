"""Stage 3: the tape of module calls, and backward's walk along it."""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import torch
from torch.utils.hooks import RemovableHandle

from zmoe_lab.comm import control
from zmoe_lab.zero.residency import Residency
from zmoe_lab.zero.shard import Shard
from zmoe_lab.zero.survey import Survey


@dataclass(eq=False)
class Visit:
    """One call of a module. It made the autograd nodes numbered from `first` to just before `last`."""

    name: str
    shards: list[Shard] = field(default_factory=list)
    first: int = -1
    last: int = -1


@dataclass(frozen=True)
class Mark:
    visit: Visit
    is_end: bool

    @property
    def number(self) -> int:
        return self.visit.last if self.is_end else self.visit.first


class Tape:
    """The calls since the last optimizer step that a backward pass could go through."""

    def __init__(self) -> None:
        self.marks: list[Mark] = []

    def begin(self, visit: Visit) -> None:
        if torch.is_grad_enabled():
            visit.first = torch.autograd._get_sequence_nr()
            self.marks.append(Mark(visit, is_end=False))

    def end(self, visit: Visit) -> None:
        if visit.first >= 0:
            visit.last = torch.autograd._get_sequence_nr()
            self.marks.append(Mark(visit, is_end=True))

    def marks_for(self, graph: Survey) -> list[Mark]:
        """In backward's order, the marks of every call that is in the graph of at least one rank."""
        visits = [mark.visit for mark in self.marks if mark.is_end and mark.visit.shards]
        control.assert_ranks_agree(
            f"starts backward after {len(visits)} calls of modules with sharded parameters"
        )
        in_graph = [_first_before(graph, v.last) < _first_before(graph, v.first) for v in visits]
        wanted = {visit for visit, flag in zip(visits, control.on_any_rank(in_graph), strict=True) if flag}
        return [mark for mark in reversed(self.marks) if mark.visit in wanted]


def _first_before(graph: Survey, number: int) -> int:
    """The place in backward's order of the first node that is older than `number`."""
    return bisect_right(graph.numbers, -number, key=lambda n: -n)


class Replay:
    """Passes every mark, even of a call that this rank did not use: its peers need its chunks."""

    def __init__(self, marks: list[Mark], graph: Survey, residency: Residency, checked: bool) -> None:
        self._marks, self._residency, self._checked = marks, residency, checked
        self._order = [shard for mark in marks if mark.is_end for shard in mark.visit.shards]
        self._passed = self._gathered = 0
        self._open: list[Visit] = []
        self.recomputed: list[Shard] = []  # held by repeated calls, until their backward is over

        due = {_first_before(graph, mark.number): count for count, mark in enumerate(marks, start=1)}
        self._handles: list[RemovableHandle] = [
            graph.nodes[place].register_prehook(partial(self._advance, count))
            for place, count in due.items()
            if place < len(graph.nodes)
        ]
        self._handles += [node.register_hook(self._drop_recomputed) for node in graph.checkpoints]

    def _advance(self, count: int, *_: object) -> None:
        while self._passed < count:
            mark = self._marks[self._passed]
            visit = mark.visit
            self._passed += 1
            if mark.is_end:
                self._gathered += len(visit.shards)
                place = f"gathers for the backward of {visit.name}" if self._checked else None
                self._residency.hold(visit.shards, islice(self._order, self._gathered, None), place)
                self._open.append(visit)
            else:
                self._open.remove(visit)
                done = [shard for shard in self.recomputed if shard in visit.shards]
                self.recomputed = [shard for shard in self.recomputed if shard not in visit.shards]
                self._residency.let_go([*visit.shards, *done])

    def _drop_recomputed(self, *_: object) -> None:
        self._residency.let_go(self.recomputed)
        self.recomputed = []

    def finish(self) -> None:
        self._advance(len(self._marks))

    def close(self) -> None:
        """Release everything, also when backward failed half-way."""
        for handle in self._handles:
            handle.remove()
        for visit in self._open:
            self._residency.let_go(visit.shards)
        self._drop_recomputed()
        self._residency.release_idle(kept_too=True)
