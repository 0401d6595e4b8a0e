"""Put a parameter's chunks together again, on every rank of its data-parallel group."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from zmoe_lab.comm import Layout, collectives
from zmoe_lab.device import Accelerator
from zmoe_lab.zero.core.shard import Shard

# From this many elements on, a collective of its own is cheaper than copies into and out of a pack.
_LARGE = 1 << 17


class WeightGathers:
    """After an update, get the chunks that the other ranks have changed. Small parameters go in packs."""

    def __init__(self, max_numel: int, accelerator: Accelerator) -> None:
        self._max_numel, self._accelerator = max_numel, accelerator
        self._large: list[collectives.Pending] = []
        self._packs: deque[_Pack] = deque()

    def start(self, shards: Iterable[Shard]) -> None:
        small: dict[tuple[Layout, torch.dtype], list[Shard]] = {}
        sizes: Counter[object] = Counter()
        with self._accelerator.label("updated weights"):
            for shard in shards:
                if shard.num_chunks == 1:
                    continue
                if shard.numel >= min(_LARGE, self._max_numel):
                    self._large.append(collectives.all_gather(shard.unsharded, shard.group))
                    continue
                key = (shard.layout, shard.dtype)
                if sizes[key] + shard.numel > self._max_numel:
                    self._start_pack(small.pop(key), sizes.pop(key))
                small.setdefault(key, []).append(shard)
                sizes[key] += shard.numel
            for key, pack in small.items():
                self._start_pack(pack, sizes[key])

    def _start_pack(self, shards: list[Shard], numel: int) -> None:
        """A pack needs a buffer, and together those may hold only `max_numel` elements."""
        while self._packs and sum(pack.numel for pack in self._packs) + numel > self._max_numel:
            self._packs.popleft().unpack()
        self._packs.append(_Pack(shards, numel))

    def finish(self) -> None:
        while self._packs:
            self._packs.popleft().unpack()
        while self._large:
            self._large.pop(0).wait()


class _Pack:
    """The all-gather of several parameters' chunks, side by side in one matrix."""

    def __init__(self, shards: Sequence[Shard], numel: int) -> None:
        first, self._widths = shards[0], [shard.chunk_size for shard in shards]
        self._shards, self.numel = shards, numel
        self._matrix = first.unsharded.new_empty(first.num_chunks, sum(self._widths))
        torch.cat([shard.unsharded[shard.index] for shard in shards], out=self._matrix[first.index])
        self._pending = collectives.all_gather(self._matrix, first.group)

    def unpack(self) -> None:
        self._pending.wait()
        torch._foreach_copy_([s.unsharded for s in self._shards], self._matrix.split(self._widths, dim=1))


def gather_copy(shard: Shard, chunk: Tensor, accelerator: Accelerator) -> Tensor:
    """A new device tensor in the parameter's shape, from every rank's `chunk` of it."""
    matrix = torch.empty(shard.num_chunks, shard.chunk_size, dtype=chunk.dtype, device=accelerator.device)
    matrix[shard.index].copy_(chunk)
    if shard.num_chunks > 1:
        collectives.all_gather(matrix, shard.group).wait()
    return shard.unpadded(matrix)
