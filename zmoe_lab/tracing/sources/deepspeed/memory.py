"""The bytes of model state that a DeepSpeed engine holds."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from zmoe_lab.tracing.probes.sampling import TracedShard
from zmoe_lab.tracing.sources.deepspeed.layout import list_masters

_GRADIENTS = (
    "averaged_gradients",
    "all_grad_tensors",
    "grad_partitions_flat_buffer",
    "accumulated_grads_in_cpu",
    "fp32_groups_gradients_flat",
    "grads_in_partition",
)
_BUFFERS = ("ipg_buffer", "_DeepSpeedZeroOptimizer_Stage3__ipg_bucket_flat_buffer")


class MemoryCounter:
    """Counts each storage once. On the CPU, "host" is what offload would keep off a GPU."""

    def __init__(self, engine: Any, shards: list[TracedShard], optimizers: list[Optimizer]) -> None:
        self._wrapper = vars(engine.optimizer) if engine.optimizer is not None else {}
        self._params = [shard.param for shard in shards]
        self._masters = list_masters(shards)
        self._optimizers = optimizers
        self._offloads = bool(self._wrapper.get("cpu_offload") or self._wrapper.get("offload_optimizer"))
        self._offloads_params = bool(self._wrapper.get("offload_param"))

    def count(self) -> dict[str, dict[str, int]]:
        wrapper, seen = self._wrapper, set()
        held: dict[str, dict[str, int]] = {"device": {}}

        def add(kind: str, things: Iterable[Any], offloaded: bool = False) -> None:
            for thing in things:
                if isinstance(thing, dict | list):
                    add(kind, thing.values() if isinstance(thing, dict) else thing, offloaded)
                elif isinstance(thing, Tensor) and not thing.is_sparse:
                    storage = thing.untyped_storage()
                    if storage.data_ptr() not in seen:
                        seen.add(storage.data_ptr())
                        place = held.setdefault("host" if offloaded and thing.is_cpu else "device", {})
                        place[kind] = place.get(kind, 0) + storage.nbytes()

        shards = [getattr(param, "ds_tensor", None) for param in self._params]
        add("parameters", shards, self._offloads_params)
        add("parameters", self._params)
        add("optimizer", self._masters, self._offloads)
        add("optimizer", [optimizer.state for optimizer in self._optimizers], self._offloads)
        if isinstance(buckets := wrapper.get("ipg_buckets"), dict):
            add("buffers", [getattr(bucket, "buffer", None) for bucket in buckets.values()])
        add("buffers", map(wrapper.get, _BUFFERS))
        add("gradients", [param.grad for param in self._params])
        add("gradients", [master.grad for master in self._masters], self._offloads)
        add("gradients", map(wrapper.get, _GRADIENTS), self._offloads)
        return held
