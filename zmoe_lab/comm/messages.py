"""The control group, and the message in which each host tells the others where it is.

Every message has the same size and goes over the same group. Ranks that went different ways therefore still
hear each other and can say so, where their next collective would have hung.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple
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
    replays: int = 0  # if the rank goes on without waiting for the replies, which tape it follows


class Replies(NamedTuple):
    """All ranks' messages. Each tuple has one entry for each rank."""

    values: list[tuple[int, ...]]
    extras: tuple[int, ...]
    replays: tuple[int, ...]
    mismatch: str  # where each rank is, if their keys differ


def group() -> groups.Group:
    """All ranks, on gloo. It is looked up once per job, because every backward pass needs it."""
    if dist.group.WORLD in _groups:
        return _groups[dist.group.WORLD]
    everyone = groups.everyone(CONTROL_GROUP, on_host=True)
    return _groups.setdefault(dist.group.WORLD, everyone) if dist.is_initialized() else everyone


def post_ints(values: Sequence[int]) -> Callable[[], list[list[int]]]:
    """Send `values` to all ranks. Calling the result waits for theirs."""
    everyone = group()
    with torch._C._DisableFuncTorch():  # inside `torch.func.jvp` a new tensor would have no memory to send
        matrix = torch.tensor(values, dtype=torch.int64, device="cpu").repeat(everyone.size, 1)
        pending = collectives.all_gather(matrix, everyone)

    def wait() -> list[list[int]]:
        with torch._C._DisableFuncTorch():
            pending.wait()
        return matrix.tolist()

    return wait


def post(message: Message) -> Callable[[], Replies]:
    """Send `message` to all ranks. Calling the result waits for theirs."""
    text = message.place.encode(errors="backslashreplace")[:_PLACE_BYTES].ljust(_PLACE_BYTES)
    first, second, *_ = *message.values, 0, 0
    header = message.key, message.extra, message.replays, first, second
    wait_for_rows = post_ints([*header, *memoryview(text).cast("q")])

    def wait() -> Replies:
        rows = wait_for_rows()
        keys, extras, replays, *values = zip(*(row[: len(header)] for row in rows), strict=True)
        mismatch = _describe(keys, [row[len(header) :] for row in rows]) if len(set(keys)) > 1 else ""
        return Replies(values[: len(message.values)], extras, replays, mismatch)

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
