"""Record the messages and collectives of a forward or backward pass, and check later passes against that.

A rank that follows a tape takes the other ranks' replies from it, so it sends no messages. If it finds that
its pass no longer matches, the others do not know yet, and are about to start the tape's next collectives.
So it joins all of those with zeros, and only then sends a message. If every rank left the tape at the same
point, they go on together. Otherwise they all raise, before any weight has changed.

`zero/consistency/steady.py` decides when a pass may follow a tape.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zmoe_lab.comm import collectives, messages
from zmoe_lab.comm.messages import Message, RankMismatchError, Replies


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


class Round(NamedTuple):
    """A message of this rank's, and the replies to it."""

    message: Message
    replies: Replies

    def covers(self, message: Message) -> bool:
        """Values are sizes, and a rank can pad a smaller tensor up to the size that the others expect."""
        sizes = zip(message.values, self.message.values, strict=False)
        return message.key == self.message.key and all(new <= old for new, old in sizes)


@dataclass
class Tape:
    entries: list[Launch | Round] = field(default_factory=list)
    # False if the ranks also exchanged data that cannot be predicted, as in dropless routing.
    is_replayable: bool = True

    @property
    def rounds(self) -> list[Round]:
        return [entry for entry in self.entries if isinstance(entry, Round)]

    def join_with_zeros(self, start: int = 0) -> None:
        with _watching(None):
            for entry in self.entries[start:]:
                if isinstance(entry, Launch):
                    entry.join_with_zeros()


class Pass:
    """A running pass. It is always recorded, and with `followed` it is also checked against that tape."""

    def __init__(self, followed: Tape | None = None, is_static: bool = False) -> None:
        self.tape, self.followed, self._is_static = Tape(), followed, is_static
        self.flush_next_bucket: Callable[[], None] = lambda: None

    def replies_to(self, message: Message) -> Replies:
        entry = self._expected()
        if not (isinstance(entry, Round) and entry.covers(message)):
            self._leave_tape(message.place)
            entry = Round(message, send(message))
        self.tape.entries.append(entry)
        return entry.replies

    def before_collective(self, start: Callable[..., collectives.Pending], args: tuple[Any, ...]) -> None:
        blanks = (Blank(a.shape, a.dtype, a.device) if isinstance(a, Tensor) else a for a in args)
        launch = Launch(start, tuple(blanks))
        if launch != self._expected(may_flush=not launch.is_reduction):
            self._leave_tape(f"starts another {start.__name__}")
        self.tape.entries.append(launch)
        self.tape.is_replayable &= messages.group() not in launch.args

    @contextmanager
    def running(self) -> Iterator[None]:
        with _watching(self):
            yield
            if self._expected() is not None:
                self._leave_tape("has ended its pass")

    def _expected(self, may_flush: bool = True) -> Launch | Round | None:
        """The tape's next entry. Buckets that the other ranks flush at this point are flushed first."""
        while self.followed and len(self.tape.entries) < len(self.followed.entries):
            position = len(self.tape.entries)
            entry = self.followed.entries[position]
            if may_flush and isinstance(entry, Launch) and entry.is_reduction:
                self.flush_next_bucket()
            if len(self.tape.entries) == position:
                return entry
        return None

    def _leave_tape(self, place: str) -> None:
        if (tape := self.followed) is None:
            return
        self.followed, position = None, len(self.tape.entries)
        rest = Tape(tape.entries[position:])
        if rest.rounds:
            before = rest.rounds[0].message.place
            place += ", with more tokens than before" if before == place else f" (earlier passes: {before})"
        if self._is_static:
            raise not_static(place)
        if rest.entries:
            rest.join_with_zeros()
            send(Message(place, key=-position))  # no hash is negative


class Shared:
    """What all engines of a process share, because their messages go over one group."""

    def __init__(self) -> None:
        self.running: Pass | None = None
        self.mismatches = 0  # so far; after one, the ranks no longer have the same tapes
        # The tapes that a rank may follow now without waiting for replies, by `Message.replays`.
        self.next_tapes: dict[int, Tape] = {}


shared = Shared()


def replies_to(message: Message) -> Replies:
    return shared.running.replies_to(message) if shared.running else send(message)


def send(message: Message) -> Replies:
    """Really exchange `message`, and wait. It raises if the ranks are at different places."""
    return post(message)()


def post(message: Message) -> Callable[[], Replies]:
    """The first half of `send`. Calling the result is the second."""
    next_tapes, shared.next_tapes = shared.next_tapes, {}
    with _watching(None):
        wait_for_replies = messages.post(message)

    def wait() -> Replies:
        replies = wait_for_replies()
        if replies.mismatch:
            shared.mismatches += 1
            if any(replies.replays) and not message.replays:  # some ranks will look only after their pass
                next_tapes[max(replies.replays)].join_with_zeros()
            raise RankMismatchError(replies.mismatch)
        return replies

    return wait


def not_static(place: str) -> RankMismatchError:
    return RankMismatchError(
        f"initialize got static=True, but this pass differs from the earlier ones: this rank {place}. "
        "Leave `static` out if the shapes or the graph can change."
    )


@contextmanager
def _watching(running: Pass | None) -> Iterator[None]:
    before = shared.running, collectives.before_start
    shared.running, collectives.before_start = running, running.before_collective if running else None
    try:
        yield
    finally:
        shared.running, collectives.before_start = before
