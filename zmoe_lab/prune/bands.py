"""Give each rank complete tiles to score, although a tile may be split between two ranks' chunks.

A band is the shortest stretch of the flat weight that splits no tile. For scoring, each boundary between
two ranks moves forward to the next edge of a band:

    chunks   | rank 0      | rank 1      | rank 2      |
    bands    |    |    |    |    |    |    |    |    |
    scored   | rank 0       | rank 1       | rank 2  |

Only the elements between an old boundary and a new one are sent.
"""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from zmoe_lab.comm import collectives
from zmoe_lab.zero.core.shard import Shard


def to_bands(shard: Shard, band: int, own: Tensor) -> Tensor:
    """From this rank's unpadded chunk to the whole bands that start in it."""
    return _recut(shard, own, _cuts(shard, 1), _cuts(shard, band))


def from_bands(shard: Shard, band: int, bands: Tensor) -> Tensor:
    return _recut(shard, bands, _cuts(shard, band), _cuts(shard, 1))


def _cuts(shard: Shard, multiple: int) -> list[int]:
    return [
        min(-(-index * shard.chunk_size // multiple) * multiple, shard.numel)
        for index in range(shard.num_chunks + 1)
    ]


def _recut(shard: Shard, values: Tensor, old: list[int], new: list[int]) -> Tensor:
    if old == new:
        return values
    send, receive = _overlaps(old, shard.index, new), _overlaps(new, shard.index, old)
    result = shard.unsharded.new_empty(sum(receive), dtype=values.dtype)  # collectives run on the device
    collectives.all_to_all(result, values.to(result.device), receive, send, shard.group).wait()
    return result.to(values.device)


def _overlaps(cuts: Sequence[int], index: int, others: Sequence[int]) -> list[int]:
    return [max(min(stop, cuts[index + 1]) - max(start, cuts[index]), 0) for start, stop in pairwise(others)]
