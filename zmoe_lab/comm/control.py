"""Messages between the ranks' hosts, such as token counts. They go over gloo, so none waits for a device."""

import json
import zlib
from array import array
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from zmoe_lab.comm import collectives, groups
from zmoe_lab.events import CONTROL_GROUP

_PLACE_BYTES = 112
_groups: WeakKeyDictionary[object, groups.Group] = WeakKeyDictionary()  # by the job's world group


class RankMismatchError(RuntimeError):
    """The ranks took different paths through code that they must run together."""


def group() -> groups.Group:
    """All ranks, on gloo. It is looked up once per job, because every backward pass needs it."""
    if dist.group.WORLD in _groups:
        return _groups[dist.group.WORLD]
    everyone = groups.everyone(CONTROL_GROUP, on_host=True)
    return _groups.setdefault(dist.group.WORLD, everyone) if dist.is_initialized() else everyone


def all_gather_ints(values: Sequence[int]) -> list[list[int]]:
    """Every rank's `values`, which must be equally many on all ranks."""
    everyone = group()
    with torch._C._DisableFuncTorch():  # inside `torch.func.jvp` a new tensor would have no memory to send
        matrix = torch.tensor(values, dtype=torch.int64, device="cpu").repeat(everyone.size, 1)
        collectives.all_gather(matrix, everyone).wait()
    return matrix.tolist()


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

    Every such check sends a message of the same size on the same group. Ranks that went different ways
    therefore still hear each other and can say so, where their next collective would have hung.
    If the ranks have different names for the same place, they compare `key` instead.
    """
    gather_at(place, key=key)


def gather_at(place: str, *values: int, key: object = None) -> list[tuple[int, ...]]:
    """`assert_ranks_agree`, and in the same message all ranks' copies of up to two `values`."""
    text = place.encode(errors="backslashreplace")[:_PLACE_BYTES].ljust(_PLACE_BYTES)
    first, second, *_ = *values, 0, 0
    mine = [fingerprint(place if key is None else key), first, second, *memoryview(text).cast("q")]
    messages = all_gather_ints(mine)
    if any(message[0] != mine[0] for message in messages):
        raise RankMismatchError(_describe(messages))
    return list(zip(*messages, strict=True))[1 : 1 + len(values)]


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
