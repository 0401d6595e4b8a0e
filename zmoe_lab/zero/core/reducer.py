"""Sum gradients over the ranks, a bucket at a time.

A gradient is added to its bucket. A full bucket is flushed, which starts its collective. Then the reducer
waits for that, and the bucket receives the sum. With `overlap_comm` it puts the wait off, so that backward
goes on while the bucket travels.

Ranks match collectives by their order. So all ranks have the same queues of buckets, and a bucket is never
flushed before those ahead of it in its queue.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

from zmoe_lab.comm import collectives
from zmoe_lab.device import Accelerator, Marker
from zmoe_lab.events import BucketFilled, BucketFlushed, Hooks
from zmoe_lab.zero.core.buckets import Bucket, BucketBuffer
from zmoe_lab.zero.core.shard import Shard
from zmoe_lab.zero.settings import Dtypes, ZeroSettings

Divisor = Callable[[int, int, int, bool], float]


def divisor(world_size: int, ep_size: int, accumulation_steps: int, is_expert: bool) -> float:
    """What a gradient is divided by, so that the sum is the mean over all micro-batches of all ranks.

    An expert's gradient is summed over only world_size / ep_size ranks, yet the divisor is the same: the
    all-to-all has already brought each of those ranks the tokens of ep_size ranks.
    """
    return world_size * accumulation_steps


class BackwardPlan(NamedTuple):
    """What is safe in one backward pass. Both flags are true unless the ranks' graphs could differ."""

    expected: set[Shard]  # the gradients that will come; a bucket that has these is full
    flush_when_full: bool
    may_wait: bool  # for a reduction, while backward is running


class Reduction(NamedTuple):
    """A bucket's collective, from its start until the reducer has waited for it."""

    buffer: BucketBuffer
    row: Tensor  # where this rank's part of the sum arrives
    pending: collectives.Pending


