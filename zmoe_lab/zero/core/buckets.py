"""Buckets: many gradients packed for one collective.

A bucket's buffer is a matrix. Each gradient takes a block of columns, with one chunk in each row. So row r
is exactly what rank r of the group owns, and a reduce-scatter delivers it:

               | fc2.weight | fc2.bias | fc1.weight |
    to rank 0  |  chunk 0   | chunk 0  |  chunk 0   |
    to rank 1  |  chunk 1   | chunk 1  |  chunk 1   |

The result is `reduced`: this rank's row, summed over all ranks and micro-batches. The optimizer reads that.

Stages 0 and 1 keep the matrix, add a window's micro-batches into it, and reduce it once.
Stages 2 and 3 reduce it after each micro-batch, add this rank's row to `reduced`, and free the matrix.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from zmoe_lab.device import Accelerator, Marker
from zmoe_lab.device.scratch import scratch
from zmoe_lab.zero.core.shard import Shard
from zmoe_lab.zero.settings import Dtypes, ZeroSettings

BucketRule = Callable[[int, int, int], bool]


def bucket_rule(filled: int, incoming: int, capacity: int) -> bool:
    """Whether a bucket that holds `filled` elements is too full for a gradient of `incoming` elements."""
    return filled + incoming > capacity


def plan_buckets(shards: Iterable[Shard], capacity: int, rule: BucketRule) -> list[list["Bucket"]]:
    """Pack `shards`, in order, into one queue of buckets for each data-parallel group and dtype.

    Dense and expert gradients never share a bucket, because different ranks take part in their sums.
    """
    queues: dict[object, list[Bucket]] = {}
    count = 0
    for shard in shards:
        queue = queues.setdefault((shard.layout, shard.dtype), [])
        if not queue or rule(queue[-1].numel, shard.numel, capacity):
            queue.append(Bucket(count, shard))
            count += 1
        queue[-1].append(shard)
    return list(queues.values())


class BucketBuffer:
    """The matrix that one reduction of a bucket sends."""

    def __init__(self, bucket: "Bucket", matrix: Tensor) -> None:
        self.bucket, self.matrix = bucket, matrix
        # The matrix is not zeroed first, so the first write to each block must overwrite it.
        self.written: set[Shard] = set()

    def add(self, shard: Shard, grad: Tensor, divisor: float) -> None:
        """Copy a gradient in. This is the one place where it is divided."""
        block = self.matrix[:, self.bucket.columns[shard]]
        grad = shard.padded(grad.to_dense() if grad.is_sparse else grad)
        grad = grad.to(torch.promote_types(grad.dtype, block.dtype))
        if shard in self.written:
            block.add_(grad, alpha=1 / divisor)  # stages 0 and 1 sum over the micro-batches here
        else:
            torch.mul(grad, 1 / divisor, out=block)
            self.written.add(shard)

    def zero_unwritten(self, shards: Iterable[Shard]) -> None:
        """A parameter that this rank did not use contributes zeros."""
        for shard in shards:
            if shard not in self.written:
                self.matrix[:, self.bucket.columns[shard]].zero_()
                self.written.add(shard)


class Bucket:
    """Which gradients are reduced together, and where this rank keeps its part of their sum."""

    def __init__(self, number: int, first: Shard) -> None:
        self.number, self.kind, self.dtype, self.group = number, first.kind, first.dtype, first.bucket_group
        self.rows, self.own_row = first.num_chunks, first.index
        self.columns: dict[Shard, slice] = {}
        self.width = self.numel = 0
        self.was_sent = False  # a reduction has started in this accumulation window
        self.holds_sum = False  # one has also ended, so the next must be added to `reduced`

    def append(self, shard: Shard) -> None:
        self.columns[shard] = slice(self.width, self.width + shard.chunk_size)
        self.width += shard.chunk_size
        self.numel += shard.numel

    def allocate(self, settings: ZeroSettings, dtypes: Dtypes, accelerator: Accelerator) -> None:
        """Make `reduced` and, at stages 0 and 1, `kept_matrix`. Every later window reuses them."""
        self._accelerator, device = accelerator, accelerator.device
        self._on_host = settings.offload_optimizer and device.type != "cpu"
        self._sent_dtype = dtypes.communication or self.dtype
        self.kept_matrix = None
        if settings.sharding.gradients:  # stages 2 and 3
            # A 16-bit running sum would round once per micro-batch, and one row is cheap to keep in fp32.
            dtype = dtypes.accumulation or (torch.float32 if dtypes.accumulates else self.dtype)
        else:
            dtype = dtypes.accumulation or self._sent_dtype
            self.kept_matrix = scratch((self.rows, self.width), dtype, device)

        if self._on_host:  # offload: the optimizer runs on the host, so its gradients go there
            self.reduced = accelerator.host_empty(self.width, dtype)
        elif self.kept_matrix is not None:  # stages 0 and 1 reduce in place
            self.reduced = self.kept_matrix[self.own_row]
        else:
            self.reduced = scratch((self.width,), dtype, device)
        for shard, columns in self.columns.items():
            shard.grad = self.reduced[columns]  # a view, through which the sum reaches the optimizer

    def new_buffer(self) -> BucketBuffer:
        """Memory for the next reduction's gradients."""
        # Once the kept matrix has been sent it holds the sum. So a second reduction in the same window, as
        # for a gradient that a reentrant activation checkpoint delivers late, needs other memory.
        if self.kept_matrix is not None and not self.was_sent:
            return BucketBuffer(self, self.kept_matrix)
        if self.rows == 1 and self._can_overwrite(self._sent_dtype):  # a group of one has nothing to add
            return BucketBuffer(self, self.reduced[None])
        return BucketBuffer(
            self, scratch((self.rows, self.width), self._sent_dtype, self._accelerator.device)
        )

    def destination(self, matrix: Tensor) -> Tensor:
        """Where a reduce-scatter should write: straight into `reduced` if it can, else over the own row."""
        return self.reduced if self._can_overwrite(matrix.dtype) else matrix[self.own_row]

    def _can_overwrite(self, dtype: torch.dtype) -> bool:
        """Whether the device may write a sum of this dtype into `reduced`, which saves a copy."""
        return not self.was_sent and not self._on_host and self.reduced.dtype == dtype

    def receive(self, row: Tensor) -> Marker | None:
        """Add a finished reduction to the window's sum.

        With offload it returns a marker for the end of the copy to the host. A marker's `wait` holds back the
        device, and its `synchronize` the host.
        """
        adds, self.holds_sum = self.holds_sum, True
        if self._on_host:
            row = row.to(self.reduced.dtype)
            if adds:  # on the device, because the host would have to wait for every bucket to add them
                so_far = torch.empty_like(row)
                self._accelerator.copy_async(so_far, self.reduced).wait()
                row = so_far.add_(row)
            return self._accelerator.copy_async(self.reduced, row)
        if adds:
            self.reduced.add_(row)  # stages 2 and 3 sum over the micro-batches here
        elif row is not self.reduced:
            self.reduced.copy_(row)
        return None
