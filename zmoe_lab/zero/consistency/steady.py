"""In a steady loop, hosts stop waiting for each other inside forward and backward.

A training loop soon repeats itself. When two passes in a row have sent the same messages, the next one
follows their record (see `comm/replay.py`). That leaves two messages:

- The first one of forward, which shows that all ranks are here, with inputs of the same shapes as before.
- The first one of backward, which compares the graphs. The replies to it are read only at backward's end.

With `static=True` the user promises that nothing changes, and not even these two are sent.
All decisions here follow from replies, which every rank has heard, so all ranks decide alike.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from zmoe_lab import device
from zmoe_lab.comm import control, replay
from zmoe_lab.comm.control import Message, Replies, channel
from zmoe_lab.comm.replay import Exchanged, Pass, PassRecord
from zmoe_lab.events import LATE_CHECK
from zmoe_lab.zero.consistency.backward import GraphCheck, Graphs


class History:
    """The latest record of one kind of pass."""

    def __init__(self) -> None:
        self.record, self._repeats, self._mismatches = PassRecord(), False, 0
        self.outline: list[object] = []  # what all ranks have said on it

    def add(self, record: PassRecord) -> None:
        outline: list[object] = [(message.key, replies.values) for message, replies in record.exchanges]
        self._repeats = outline == self.outline and self._mismatches == channel.mismatches
        self.record, self.outline, self._mismatches = record, outline, channel.mismatches

    @property
    def steady_record(self) -> PassRecord | None:
        is_steady = self._repeats and self._mismatches == channel.mismatches
        return self.record if is_steady and self.record.is_replayable else None


class ForwardPass(Pass):
    """It sends its first message for real, and follows `candidate` if all ranks' inputs are as they were."""

    def __init__(self, candidate: PassRecord | None, inputs: object, on_follow: Callable[[], None]) -> None:
        super().__init__()
        self._candidate, self._inputs, self._on_follow = candidate, inputs, on_follow

    def replies_to(self, message: Message) -> Replies:
        if self.record.entries:
            return super().replies_to(message)
        replies = super().replies_to(message._replace(extra=control.fingerprint(_shapes(self._inputs))))
        if (record := self._candidate) and isinstance(first := record.entries[0], Exchanged):
            same_start = (message.key, replies.values) == (first.message.key, first.replies.values)
            if same_start and (replies.extras == first.replies.extras or not any(_sizes(record))):
                self.followed = record
                self._on_follow()
        return replies


class SteadyState:
    """For a model whose forward sends messages: one with expert parallelism, or at stage 3."""

    def __init__(self, is_static: bool) -> None:
        self._is_static, self._forward = is_static, History()
        self._backward: dict[int, History] = defaultdict(History)  # by the kind of pass
        self._came_after: dict[int, list[object]] = {}  # the outline of the forward pass before each
        self._next_records: dict[int, PassRecord] = {}  # those that backward may follow now
        self._join_ranks_ahead = partial(replay.join_ranks_ahead, self._next_records)
        self._sizes_depend_on_data = False

    @contextmanager
    def forward(self, inputs: object) -> Iterator[None]:
        """A context around forward. With no backward pass after it, a mismatch could go unnoticed."""
        if not torch.is_grad_enabled() or channel.intercept:  # the latter inside another engine's pass
            yield
            return
        record = self._forward.steady_record
        if self._is_static and record:
            this = Pass(record, is_static=True)
            self._expect_backward()
        else:
            this = ForwardPass(None if self._sizes_depend_on_data else record, inputs, self._expect_backward)
        try:
            with this.running():
                yield
        except Exception:
            this.abandon()
            raise
        if this.record.exchanges:  # any other pass concerns no other rank
            self._sizes_depend_on_data |= _only_sizes_differ(self._forward.record, this.record)
            self._forward.add(this.record)
            if not this.followed:
                self._next_records.clear()

    def _expect_backward(self) -> None:
        """Checkpointing repeats parts of forward, so backward's record holds only after the same forward."""
        self._next_records.clear()
        for kind, history in self._backward.items():
            if history.steady_record and self._came_after[kind] == self._forward.outline:
                self._next_records[kind] = history.record
        channel.on_mismatch = self._join_ranks_ahead

    def _is_quiet_since_forward(self) -> bool:
        """Every message clears `on_mismatch`. After one, the loop has done something that is on no record."""
        return channel.on_mismatch is self._join_ranks_ahead

    @contextmanager
    def backward(self, check: GraphCheck, flush_next_bucket: Callable[[], None]) -> Iterator[Graphs]:
        """A context around backward, which makes the `check` at its start or at its end."""
        # At stages 0 and 1 most passes reduce nothing, so there are two kinds. 0 would mean no record.
        message, kind = check.message, 2 if check.reduces else 1
        record = self._next_records.get(kind) if self._is_quiet_since_forward() else None
        first = record.exchanges[0] if record else None
        is_same = first is not None and (message.key, message.values) == (
            first.message.key,
            first.message.values,
        )

        wait_for_replies = None
        if first and is_same and check.may_be_late and not self._is_static:
            with device.current().label(LATE_CHECK):
                replies, wait_for_replies = first.replies, control.post(message._replace(replays=kind))
        else:
            replies = check.exchange()
        is_late = wait_for_replies is not None or any(replies.replays)  # on any rank
        graphs = (Graphs.MATCH if is_same else Graphs.FOLLOW_OTHERS) if is_late else check.conclude(replies)

        follows = is_late or (first is not None and replies.values == first.replies.values)
        this = Pass(record if follows else None, self._is_static)
        this.flush_next_bucket = flush_next_bucket
        this.record.entries.append(Exchanged(message, replies))
        try:
            with this.running():
                yield graphs
        finally:
            channel.on_mismatch = None
            replies = wait_for_replies() if wait_for_replies else replies
        graphs = check.conclude(replies) if is_late else graphs
        this.record.entries[0] = Exchanged(message, replies._replace(replays=()))
        this.record.is_replayable &= graphs is Graphs.MATCH
        self._backward[kind].add(this.record)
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


def _sizes(record: PassRecord) -> list[list[tuple[int, ...]]]:
    return [replies.values for _, replies in record.exchanges]


def _only_sizes_differ(old: PassRecord, new: PassRecord) -> bool:
    """True of a model that sends `x[mask]` to an MoE layer. No rank can predict the others' sizes then."""
    places = [
        [(message.key, replies.extras) for message, replies in record.exchanges] for record in (old, new)
    ]
    return places[0] == places[1] and _sizes(old) != _sizes(new)
