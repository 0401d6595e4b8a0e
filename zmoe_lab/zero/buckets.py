"""Buckets: many gradients packed for one collective.

A bucket is a matrix with a row per chunk. Each gradient takes a block of columns, so row r is exactly
what holder r owns, and a reduce-scatter delivers it:

                 | fc2.weight | fc2.bias | fc1.weight |
    to holder 0  |  chunk 0   | chunk 0  |  chunk 0   |
    to holder 1  |  chunk 1   | chunk 1  |  chunk 1   |
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from zmoe_lab.zero.shard import Shard

BucketRule = Callable[[int, int, int], bool]


def bucket_rule(filled: int, incoming: int, capacity: int) -> bool:
    """Must a bucket that holds `filled` elements leave without the next gradient, of `incoming` elements?"""
    return filled + incoming > capacity


class Bucket:
    """Which parameters travel together, and where this rank keeps its part of their sum."""

    def __init__(self, number: int, first: Shard) -> None:
        self.number, self.kind, self.dtype = number, first.kind, first.dtype
        self.group = first.layout.dp_group("buckets")
        self.rows, self.own_row = first.pieces, first.index
        self.columns: dict[Shard, slice] = {}
        self.width = self.numel = 0
        self.is_last = True  # of its queue, so it leaves however little it holds
        self.reduced = torch.empty(0)  # [width]: the reducer gives it memory
        self.holds_sum = False  # whether `reduced` belongs to the present accumulation window

    def admit(self, shard: Shard) -> None:
        self.columns[shard] = slice(self.width, self.width + shard.chunk)
        self.width += shard.chunk
        self.numel += shard.numel


def plan_buckets(shards: Iterable[Shard], capacity: int, rule: BucketRule) -> list[list[Bucket]]:
    """Pack `shards`, in order, into one queue of buckets per group of holders and type.

    Dense and expert gradients never share a bucket, because different ranks take part in their sums.
    """
    queues: dict[object, list[Bucket]] = {}
    count = 0
    for shard in shards:
        queue = queues.setdefault((shard.layout, shard.dtype), [])
        if not queue or rule(queue[-1].numel, shard.numel, capacity):
            if queue:
                queue[-1].is_last = False
            queue.append(Bucket(count, shard))
            count += 1
        queue[-1].admit(shard)
    return list(queues.values())


class Load:
    """The gradients that one trip of a bucket carries."""

    def __init__(self, bucket: Bucket, matrix: Tensor) -> None:
        self.bucket, self.matrix = bucket, matrix
        self.written: set[Shard] = set()  # the other blocks hold leftovers, which saves zeroing them first

    def add(self, shard: Shard, grad: Tensor, divisor: float) -> None:
        """Copy a gradient in. This is the one place where it is divided."""
        block = self.matrix[:, self.bucket.columns[shard]]
        grad = shard.padded(grad.to_dense() if grad.is_sparse else grad)
        grad = grad.to(torch.promote_types(grad.dtype, block.dtype))
        if shard in self.written:
            block.add_(grad, alpha=1 / divisor)
        else:
            torch.mul(grad, 1 / divisor, out=block)
            self.written.add(shard)

    def seal(self) -> None:
        """A parameter that this rank did not use contributes zeros."""
        for shard, columns in self.bucket.columns.items():
            if shard not in self.written:
                self.matrix[:, columns].zero_()
