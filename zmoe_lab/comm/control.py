"""Small facts that the host already knows, traded over gloo so that no rank waits for its device."""

import json
import zlib
from array import array
from collections.abc import Sequence
from typing import Any

import torch

from zmoe_lab.comm import collectives, groups

_PLACE_BYTES = 112


class RankMismatchError(RuntimeError):
    """The ranks took different paths through code that they must run together."""


def exchange(values: Sequence[int]) -> list[list[int]]:
    """Every rank's `values`, which must be equally many on all ranks."""
    group = groups.everyone("control", on_host=True)
    with torch._C._DisableFuncTorch():  # inside `torch.func.jvp` a new tensor would have no memory to send
        matrix = torch.tensor(values, dtype=torch.int64, device="cpu").repeat(group.size, 1)
        collectives.all_gather(matrix, group).wait()
    return matrix.tolist()


def share(value: Any) -> list[Any]:
    """Every rank's `value`, of any size, as it comes back from JSON."""
    text = json.dumps(value).encode()
    words = -(-max(length for (length,) in exchange([len(text)])) // 8)
    rows = exchange(memoryview(text.ljust(8 * words)).cast("q"))
    return [json.loads(array("q", row).tobytes()) for row in rows]


def on_any_rank(flags: Sequence[bool]) -> list[bool]:
    return [any(column) for column in zip(*exchange(flags), strict=True)]


def fingerprint(value: object) -> int:
    """A hash that is the same in every process, unlike Python's."""
    return zlib.crc32(repr(value).encode())


def meet(place: str, value: int = 0, key: object = None) -> list[int]:
    """Check that all ranks are at `place`, and return each one's `value`.

    Every meeting sends a message of the same size on the same group. Ranks that went different ways
    therefore still hear each other and can say so, where their next collective would have hung.
    `key` is compared instead of `place` where ranks know the same spot by different names.
    """
    return [first for first, _ in meet_with_two(place, (value, 0), key)]


def meet_with_two(place: str, values: tuple[int, int], key: object = None) -> list[list[int]]:
    """`meet`, with room for two values."""
    text = place.encode(errors="backslashreplace")[:_PLACE_BYTES].ljust(_PLACE_BYTES)
    mine = [fingerprint(place if key is None else key), *values, *memoryview(text).cast("q")]
    messages = exchange(mine)
    if any(message[0] != mine[0] for message in messages):
        raise RankMismatchError(_describe(messages))
    return [message[1:3] for message in messages]


def _describe(messages: list[list[int]]) -> str:
    ranks_at: dict[tuple[int, ...], list[int]] = {}
    for rank, (key, _, _, *text) in enumerate(messages):
        ranks_at.setdefault((key, *text), []).append(rank)
    lines = ["The ranks are out of step:"]
    for (_, *text), ranks in ranks_at.items():
        place = torch.tensor(text, device="cpu").numpy().tobytes().decode(errors="ignore").rstrip()
        lines.append(f"  rank {', '.join(map(str, ranks))}: {place}")
    lines.append(
        "All ranks must build the same model and call the same MoE layers, and at ZeRO stage 3 the same "
        "modules, in the same order. A rank with no use for one can call it and ignore the result; "
        "for an MoE layer, add 0 * output.sum() to the loss."
    )
    return "\n".join(lines)
