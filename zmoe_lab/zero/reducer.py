"""Sum gradients over the ranks while backward is still running.

Two rules keep ranks in step even when their graphs differ:

1. Buckets are planned once, alike on all ranks, and each queue leaves strictly in its order.
2. During backward a rank waits for a bucket only if it knows that its peers will send theirs without
   needing anything from it first. A peer might be waiting for this rank in an all-to-all.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from torch import Tensor

from zmoe_lab.comm import collectives, control
from zmoe_lab.device import Accelerator
from zmoe_lab.events import BucketFilled, BucketFlushed, Hooks
from zmoe_lab.zero.buckets import Bucket, Load
from zmoe_lab.zero.settings import ZeroSettings
from zmoe_lab.zero.shard import Shard
from zmoe_lab.zero.sums import GradientSums

Divisor = Callable[[int, int, int, bool], float]


def divisor(world_size: int, ep_size: int, accumulation_steps: int, is_expert: bool) -> float:
    """What a gradient is divided by, so that the sum is the mean over all micro-batches of all ranks.

    An expert's is summed over only world_size / ep_size holders, yet the divisor is the same: the
    all-to-all has already brought each holder the tokens of ep_size ranks.
    """
    return world_size * accumulation_steps


@dataclass
class InFlight:
    load: Load
    row: Tensor  # where this rank's part of the sum arrives
    pending: collectives.Pending


class Reducer:
    def __init__(
        self, settings: ZeroSettings, sums: GradientSums, accelerator: Accelerator, hooks: Hooks
    ) -> None:
        self._settings, self._accelerator, self._hooks = settings, accelerator, hooks
        self.sums = sums
        self.queues: list[list[Bucket]] = []
        self.buckets: list[Bucket] = []
        self._bucket_of: dict[Shard, Bucket] = {}
        self._loads: dict[Bucket, Load] = {}  # being filled
        self._sent: set[Bucket] = set()  # in this accumulation window
        self._in_flight: deque[InFlight] = deque()
        self._unsent: list[deque[Bucket]] = []  # what this backward pass still has to send, per queue
        self._awaited: dict[Bucket, set[Shard]] = {}
        self._arrived: set[Shard] = set()
        self._may_wait = self._sends_when_full = False

    def adopt(self, queues: list[list[Bucket]]) -> None:
        self.queues = queues
        self.buckets = sorted((bucket for queue in queues for bucket in queue), key=lambda b: b.number)
        self._bucket_of = {shard: bucket for bucket in self.buckets for shard in bucket.columns}
        self.sums.allocate(self.buckets)

    def begin(self, visible: Collection[Shard], sends: bool, alike: bool, hidden: bool) -> None:
        """Start a backward pass whose graph shows the gradients of `visible`.

        `alike` says that all ranks' graphs match as far as they can be seen; `hidden`, that part cannot be.
        """
        self._may_wait = alike
        if alike:
            self._sends_when_full = not hidden  # otherwise `send_agreed` decides
        else:  # NCCL can deadlock if ranks launch on several groups in different orders
            self._sends_when_full = self._accelerator.backend != "nccl"
        # What a hidden part will bring is a guess. A gradient that proves it wrong travels late.
        expected = {*visible, *((self._arrived or self._bucket_of) if hidden else ())}
        self._awaited = {bucket: expected.intersection(bucket.columns) for bucket in self.buckets}
        self._unsent = [deque(queue) for queue in self.queues] if sends else []
        self._arrived = set()

    def fill(self, shard: Shard, grad: Tensor, divisor: float) -> None:
        """Put a gradient in its bucket, and send every bucket whose turn has come."""
        bucket = self._bucket_of[shard]
        self._load_of(bucket).add(shard, grad, divisor)
        self._awaited[bucket].discard(shard)
        self._arrived.add(shard)
        if self._hooks:
            self._hooks.emit(BucketFilled(bucket.number, bucket.kind, shard.name, shard.numel))
        if self._sends_when_full:
            self._send_in_order(lambda bucket: not self._awaited[bucket])

    def send_agreed(self) -> None:
        """Send the buckets that are full on all ranks, at a point that every rank passes."""
        unready = control.on_any_rank([bool(self._awaited[bucket]) for bucket in self.buckets])
        self._send_in_order(lambda bucket: not unready[bucket.number])

    def _send_in_order(self, is_ready: Callable[[Bucket], bool]) -> None:
        for queue in self._unsent:
            while queue and is_ready(queue[0]):
                bucket = queue.popleft()
                self.flush(bucket, "last bucket" if bucket.is_last else "full")

    def flush(self, bucket: Bucket, reason: str) -> None:
        load = self._load_of(bucket)
        load.seal()
        if self._hooks:
            self._hooks.emit(self._describe(load, reason))
        self._in_flight.append(self._send(self._loads.pop(bucket)))
        self._sent.add(bucket)

        # Each bucket in flight holds memory, so only a few may be. With no overlap, none may.
        allowed = 2 if self._settings.overlap_comm else 0
        while self._may_wait and len(self._in_flight) > allowed:
            self._land(self._in_flight.popleft())

    def _send(self, load: Load) -> InFlight:
        bucket, matrix = load.bucket, load.matrix
        with self._accelerator.label(f"bucket {bucket.number}"):
            if self._settings.stage == 0:
                return InFlight(load, matrix[0], collectives.all_reduce(matrix[0], bucket.group))
            row = self.sums.destination(bucket, matrix, first_trip=bucket not in self._sent)
            return InFlight(load, row, collectives.reduce_scatter(row, matrix, bucket.group))

    def _land(self, flight: InFlight) -> None:
        flight.pending.wait()
        self.sums.receive(flight.load.bucket, flight.row)

    def finish(self) -> None:
        """End a backward pass. Once all is sent, no peer needs anything more and waiting is safe."""
        if not self._unsent:
            return
        for bucket in sorted((b for queue in self._unsent for b in queue), key=lambda b: b.number):
            self.flush(bucket, "end of backward")
        self._unsent = []
        self._land_all()

        # A reentrant checkpoint can produce a second gradient for a parameter whose bucket has left.
        (late,) = control.gather_at("finishes backward", len(self._loads))
        if any(late):
            self._send_late(control.on_any_rank([bucket in self._loads for bucket in self.buckets]))

    def _send_late(self, flags: Sequence[bool]) -> None:
        for bucket, flag in zip(self.buckets, flags, strict=True):
            if flag:
                self.flush(bucket, "late gradient")
        self._land_all()

    def _land_all(self) -> None:
        while self._in_flight:
            self._land(self._in_flight.popleft())

    @property
    def is_reduced(self) -> bool:
        """Whether every `shard.grad` is the sum of all backward passes of this window so far."""
        return bool(self._sent) and not (self._loads or self._in_flight or self._unsent)

    def unsent(self, shard: Shard) -> Tensor | None:
        """This rank's own, divided gradient as [pieces, chunk], while stages 0 and 1 add micro-batches up."""
        if self._sent or not self._loads:
            return None
        load = self._load_of(self._bucket_of[shard])
        block = load.matrix[:, load.bucket.columns[shard]]
        if shard not in load.written:
            load.written.add(shard)
            block.zero_()
        return block

    @property
    def is_empty(self) -> bool:
        return not (self._sent or self._loads)

    def clear(self) -> None:
        """Start a new window. Nothing is zeroed: the first gradient to arrive overwrites the old one."""
        for bucket in self.buckets:
            bucket.holds_sum = False
        self._loads, self._sent, self._unsent = {}, set(), []
        self._in_flight.clear()

    def matrices(self) -> list[Tensor]:
        """Those being filled or in flight."""
        return [load.matrix for load in (*self._loads.values(), *(f.load for f in self._in_flight))]

    def _load_of(self, bucket: Bucket) -> Load:
        if bucket not in self._loads:
            self._loads[bucket] = Load(bucket, self.sums.matrix_for(bucket, bucket not in self._sent))
        return self._loads[bucket]

    def _describe(self, load: Load, reason: str) -> BucketFlushed:
        bucket = load.bucket
        return BucketFlushed(
            bucket=bucket.number,
            kind=bucket.kind,
            reason=reason,
            parameters=tuple(shard.name for shard in bucket.columns),
            numel=bucket.numel,
            capacity=self._settings.reduce_bucket_size,
            nbytes=load.matrix.nbytes,
            op="reduce_scatter" if self._settings.stage else "all_reduce",
            group_ranks=bucket.group.ranks,
        )
