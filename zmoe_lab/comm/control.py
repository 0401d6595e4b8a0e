"""Messages between the ranks' hosts, such as token counts. They go over gloo, so none waits for a device.

Before a collective that depends on the user's control flow, each host says where it is. Every such message
has the same size and goes over the same group. Ranks that went different ways therefore still hear each other
and can say so, where the collective would have hung. `replay.py` spares a steady loop most of the messages.
"""

import json
import zlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from zmoe_lab.comm import collectives, groups
from zmoe_lab.events import CONTROL_GROUP

_PLACE_BYTES = 216
_groups: WeakKeyDictionary[object, groups.Group] = WeakKeyDictionary()  # by the job's world group


class RankMismatchError(RuntimeError):
    """The ranks took different paths through code that they must run together."""


class Message(NamedTuple):
    place: str  # what this rank is doing, in words
    key: int  # a hash of that, which must be the same on all ranks
    values: tuple[int, ...] = ()  # up to two numbers that the others need
    extra: int = 0  # a hash that rides along, to save a message of its own
    replays: int = 0  # if the rank goes on without waiting for the replies, which record it follows


class Replies(NamedTuple):
    """All ranks' messages. Each tuple has one entry for each rank."""

    values: list[tuple[int, ...]]
    extras: tuple[int, ...]
    replays: tuple[int, ...]


@dataclass
class Channel:
    """What `replay.py` needs of the control group. All engines of a process share it."""

    intercept: Callable[[Message], Replies] | None = None  # answers in place of the other ranks
    on_mismatch: Callable[[Message, Replies], None] | None = None  # for the next message only
    before_next_message: Callable[[], None] | None = None
    mismatches: int = 0  # so far


channel = Channel()


def group() -> groups.Group:
    """All ranks, on gloo. It is looked up once per job, because every backward pass needs it."""
    if dist.group.WORLD in _groups:
        return _groups[dist.group.WORLD]
    everyone = groups.everyone(CONTROL_GROUP, on_host=True)
    return _groups.setdefault(dist.group.WORLD, everyone) if dist.is_initialized() else everyone


def all_gather_ints(values: Sequence[int]) -> list[list[int]]:
    """Every rank's `values`, which must be equally many on all ranks."""
    return _post_ints(values)()


def all_gather_json(value: Any) -> list[Any]:
    """Every rank's `value`, of any size, as it comes back from JSON."""
    text = json.dumps(value).encode()
    words = -(-max(length for (length,) in all_gather_ints([len(text)])) // 8)
    rows = all_gather_ints(memoryview(text.ljust(8 * words)).cast("q"))
    return [json.loads(array("q", row).tobytes()) for row in rows]


def on_any_rank(flags: Sequence[bool]) -> list[bool]:
    """For each flag, whether at least one rank has set it."""
    return [any(column) for column in zip(*all_gather_ints(flags), strict=True)]


def fingerprint(value: object) -> int:
    """A hash that is the same in every process, unlike Python's."""
    return zlib.crc32(repr(value).encode())


def assert_ranks_agree(place: str, key: object = None) -> None:
    """Raise on all ranks unless they are all at `place`, which says what the caller is doing.

    If the ranks have different names for the same place, they compare `key` instead.
    """
    gather_at(place, key=key)


def gather_at(place: str, *values: int, key: object = None) -> list[tuple[int, ...]]:
    """`assert_ranks_agree`, and in the same message all ranks' copies of up to two `values`."""
    message = Message(place, fingerprint(place if key is None else key), values)
    return (channel.intercept or send)(message).values


def send(message: Message) -> Replies:
    """Exchange `message` with all ranks, and wait. It raises if they are at different places."""
    return post(message)()


def post(message: Message) -> Callable[[], Replies]:
    """The first half of `send`. Calling the result is the second."""
    text = message.place.encode(errors="backslashreplace")[:_PLACE_BYTES].ljust(_PLACE_BYTES)
    first, second, *_ = *message.values, 0, 0
    header = message.key, message.extra, message.replays, first, second
    wait_for_rows = _post_ints([*header, *memoryview(text).cast("q")])
    on_mismatch, channel.on_mismatch = channel.on_mismatch, None

    def wait() -> Replies:
        rows = wait_for_rows()
        keys, extras, replays, *values = zip(*(row[: len(header)] for row in rows), strict=True)
        replies = Replies(values[: len(message.values)], extras, replays)
        if len(set(keys)) > 1:
            channel.mismatches += 1
            if on_mismatch is not None:
                on_mismatch(message, replies)
            raise RankMismatchError(_describe(keys, [row[len(header) :] for row in rows]))
        return replies

    return wait


def _post_ints(values: Sequence[int]) -> Callable[[], list[list[int]]]:
    """Send `values` to all ranks. Calling the result waits for theirs."""
    everyone, due, channel.before_next_message = group(), channel.before_next_message, None
    if due is not None:
        due()
    with torch._C._DisableFuncTorch():  # inside `torch.func.jvp` a new tensor would have no memory to send
        matrix = torch.tensor(values, dtype=torch.int64, device="cpu").repeat(everyone.size, 1)
        pending = collectives.all_gather(matrix, everyone)

    def wait() -> list[list[int]]:
        with torch._C._DisableFuncTorch():
            pending.wait()
        return matrix.tolist()

    return wait


def _describe(keys: Sequence[int], texts: list[list[int]]) -> str:
    ranks_at: dict[tuple[int, str], list[int]] = {}
    for rank, (key, text) in enumerate(zip(keys, texts, strict=True)):
        place = array("q", text).tobytes().decode(errors="ignore").rstrip()
        ranks_at.setdefault((key, place), []).append(rank)
    lines = ["The ranks are out of step:"]
    lines += [f"  rank {', '.join(map(str, ranks))}: {place}" for (_, place), ranks in ranks_at.items()]
    lines.append(
        "All ranks must build the same model and call the same MoE layers, and at ZeRO stage 3 the same "
        "modules, in the same order. A rank with no use for one can call it and ignore the result; "
        "for an MoE layer, add 0 * output.sum() to the loss."
    )
    return "\n".join(lines)
