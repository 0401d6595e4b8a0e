"""Put a parameter's chunks together again, on every rank of its data-parallel group."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from zmoe_lab.comm import collectives
from zmoe_lab.device import Accelerator
from zmoe_lab.zero.core.shard import Shard

# From this many elements on, a collective of its own is cheaper than copies into and out of a batch.
_LARGE = 1 << 17


def all_gather_weights(shards: Iterable[Shard], max_numel: int, accelerator: Accelerator) -> None:
    """After an update, get the chunks that the other ranks have changed. Small parameters go in batches."""
    batches: dict[object, list[Shard]] = {}
    sizes: dict[object, int] = {}
    pending = []
    with accelerator.label("updated weights"):
        for shard in shards:
            if shard.num_chunks == 1:
                continue
            if shard.numel >= min(_LARGE, max_numel):
                pending.append(collectives.all_gather(shard.unsharded, shard.group))
                continue
            key = (shard.layout, shard.dtype)
            if sizes.get(key, 0) + shard.numel > max_numel:
                _gather_batch(batches.pop(key))
                del sizes[key]
            batches.setdefault(key, []).append(shard)
            sizes[key] = sizes.get(key, 0) + shard.numel
        for batch in batches.values():
            _gather_batch(batch)
    for gather in pending:
        gather.wait()


def _gather_batch(batch: Sequence[Shard]) -> None:
    first, widths = batch[0], [shard.chunk_size for shard in batch]
    matrix = first.unsharded.new_empty(first.num_chunks, sum(widths))
    torch.cat([shard.unsharded[shard.index] for shard in batch], out=matrix[first.index])
    collectives.all_gather(matrix, first.group).wait()
    torch._foreach_copy_([shard.unsharded for shard in batch], matrix.split(widths, dim=1))


def gather_copy(shard: Shard, chunk: Tensor, accelerator: Accelerator) -> Tensor:
    """A new device tensor in the parameter's shape, from every rank's `chunk` of it."""
    matrix = torch.empty(shard.num_chunks, shard.chunk_size, dtype=chunk.dtype, device=accelerator.device)
    matrix[shard.index].copy_(chunk)
    if shard.num_chunks > 1:
        collectives.all_gather(matrix, shard.group).wait()
    return shard.unpadded(matrix)
