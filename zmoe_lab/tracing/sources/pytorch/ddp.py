"""DDP's buckets, as the events that our own engine would send.

DDP fills and reduces them in C++, where Python sees nothing. It does say what each bucket holds, and it sends
them in order, each as soon as it is complete. So the arrival of the gradients tells when each one leaves.
"""

from contextlib import ExitStack
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from zmoe_lab.device import Collective
from zmoe_lab.events import BucketFilled, BucketFlushed, CollectiveTimed
from zmoe_lab.tracing.probes.sampling import TracedShard
from zmoe_lab.tracing.recorder import Recorder

# Communication hooks that still take the mean, and the type in which each sends it.
_MEAN_HOOKS = {
    "": "",
    "allreduce_hook": "",
    "BuiltinCommHookType.ALLREDUCE": "",
    "BuiltinCommHookType.FP16_COMPRESS": "float16",
    "fp16_compress_hook": "float16",
    "bf16_compress_hook": "bfloat16",
}


@dataclass
class _DdpBucket:
    members: list[TracedShard]
    numel: int
    dtype: torch.dtype


class DdpWatcher:
    def __init__(self, ddp: DistributedDataParallel, recorder: Recorder) -> None:
        self.ddp, self._recorder = ddp, recorder
        self._by_param = {id(shard.param): shard for shard in recorder.source.shards}
        self._ranks = tuple(dist.get_process_group_ranks(ddp.process_group))
        self._buckets: list[_DdpBucket] = []
        self._bucket_of: dict[str, int] = {}
        self._rebuilt: bool | None = None
        self.reduces = False  # the next backward pass reduces, as one under `no_sync` does not
        self._label = ExitStack()
        recorder.source.undo.append(self._label.close)
        self._restart()

        info, hook = recorder.info, ddp._get_ddp_logging_data().get("comm_hook", "")
        info.source, info.overlap_comm = "ddp", True
        if len(self._ranks) != info.world_size:
            why = "DDP runs on some of the ranks only, so the model is also split in another way."
            info.lacks |= dict.fromkeys(("scaling", "batches", "updates"), why)
        elif hook not in _MEAN_HOOKS:
            info.lacks["scaling"] = f"DDP's communication hook {hook} may change the gradients on purpose."
        elif _MEAN_HOOKS[hook]:
            info.gradient_dtypes += f",{_MEAN_HOOKS[hook]}"
        # A hook in Python makes ordinary collective calls, and a virtual device reports even those from C++.
        self._hidden = not ddp._comm_hooks and info.clock != "modelled"

    def _restart(self) -> None:
        self._missing = [{shard.name for shard in bucket.members} for bucket in self._buckets]
        self._sent = 0
        self._in_flight: list[tuple[int, float]] = []

    def before_forward(self) -> None:
        """Call as the wrapped module starts. By then DDP has rebuilt its buckets, if it was going to."""
        if not torch.is_grad_enabled():
            return
        if self.ddp._join_config.enable:
            why = "Under DDP's `join`, a rank that has run out of data answers the others in C++, unseen."
            self._recorder.info.lacks.setdefault("collectives", why)
        self.reduces = self.ddp.require_backward_grad_sync
        if self.reduces and self._rebuilt != self.ddp._has_rebuilt_buckets:
            self._rebuilt = self.ddp._has_rebuilt_buckets
            with self._recorder.reading():
                # For a moment this takes as much memory as the gradients, so ask before activations exist.
                described = self.ddp.reducer._get_zeros_like_grad_buckets()
            self._buckets = []
            for bucket in described:
                params = bucket.parameters()
                members = [self._by_param[id(param)] for param in params if id(param) in self._by_param]
                self._buckets.append(_DdpBucket(members, sum(map(Tensor.numel, params)), params[0].dtype))
            self._bucket_of = {
                one.name: n for n, bucket in enumerate(self._buckets) for one in bucket.members
            }
        self._restart()

    def on_gradient(self, shard: TracedShard) -> None:
        self._label.close()
        number = self._bucket_of.get(shard.name)
        if not self.reduces or number is None or shard.name not in self._missing[number]:
            return
        self._missing[number].remove(shard.name)
        self._recorder.on_event(BucketFilled(number, "dense", shard.name, shard.numel))
        while self._sent < len(self._buckets) and not self._missing[self._sent]:
            self._flush("full" if self._sent < len(self._buckets) - 1 else "last bucket")

    def after_backward(self) -> None:
        """Backward has waited for every bucket. That is the first moment at which their end is known."""
        if not self.reduces or self._missing == [{one.name for one in b.members} for b in self._buckets]:
            return
        while self._sent < len(self._buckets):  # those with a parameter that this rank did not use
            self._flush("end of backward")
        self._label.close()
        accelerator = self._recorder.source.accelerator
        for number, start_us in self._in_flight:
            accelerator.hooks.emit(CollectiveTimed(number, start_us, accelerator.now_us()))
        self.reduces = False

    def _flush(self, reason: str) -> None:
        number, accelerator = self._sent, self._recorder.source.accelerator
        bucket, self._sent = self._buckets[number], number + 1
        names, size = tuple(shard.name for shard in bucket.members), bucket.dtype.itemsize
        capacity, nbytes = self.ddp.bucket_bytes_cap // size, bucket.numel * size
        self._recorder.on_event(
            BucketFlushed(
                number, "dense", reason, names, bucket.numel, capacity, nbytes, "all_reduce", self._ranks
            )
        )
        self._label.close()
        self._label.enter_context(accelerator.label(f"bucket {number}"))
        if self._hidden:
            like = torch.empty(1, dtype=bucket.dtype, device=accelerator.device).expand(bucket.numel)
            call = Collective(
                "all_reduce", self.ddp.process_group, dist.ProcessGroup.allreduce, ([like],), {}
            )
            if (announced := call.announce(now_us := accelerator.now_us())) is not None:
                self._in_flight.append((announced, now_us))
            self._label.close()