class Reducer:
    def __init__(
        self, settings: ZeroSettings, dtypes: Dtypes, accelerator: Accelerator, listeners: Hooks
    ) -> None:
        self.settings, self._dtypes = settings, dtypes
        self.accelerator, self._listeners = accelerator, listeners
        self.buckets: list[Bucket] = []  # planned in the first backward pass
        self.filling: dict[Bucket, BucketBuffer] = {}
        self._in_flight: deque[Reduction] = deque()
        self._unsent: list[deque[Bucket]] = []  # what this backward pass still has to flush, per queue
        self.arrived: set[Shard] = set()  # the gradients of this backward pass
        self.flushed: list[int] = []  # the buckets' numbers in this backward pass, in order
        self._last_offload: Marker | None = None

    def set_buckets(self, queues: list[list[Bucket]]) -> None:
        self._queues = queues
        self.buckets = sorted((bucket for queue in queues for bucket in queue), key=lambda b: b.number)
        self._bucket_of = {shard: bucket for bucket in self.buckets for shard in bucket.columns}
        for bucket in self.buckets:
            bucket.allocate(self.settings, self._dtypes, self.accelerator)

    def begin(self, plan: BackwardPlan, reduces: bool) -> None:
        """Start a backward pass. Unless it `reduces`, its gradients only add up in their buckets."""
        self._plan = plan
        self.missing = {bucket: plan.expected.intersection(bucket.columns) for bucket in self.buckets}
        self.arrived, self.flushed = set(), []
        self._unsent = [deque(queue) for queue in self._queues] if reduces else []

    def add(self, shard: Shard, grad: Tensor, divisor: float) -> None:
        """Put a gradient in its bucket, and flush the buckets that are full now."""
        bucket = self._bucket_of[shard]
        self._buffer_of(bucket).add(shard, grad, divisor)
        self.missing[bucket].discard(shard)
        self.arrived.add(shard)
        if self._listeners:
            self._listeners.emit(BucketFilled(bucket.number, bucket.kind, shard.name, shard.numel))
        if self._plan.flush_when_full:
            self.flush_in_order(lambda bucket: not self.missing[bucket])

    def flush_in_order(self, is_full: Callable[[Bucket], bool], reason: str | None = None) -> None:
        for queue in self._unsent:
            while queue and is_full(queue[0]):
                bucket = queue.popleft()
                self.flush(bucket, reason or ("full" if queue else "last bucket"))

    def flush(self, bucket: Bucket, reason: str) -> None:
        self._buffer_of(bucket).zero_unwritten(bucket.columns)
        if self._listeners:
            self._listeners.emit(self._describe(bucket, reason))
        self._in_flight.append(self._reduce(self.filling.pop(bucket)))
        self.flushed.append(bucket.number)
        bucket.was_sent = True

        # Each bucket in flight holds memory, so only a few may be. With no overlap, none may.
        allowed = 2 if self.settings.overlap_comm else 0
        while self._plan.may_wait and len(self._in_flight) > allowed:
            self._wait(self._in_flight.popleft())

    def _reduce(self, buffer: BucketBuffer) -> Reduction:
        """This is the one place where gradients are summed over the ranks."""
        bucket, matrix = buffer.bucket, buffer.matrix
        with self.accelerator.label(f"bucket {bucket.number}"):
            if not self.settings.sharding.optimizer_state:  # stage 0: every rank updates everything
                return Reduction(buffer, matrix[0], collectives.all_reduce(matrix[0], bucket.group))
            row = bucket.destination(matrix)
            return Reduction(buffer, row, collectives.reduce_scatter(row, matrix, bucket.group))

    def _wait(self, reduction: Reduction) -> None:
        reduction.pending.wait()
        self._last_offload = reduction.buffer.bucket.receive(reduction.row)

    def finish(self) -> None:
        """After backward, flush the buckets that are left and wait for all of them."""
        left = sorted((bucket for queue in self._unsent for bucket in queue), key=lambda b: b.number)
        self.flush_and_wait(left, "end of backward")
        self._unsent = []

    def flush_and_wait(self, buckets: Iterable[Bucket], reason: str) -> None:
        for bucket in buckets:
            self.flush(bucket, reason)
        while self._in_flight:
            self._wait(self._in_flight.popleft())

    def wait_for_offload(self) -> None:
        """Call before the host reads the sums. Copies end in order, so it waits only for the last one."""
        if self._last_offload is not None:
            self._last_offload.synchronize()
            self._last_offload = None

    def clear(self) -> None:
        """Start a new window. Nothing is zeroed: the first gradient to arrive overwrites the old one."""
        for bucket in self.buckets:
            bucket.was_sent = bucket.holds_sum = False
        self.filling, self._unsent = {}, []
        self._in_flight.clear()

    def _buffer_of(self, bucket: Bucket) -> BucketBuffer:
        if bucket not in self.filling:
            self.filling[bucket] = bucket.new_buffer()
        return self.filling[bucket]

    # The rest answers the questions of other parts: the accessors, checkpoints and the tracer.

    @property
    def _has_sent(self) -> bool:
        return any(bucket.was_sent for bucket in self.buckets)

    @property
    def is_reduced(self) -> bool:
        """Whether every `shard.grad` is the sum of all backward passes of this window so far."""
        return self._has_sent and not (self.filling or self._in_flight or self._unsent)

    @property
    def is_empty(self) -> bool:
        return not (self._has_sent or self.filling)

    def unreduced(self, shard: Shard) -> Tensor | None:
        """This rank's own gradient, divided and padded, while stages 0 and 1 add micro-batches up."""
        if self._has_sent or not self.filling:
            return None
        buffer = self._buffer_of(self._bucket_of[shard])
        buffer.zero_unwritten([shard])
        return buffer.matrix[:, buffer.bucket.columns[shard]]

    def matrices(self) -> list[Tensor]:
        """Those being filled or in flight."""
        buffers = *self.filling.values(), *(reduction.buffer for reduction in self._in_flight)
        return [buffer.matrix for buffer in buffers]

    def _describe(self, bucket: Bucket, reason: str) -> BucketFlushed:
        return BucketFlushed(
            bucket=bucket.number,
            kind=bucket.kind,
            reason=reason,
            parameters=tuple(shard.name for shard in bucket.columns),
            numel=bucket.numel,
            capacity=self.settings.reduce_bucket_size,
            nbytes=self.filling[bucket].matrix.nbytes,
            op="reduce_scatter" if self.settings.sharding.optimizer_state else "all_reduce",
            group_ranks=bucket.group.ranks,
        )
