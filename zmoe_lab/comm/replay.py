"""Record the messages and collectives of a forward or backward pass, and check later passes against that.

A rank that follows a record takes the other ranks' replies from it, so it sends no messages. If it finds that
its pass no longer matches, the others do not know yet, and are about to start the record's next collectives.
So it joins all of those with zeros, and only then sends a message. If every rank left the record at the same
point, they go on together. Otherwise they all raise, before any weight has changed.

`zero/consistency/steady.py` decides when a pass may follow a record.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zmoe_lab.comm import collectives, control
from zmoe_lab.comm.control import Message, RankMismatchError, Replies, channel


class Blank(NamedTuple):
    """A tensor without its data."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Launch(NamedTuple):
    """A call of one of the functions in `collectives.py`."""

    start: Callable[..., collectives.Pending]
    args: tuple[Any, ...]

    def join_with_zeros(self) -> None:
        def filled(arg: Any) -> Any:
            is_blank = isinstance(arg, Blank)
            return torch.zeros(arg.shape, dtype=arg.dtype, device=arg.device) if is_blank else arg

        self.start(*map(filled, self.args)).wait()

    @property
    def is_reduction(self) -> bool:
        return self.start.__name__ in ("all_reduce", "reduce_scatter")


class Exchanged(NamedTuple):
    """A message of this rank's, and the replies to it."""

    message: Message
    replies: Replies

    def covers(self, message: Message) -> bool:
        """Values are sizes, and a rank can pad a smaller tensor up to the size that the others expect."""
        sizes = zip(message.values, self.message.values, strict=False)
        return message.key == self.message.key and all(new <= old for new, old in sizes)


@dataclass
class PassRecord:
    entries: list[Launch | Exchanged] = field(default_factory=list)
    # False if the ranks also exchanged data that cannot be predicted, as in dropless routing.
    is_replayable: bool = True

    @property
    def exchanges(self) -> list[Exchanged]:
        return [entry for entry in self.entries if isinstance(entry, Exchanged)]

    def join_with_zeros(self, start: int = 0) -> None:
        with _watching(None):
            for entry in self.entries[start:]:
                if isinstance(entry, Launch):
                    entry.join_with_zeros()


class Pass:
    """A running pass. It is always recorded, and with `followed` it is also checked against that record."""

    def __init__(self, followed: PassRecord | None = None, is_static: bool = False) -> None:
        self.record, self.followed, self._is_static = PassRecord(), followed, is_static
        self.flush_next_bucket: Callable[[], None] = lambda: None

    def replies_to(self, message: Message) -> Replies:
        entry = self._expected()
        if not (isinstance(entry, Exchanged) and entry.covers(message)):
            self._leave_record(message.place)
            entry = Exchanged(message, _send(message))
        self.record.entries.append(entry)
        return entry.replies

    def before_collective(self, start: Callable[..., collectives.Pending], args: tuple[Any, ...]) -> None:
        blanks = (Blank(a.shape, a.dtype, a.device) if isinstance(a, Tensor) else a for a in args)
        launch = Launch(start, tuple(blanks))
        if launch != self._expected(may_flush=not launch.is_reduction):
            self._leave_record(f"starts another {start.__name__}")
        self.record.entries.append(launch)
        self.record.is_replayable &= control.group() not in launch.args

    @contextmanager
    def running(self) -> Iterator[None]:
        with _watching(self):
            yield
            if self._expected() is not None:
                self._leave_record("has ended its pass")

    def abandon(self) -> None:
        """The pass has raised. If the loop goes on, the other ranks must first get to their next message."""
        if self.followed and not self._is_static:
            channel.before_next_message = partial(self.followed.join_with_zeros, len(self.record.entries))

    def _expected(self, may_flush: bool = True) -> Launch | Exchanged | None:
        """The record's next entry. Buckets that the other ranks flush at this point are flushed first."""
        while self.followed and len(self.record.entries) < len(self.followed.entries):
            position = len(self.record.entries)
            entry = self.followed.entries[position]
            if may_flush and isinstance(entry, Launch) and entry.is_reduction:
                self.flush_next_bucket()
            if len(self.record.entries) == position:
                return entry
        return None

    def _leave_record(self, place: str) -> None:
        if (record := self.followed) is None:
            return
        self.followed, position = None, len(self.record.entries)
        rest = PassRecord(record.entries[position:])
        if rest.exchanges:
            before = rest.exchanges[0].message.place
            remedy = "" if self._is_static else " (static=False allows that)"
            grew = f", with more tokens than before{remedy}"
            place += grew if before == place else f" (earlier passes: {before})"
        if self._is_static:
            raise not_static(place)
        if rest.entries:
            rest.join_with_zeros()
            # Ranks that left at the same position agree. An ordinary key is a hash, which is never negative.
            _send(Message(place, key=-position))


def join_ranks_ahead(records: dict[int, PassRecord], mine: Message, replies: Replies) -> None:
    """After a mismatch: some ranks may be following one of `records`, and hear of it only at its end."""
    if any(replies.replays) and not mine.replays:
        records[max(replies.replays)].join_with_zeros()


def not_static(place: str) -> RankMismatchError:
    return RankMismatchError(
        f"initialize got static=True, but this pass differs from the earlier ones: this rank {place}. "
        "Leave `static` out if the shapes or the graph can change."
    )


def _send(message: Message) -> Replies:
    with _watching(None):  # the message's own collective belongs on no record
        return control.send(message)


@contextmanager
def _watching(running: Pass | None) -> Iterator[None]:
    before = channel.intercept, collectives.before_start
    hooks = (running.replies_to, running.before_collective) if running else (None, None)
    channel.intercept, collectives.before_start = hooks
    try:
        yield
    finally:
        channel.intercept, collectives.before_start = before
