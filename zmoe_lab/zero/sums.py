"""Where gradients live between backward and the optimizer step. This is what separates the stages.

Stages 0 and 1 keep every bucket's whole matrix, add micro-batches into it and reduce it once.
Stages 2 and 3 reduce each micro-batch, keep only this rank's row and free the matrix.
With offload that row then moves to the host.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from zmoe_lab.device import Accelerator, Marker
from zmoe_lab.zero.buckets import Bucket
from zmoe_lab.zero.scratch import scratch
from zmoe_lab.zero.settings import ZeroSettings


class GradientSums:
    def __init__(
        self,
        settings: ZeroSettings,
        accelerator: Accelerator,
        accumulates: bool,
        communication_dtype: torch.dtype | None,
        accumulation_dtype: torch.dtype | None,
    ) -> None:
        self._accelerator = accelerator
        self._keeps_matrices = settings.stage < 2
        self._on_host = settings.offload_optimizer and accelerator.device.type != "cpu"
        self._accumulates = accumulates
        self._communication_dtype, self._accumulation_dtype = communication_dtype, accumulation_dtype
        self._kept: dict[Bucket, Tensor] = {}
        self._last_copy: Marker | None = None
        self.tensors: list[Tensor] = []  # all that outlives a backward pass

    def allocate(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            # A 16-bit running sum would round once per micro-batch, and a shard is cheap to widen.
            widened = torch.promote_types(bucket.dtype, torch.float32) if self._accumulates else bucket.dtype
            dtype = self._accumulation_dtype or widened
            if self._keeps_matrices:
                dtype = self._accumulation_dtype or self._communication_dtype or bucket.dtype
                self._kept[bucket] = self._empty(bucket.rows, bucket.width, dtype=dtype)
            if self._on_host:
                bucket.reduced = self._accelerator.host_empty(bucket.width, dtype)
            elif self._keeps_matrices:
                bucket.reduced = self._kept[bucket][bucket.own_row]
            else:
                bucket.reduced = self._empty(bucket.width, dtype=dtype)
            for shard, columns in bucket.columns.items():
                shard.grad = bucket.reduced[columns]
        self.tensors = [*self._kept.values(), *(bucket.reduced for bucket in buckets)]

    def matrix_for(self, bucket: Bucket, first_trip: bool) -> Tensor:
        """Memory for a load. A kept matrix serves one trip per window, as it then holds the result."""
        if self._keeps_matrices and first_trip:
            return self._kept[bucket]
        dtype = self._communication_dtype or bucket.dtype
        if bucket.rows == 1 and self._lands_directly(bucket, dtype, first_trip):
            return bucket.reduced[None]  # a sole holder's load is already the sum
        return self._empty(bucket.rows, bucket.width, dtype=dtype)

    def destination(self, bucket: Bucket, matrix: Tensor, first_trip: bool) -> Tensor:
        """Where a reduction should write: straight into the sum if it can, else over its own row."""
        direct = self._lands_directly(bucket, matrix.dtype, first_trip)
        return bucket.reduced if direct else matrix[bucket.own_row]

    def _lands_directly(self, bucket: Bucket, dtype: torch.dtype, first_trip: bool) -> bool:
        return first_trip and not self._on_host and bucket.reduced.dtype == dtype

    def receive(self, bucket: Bucket, row: Tensor) -> None:
        """Add a finished reduction to the window's sum."""
        if self._on_host:
            self._receive_on_host(bucket, row.to(bucket.reduced.dtype))
        elif bucket.holds_sum:
            bucket.reduced.add_(row)
        elif row is not bucket.reduced:
            bucket.reduced.copy_(row)
        bucket.holds_sum = True

    def _receive_on_host(self, bucket: Bucket, row: Tensor) -> None:
        if bucket.holds_sum:
            # Adding on the host would make it wait for every bucket, so the sum visits the device.
            so_far = torch.empty_like(row)
            self._accelerator.copy_async(so_far, bucket.reduced).wait()
            row = so_far.add_(row)
        self._last_copy = self._accelerator.copy_async(bucket.reduced, row)

    def settle(self) -> None:
        """Make the sums safe to read. With offload the host waits here, once for all buckets."""
        if self._last_copy is not None:
            self._last_copy.synchronize()
            self._last_copy = None

    def _empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return scratch(shape, dtype, self._accelerator.device)
