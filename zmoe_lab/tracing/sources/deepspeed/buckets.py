"""DeepSpeed's gradient buckets, as the events that our own engine would send."""

from collections.abc import Callable
from typing import Any

import torch

from zmoe_lab.events import BucketFilled, BucketFlushed, Kind
from zmoe_lab.tracing.probes.sampling import TracedShard
from zmoe_lab.tracing.recorder import Recorder
from zmoe_lab.tracing.sources.deepspeed.layout import shards_masters
from zmoe_lab.tracing.sources.patching import Patches

_FILL = "reduce_independent_p_g_buckets_and_remove_grads"
_FLUSHES = ("reduce_ipg_grads", "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads")


class BucketWatcher:
    """Keeps its own list of what has entered each bucket, since the releases store that in different ways."""

    def __init__(self, engine: Any, recorder: Recorder, patches: Patches) -> None:
        self._engine, self._recorder = engine, recorder
        self._shards = {id(shard.param): shard for shard in recorder.source.shards}
        self._waiting: dict[Any, list[TracedShard]] = {}  # the open buckets, by communication dtype
        self._filling = False
        self._number = 0
        self._entered = patches.guarded("buckets", self._on_entered)
        self._leaving = patches.guarded("buckets", self._on_leaving)
        self._packed = patches.guarded("buckets", self._on_packed)
        wrapper = engine.optimizer
        if any([patches.wrap(wrapper, name, self._around_flush) for name in _FLUSHES]):  # noqa: C419
            known = patches.wrap(wrapper, _FILL, self._around_fill)
        else:
            plain = not shards_masters(engine) or type(wrapper).__name__ == "BF16_Optimizer"
            known = plain and patches.wrap(engine, "allreduce_bucket", self._around_all_reduce)
        if not known:
            for table in ("buckets", "fills"):
                patches.lack(table, "the methods that fill and flush buckets have other names")

    def restart_numbers(self) -> None:
        self._number = 0

    def _around_fill(self, fill: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._filling = True
        try:
            result = fill(*args, **kwargs)  # flushes first if the gradient does not fit
        finally:
            self._filling = False
        self._entered(*args, **kwargs)
        return result

    def _around_flush(self, flush: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        label = f"bucket {self._number}"
        self._leaving(next((one for one in (*args, *kwargs.values()) if isinstance(one, torch.dtype)), None))
        with self._recorder.source.accelerator.label(label):
            return flush(*args, **kwargs)

    def _around_all_reduce(self, reduce: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        label = f"bucket {self._number}"
        self._packed(*args, **kwargs)
        with self._recorder.source.accelerator.label(label):
            return reduce(*args, **kwargs)

    def _on_entered(self, param: torch.Tensor, *_: object) -> None:
        if getattr(param, "ds_grad_is_ready", True):
            shard, wrapper = self._shards[id(param)], self._engine.optimizer
            dtype = wrapper.get_param_comm_dtype(param) if hasattr(wrapper, "get_param_comm_dtype") else None
            self._waiting.setdefault(dtype, []).append(shard)
            self._fill(shard)

    def _on_leaving(self, dtype: torch.dtype | None) -> None:
        wrapper, stage = self._engine.optimizer, self._engine.zero_optimization_stage()
        for key in [key for key in self._waiting if dtype is None or key in (dtype, None)]:
            members = self._waiting.pop(key)
            scatters = stage > 1 and wrapper.reduce_scatter
            if stage == 3 and scatters:  # it sorts them, so the order of arrival does not matter
                members.sort(key=lambda shard: shard.param.ds_id)  # type: ignore[attr-defined]
            reason = "full" if self._filling else "end of backward"
            op = "reduce_scatter" if scatters else "all_reduce"
            self._flush(members, reason, int(wrapper.reduce_bucket_size), op)

    def _on_packed(self, bucket: list[torch.Tensor], *_: object, **__: object) -> None:
        """Without ZeRO's hooks, all gradients are packed after backward, and are known by their address."""
        gradients = (
            (shard, getattr(shard.param, "_hp_grad", shard.param.grad)) for shard in self._shards.values()
        )
        at = {grad.data_ptr(): shard for shard, grad in gradients if grad is not None and not grad.is_sparse}
        flat = getattr(self._engine.optimizer, "fp32_groups_gradients_flat", ())
        members = []
        for tensor in bucket:
            if any(tensor.data_ptr() == one.data_ptr() and tensor.numel() == one.numel() for one in flat):
                end = tensor.data_ptr() + tensor.nbytes
                members += [shard for address, shard in at.items() if tensor.data_ptr() <= address < end]
            elif tensor.data_ptr() in at:
                members.append(at[tensor.data_ptr()])
        for shard in members:
            self._fill(shard)
        if members:
            self._flush(members, "end of backward", -1, "all_reduce")

    def _fill(self, shard: TracedShard) -> None:
        self._recorder.on_event(BucketFilled(self._number, _kind([shard]), shard.name, shard.numel))

    def _flush(self, members: list[TracedShard], reason: str, capacity: int, op: str) -> None:
        numel = sum(shard.numel for shard in members)
        nbytes = numel * (self._engine.communication_data_type or members[0].dtype).itemsize
        ranks = tuple(sorted({rank for shard in members for rank in shard.dp_ranks}))
        names = tuple(shard.name for shard in members)
        self._recorder.on_event(
            BucketFlushed(self._number, _kind(members), reason, names, numel, capacity, nbytes, op, ranks)
        )
        self._number += 1


def _kind(members: list[TracedShard]) -> Kind:
    """DeepSpeed mixes the two kinds in a bucket. One expert gradient changes how all of it is reduced."""
    return "expert" if any(shard.kind == "expert" for shard in members) else "dense"
