"""What the ranks' hosts ask each other, such as token counts. It goes over gloo, so none waits for a device.

Each question makes a host wait for all the others. `replay.py` spares them that in a steady training loop.
"""

import json
import zlib
from array import array
from collections.abc import Sequence
from typing import Any

from zmoe_lab.comm import replay
from zmoe_lab.comm.messages import Message, RankMismatchError, group, post_ints

__all__ = [
    "RankMismatchError", "all_gather_ints", "all_gather_json", "assert_ranks_agree", "fingerprint",
    "gather_at", "group", "on_any_rank",
]  # fmt: skip


def all_gather_ints(values: Sequence[int]) -> list[list[int]]:
    """Every rank's `values`, which must be equally many on all ranks."""
    return post_ints(values)()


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
    return replay.replies_to(Message(place, fingerprint(place if key is None else key), values)).values
