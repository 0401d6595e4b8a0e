"""In a steady loop, hosts stop waiting for each other inside forward and backward.

A training loop soon repeats itself. When two passes in a row have sent the same messages, the next one
follows their tape (see `comm/replay.py`). That leaves two messages:

- The first one of forward, which shows that all ranks are here, with inputs of the same shapes as before.
- The first one of backward, which compares the graphs. If forward has waited for its message, backward reads
  the replies to this one only at its end.

With `static=True` the user promises that nothing changes, and not even these two are sent.
All decisions here follow from replies, which every rank has heard, so all ranks decide alike.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from enum import Enum, auto

import torch
from torch import Tensor

from zmoe_lab import device
from zmoe_lab.comm import control, replay
from zmoe_lab.comm.messages import Message, Replies
from zmoe_lab.comm.replay import Pass, Round, Tape
from zmoe_lab.events import LATE_CHECK


class Graphs(Enum):
    """How this rank's autograd graph compares with the others'."""

    MATCH = auto()
    DIFFER = auto()  # and all ranks know it
    # Other ranks follow the tape and have not heard of this rank's graph, so it must keep to their order.
    FOLLOW_OTHERS = auto()


class History:
    """The latest tape of one kind of pass."""

    def __init__(self) -> None:
        self.tape, self._repeats, self._mismatches = Tape(), False, 0
        self.outline: list[object] = []  # what all ranks have said on it

    def add(self, tape: Tape) -> None:
        outline: list[object] = [(message.key, replies.values) for message, replies in tape.rounds]
        self._repeats = outline == self.outline and self._mismatches == replay.shared.mismatches
        self.tape, self.outline, self._mismatches = tape, outline, replay.shared.mismatches

    @property
    def steady_tape(self) -> Tape | None:
        is_steady = self._repeats and self._mismatches == replay.shared.mismatches
        return self.tape if is_steady and self.tape.is_replayable else None


class ForwardPass(Pass):
    """It sends its first message for real, and follows `candidate` if all ranks' inputs are as they were."""

    def __init__(self, candidate: Tape | None, inputs: object, next_tapes: dict[int, Tape]) -> None:
        super().__init__()
        self._candidate, self._inputs, self._next_tapes = candidate, inputs, next_tapes

    def replies_to(self, message: Message) -> Replies:
        if self.tape.entries:
            return super().replies_to(message)
        replies = super().replies_to(message._replace(extra=control.fingerprint(_shapes(self._inputs))))
        if (tape := self._candidate) and isinstance(first := tape.entries[0], Round):
            same_start = (message.key, replies.values) == (first.message.key, first.replies.values)
            if same_start and (replies.extras == first.replies.extras or not any(_sizes(tape))):
                self.followed, replay.shared.next_tapes = tape, self._next_tapes
        return replies


class SteadyState:
    def __init__(self) -> None:
        self.static: bool | None = None  # as `initialize` got it
        self.repeated = False  # whether the last backward pass had the tape's graph on all ranks
        self._forward = History()
        self._backward: dict[int, History] = defaultdict(History)
        self._came_after: dict[int, list[object]] = {}  # the outline of the forward pass before each of those
        self._next_tapes: dict[int, Tape] = {}
        self._sizes_depend_on_data = False

    @property
    def _is_on(self) -> bool:
        return self.static is not False and control.group().size > 1

    @contextmanager
    def forward(self, inputs: object) -> Iterator[None]:
        """A context around forward. Without a backward pass to follow, a mismatch could go unnoticed."""
        if not (self._is_on and torch.is_grad_enabled()) or replay.shared.running:
            yield
            return
        tape = self._forward.steady_tape
        next_tapes = {
            kind: history.tape
            for kind, history in self._backward.items()
            if history.steady_tape and self._came_after[kind] == self._forward.outline
        }
        if self.static and tape:
            this, replay.shared.next_tapes = Pass(tape, is_static=True), next_tapes
        else:
            this = ForwardPass(None if self._sizes_depend_on_data else tape, inputs, next_tapes)
        with this.running():
            yield
        if not this.tape.rounds:  # such a pass concerns no other rank
            return
        self._sizes_depend_on_data |= _only_sizes_differ(self._forward.tape, this.tape)
        self._forward.add(this.tape)
        self._next_tapes = next_tapes if this.followed else {}

    @contextmanager
    def backward(
        self, message: Message, reduces: bool, may_check_late: bool, conclude: Callable[[Replies], None],
        flush_next_bucket: Callable[[], None],
    ) -> Iterator[Graphs]:  # fmt: skip
        """A context around backward. `message` holds a hash of the graph, and `conclude` gets its replies."""
        kind = 1 + reduces  # at stages 0 and 1, only the last pass of a window has reductions on its tape
        history = self._backward[kind]
        follows_forward = replay.shared.next_tapes is self._next_tapes and kind in self._next_tapes
        # Checkpointing repeats messages of forward, and those are right only after the same forward pass.
        tape = history.steady_tape if follows_forward or len(history.outline) == 1 else None
        first = tape.rounds[0] if tape else None
        is_same = first is not None and message[1:3] == first.message[1:3]

        wait_for_replies = None
        if first and self.static:
            if not is_same:
                raise replay.not_static(f"{message.place}, with another graph than before")
            replies = first.replies
        elif first and is_same and follows_forward and may_check_late:
            with device.current().label(LATE_CHECK):
                replies, wait_for_replies = first.replies, replay.post(message._replace(replays=kind))
        else:
            replies = replay.send(message)
        is_late = wait_for_replies is not None or any(replies.replays)
        self.repeated = first is not None and replies.values == first.replies.values
        if not is_late:
            conclude(replies._replace(extras=(0,)) if first and self.static else replies)

        # With no more messages on the tape and no rank going ahead, there is nothing to replay.
        replays = is_late or (self.repeated and len(history.outline) > 1)
        this = Pass(tape if replays else None, is_static=bool(self.static))
        this.tape.entries.append(Round(message, replies))
        this.flush_next_bucket = flush_next_bucket
        try:
            with this.running() if self._is_on else nullcontext():
                if is_late:
                    yield Graphs.MATCH if is_same else Graphs.FOLLOW_OTHERS
                else:
                    yield Graphs.MATCH if len(set(replies.values[0])) == 1 else Graphs.DIFFER
        finally:
            replies = wait_for_replies() if wait_for_replies else replies
        if is_late:
            self.repeated = first is not None and replies.values == first.replies.values
            conclude(replies)
        this.tape.entries[0] = Round(message, replies._replace(replays=()))
        this.tape.is_replayable &= self._is_on and len(set(replies.values[0])) == 1
        history.add(this.tape)
        self._came_after[kind] = self._forward.outline


def _shapes(value: object, depth: int = 4) -> object:
    """The shapes of the tensors in a model's inputs, also inside a batch object of the user's own."""
    if isinstance(value, Tensor):
        return None if value.is_nested else tuple(value.shape)
    if isinstance(value, Mapping):
        value = list(value.values())
    elif not isinstance(value, list | tuple):
        value = list(getattr(value, "__dict__", {}).values())
    return [_shapes(item, depth - 1) for item in value] if depth else None


def _sizes(tape: Tape) -> list[list[tuple[int, ...]]]:
    return [replies.values for _, replies in tape.rounds]


def _only_sizes_differ(old: Tape, new: Tape) -> bool:
    """True of a model that sends `x[mask]` to an MoE layer. No rank can predict the others' sizes then."""
    places = [[(message.key, replies.extras) for message, replies in tape.rounds] for tape in (old, new)]
    return places[0] == places[1] and _sizes(old) != _sizes(new)
