"""Where a model and its optimizer keep things, if every rank holds all of it. `fsdp` extends this."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zmoe_lab.moe import MoE
from zmoe_lab.tables.data import RunInfo
from zmoe_lab.tables.schema import dtype_name
from zmoe_lab.tracing.probes.sampling import TracedShard, local
from zmoe_lab.tracing.recorder import Recorder
from zmoe_lab.tracing.sources.patching import Patches

_READABLE = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def everyone() -> tuple[int, ...]:
    return tuple(range(dist.get_world_size() if dist.is_initialized() else 1))


class ReplicatedLayout:
    """Its parameters are the optimizer's masters too."""

    name, stage = "pytorch", 0
    reduces = False  # whether it sums the gradients over the ranks itself
    rank_divisor: float | None = None

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.unreadable = ""  # why its gradients cannot be compared between the ranks, if so
        self._lasting: tuple[int, Counter[tuple[str, bool]]] | None = None
        self._layers = [one for one in model.modules() if isinstance(one, MoE)]
        self._ep_sizes = {
            id(param): one.ep_size for one in self._layers for param in one.experts.parameters()
        }
        self.shards = [self._shard(name, param) for name, param in model.named_parameters()]

    def _shard(self, name: str, param: Tensor) -> TracedShard:
        if isinstance(param, nn.UninitializedParameter):
            raise ValueError(f"{name} has no shape yet. Run one forward pass before you start the trace.")
        if local(param) is not param:
            self.unreadable = f"{name} is split by tensor or expert parallelism"
        ep_size = self._ep_sizes.get(id(param), 1)
        ranks = everyone()[dist.get_rank() % ep_size :: ep_size] if ep_size > 1 else everyone()
        # A frozen weight may be quantized, or left on `meta` until it is needed.
        plain = type(param.data) is Tensor and param.dtype in _READABLE and not param.is_meta
        if param.requires_grad and not plain:
            self.unreadable = self.unreadable or f"{name} is no plain tensor of real numbers"
        return TracedShard(
            name, param, "expert" if id(param) in self._ep_sizes else "dense", tuple(param.shape),
            param.numel(), param.dtype, ranks, working=lambda: param if plain else None,
            stop=param.numel() if plain else 0, copies=len(ranks), master=param if plain else None,
        )  # fmt: skip

    def give_up(self) -> None:
        """Own no shard of anything, so that no gradient or update is read."""
        self.shards = [
            replace(one, working_is_shard=True, start=0, stop=0, master=None) for one in self.shards
        ]

    @cached_property
    def device(self) -> torch.device:
        devices = [shard.param.device for shard in self.shards if not shard.param.is_meta]
        return next((one for one in devices if one.type != "cpu"), torch.device("cpu"))

    def describe(self, optimizer: torch.optim.Optimizer) -> RunInfo:
        trained = [shard for shard in self.shards if shard.param.requires_grad] or self.shards
        dtypes = [shard.dtype for shard in trained if shard.dtype.is_floating_point] or [torch.float32]
        return RunInfo(
            source=self.name,
            source_version=str(torch.__version__),
            device=self.device.type,
            stage=self.stage,
            ep_size=max((layer.ep_size for layer in self._layers), default=None),
            dtype=dtype_name(dtypes[0]),
            gradient_dtypes=",".join(sorted({dtype_name(dtype) for dtype in dtypes})),
            optimizer=type(optimizer).__name__,
        )

    def attach(self, recorder: Recorder, patches: Patches) -> None:
        """Let each `zl.MoE` report its routing, as it does to our engine."""
        for name, layer in self.model.named_modules():
            if isinstance(layer, MoE):
                layer.attach(name, layer._hooks, layer._gate_function)
                recorder.source.undo.append(layer._hooks.subscribe(recorder.on_event))

    def holds_unreduced(self) -> bool:
        """Whether earlier micro-batches have left gradients that `.grad` does not show."""
        return False

    def passing(self) -> dict[str, list[Any]]:
        """The tensors that come and go within a step, by the `memory` table's columns."""
        return {"gradients": [shard.param.grad for shard in self.shards]}

    def memory(self, optimizer: torch.optim.Optimizer) -> dict[str, dict[str, int]]:
        # The rest changes only when the optimizer makes state for more parameters, so it is counted then.
        if self._lasting is None or self._lasting[0] != len(optimizer.state):
            state = [value for one in optimizer.state.values() for value in one.values()]
            lasting = {"parameters": [shard.param for shard in self.shards], "optimizer": state}
            self._lasting = len(optimizer.state), _count_bytes(lasting)
        places: dict[str, Counter[str]] = defaultdict(Counter, device=Counter())
        for (kind, on_cpu), nbytes in (self._lasting[1] + _count_bytes(self.passing())).items():
            places["host" if on_cpu and self.device.type != "cpu" else "device"][kind] += nbytes
        return {place: dict(kinds) for place, kinds in places.items()}


def _count_bytes(tensors: dict[str, list[Any]]) -> Counter[tuple[str, bool]]:
    """By kind, and by whether they are on the CPU. Step counters are left out."""
    counts: Counter[tuple[str, bool]] = Counter()
    for kind, some in tensors.items():
        for tensor in some:
            if isinstance(tensor, Tensor) and (tensor := local(tensor)).dim() and not tensor.is_meta:
                counts[kind, tensor.is_cpu] += (tensor._values() if tensor.is_sparse else tensor).nbytes
    return counts
