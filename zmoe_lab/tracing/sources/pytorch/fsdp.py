"""FSDP2's shards, and its reductions as bucket flushes.

A parameter's shard is a DTensor, which the optimizer holds. The forward pass uses another tensor, into which
the shards are gathered, and that is where autograd delivers the gradient.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zmoe_lab.events import BucketFilled, BucketFlushed
from zmoe_lab.tables.data import RunInfo
from zmoe_lab.tables.schema import dtype_name
from zmoe_lab.tracing.probes.sampling import TracedShard
from zmoe_lab.tracing.recorder import Recorder
from zmoe_lab.tracing.sources.patching import Patches
from zmoe_lab.tracing.sources.pytorch.layout import ReplicatedLayout, everyone


def param_groups(model: nn.Module) -> list[Any]:
    """FSDP2's record of each set of parameters that it gathers and reduces together."""
    states = [one._get_fsdp_state() for one in model.modules() if hasattr(one, "_get_fsdp_state")]  # type: ignore[operator]
    groups: list[Any] = []
    for state in states:  # older releases have at most one for each
        several = hasattr(state, "_fsdp_param_groups")
        groups += state._fsdp_param_groups if several else [state._fsdp_param_group]
    return list({id(group): group for group in groups if group is not None}.values())


def sharded_parameters(model: nn.Module) -> list[Tensor]:
    return [one.sharded_param for group in param_groups(model) for one in group.fsdp_params]


def _unsharded(managed: Any) -> Tensor | None:
    return getattr(managed, "_unsharded_param", None)  # it is made by the first all-gather


class FsdpLayout(ReplicatedLayout):
    name, stage = "fsdp2", 3
    reduces = True

    def __init__(self, model: nn.Module, groups: list[Any]) -> None:
        self._groups = groups
        self._managed = [one for group in groups for one in group.fsdp_params]
        places = ((one._module_info, one) for one in self._managed)
        self._by_tensor = {id(getattr(place.module, place.param_name)): one for place, one in places}
        super().__init__(model)
        self._by_param = {id(shard.param): shard for shard in self.shards}
        self._last_pass, self._number = (-1, -1), 0

    @property
    def rank_divisor(self) -> float | None:  # type: ignore[override]
        names = ("gradient_divide_factor", "reduce_scatter_divide_factor")  # the second is torch 2.6's
        return next(
            (getattr(self._groups[0], name) for name in names if hasattr(self._groups[0], name)), None
        )

    def _shard(self, name: str, param: Tensor) -> TracedShard:
        if (managed := self._by_tensor.get(id(param))) is None:
            return super()._shard(name, param)
        # After a forward pass the module may hold the gathered tensor. Before the first, it may hold a newly
        # loaded shard that FSDP2 has not noticed yet.
        sharded: Any = managed.sharded_param if param is _unsharded(managed) else param
        mesh, shape = sharded.device_mesh, tuple(sharded.shape)
        axes = [axis for axis, placement in enumerate(sharded.placements) if not placement.is_replicate()]
        by_rows = len(axes) <= 1 and all(sharded.placements[axis].is_shard(0) for axis in axes)
        if managed.is_dtensor or mesh.size() != len(everyone()):
            self.unreadable = "the model is also split by tensor, expert or pipeline parallelism"
        elif not by_rows:
            self.unreadable = f"{name} is not sharded by its rows"
        pieces, index = (mesh.size(axes[0]), mesh.get_local_rank(axes[0])) if axes else (1, 0)
        numel = sharded.numel()
        size = -(-shape[0] // pieces) * (numel // shape[0]) if numel else 1  # the last shards may be shorter
        return TracedShard(
            name, sharded, "dense", shape, numel, sharded.dtype, everyone(),
            working=lambda: sharded, working_is_shard=True, cuts=tuple(range(size, numel, size)),
            start=min(index * size, numel), stop=min((index + 1) * size, numel), copies=mesh.size() // pieces,
            master=sharded, stand_in=lambda: _unsharded(managed),
        )  # fmt: skip

    @cached_property
    def device(self) -> torch.device:
        return self._groups[0].device

    def describe(self, optimizer: torch.optim.Optimizer) -> RunInfo:
        info, policies = super().describe(optimizer), [group.mp_policy for group in self._groups]
        mixed = {dtype_name(x) for one in policies for x in (one.param_dtype, one.reduce_dtype) if x}
        offloads = any(one.offload_to_cpu for one in self._managed)
        return replace(
            info, gradient_dtypes=",".join(sorted({*info.gradient_dtypes.split(","), *mixed})),
            offload_optimizer=offloads, offload_param=offloads, overlap_comm=True,
        )  # fmt: skip

    def attach(self, recorder: Recorder, patches: Patches) -> None:
        super().attach(recorder, patches)
        self._recorder, self._leaving = recorder, patches.guarded("buckets", self._on_leaving)
        module = sys.modules[type(self._groups[0]).__module__]
        if not patches.wrap(module, "foreach_reduce", self._around_reduce):
            patches.lack("buckets", "the function that reduces gradients has another name")

    def _around_reduce(self, reduce: Callable[..., Any], params: list[Any], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or id(params[0].sharded_param) not in self._by_param:
            return reduce(params, *args, **kwargs)
        this_pass = self._recorder.step, self._recorder.timeline.micro
        self._number = self._number + 1 if this_pass == self._last_pass else 0
        self._last_pass = this_pass
        self._leaving(params)
        with self._recorder.source.accelerator.label(f"bucket {self._number}"):
            return reduce(params, *args, **kwargs)

    def _on_leaving(self, params: list[Any]) -> None:
        members = [self._by_param[id(one.sharded_param)] for one in params]
        for shard in members:
            self._recorder.on_event(BucketFilled(self._number, "dense", shard.name, shard.numel))
        numel, first = sum(shard.numel for shard in members), params[0]
        dtype = first.reduce_dtype or first.param_dtype or members[0].dtype
        shard_group = getattr(first.mesh_info, "shard_process_group", None)
        ranks = tuple(dist.get_process_group_ranks(shard_group)) if shard_group else everyone()
        op = "reduce_scatter" if shard_group else "all_reduce"
        names = tuple(shard.name for shard in members)
        # A bucket is one module's gradients, whatever their size, so it has no capacity.
        self._recorder.on_event(
            BucketFlushed(
                self._number, "dense", "end of module", names, numel, -1, numel * dtype.itemsize, op, ranks
            )
        )

    def _unreduced(self) -> list[Tensor]:
        found = [getattr(_unsharded(one), "grad", None) for one in self._managed]
        found += [one.unsharded_accumulated_grad for one in self._managed]
        found += [group._partial_reduce_output for group in self._groups]
        return [one for one in found if one is not None]

    def holds_unreduced(self) -> bool:
        return bool(self._unreduced())

    def passing(self) -> dict[str, list[Any]]:
        groups = (group for group in self._groups if not group.is_sharded)
        gathered = (
            tensor for group in groups for one in group.fsdp_params for tensor in one.all_gather_outputs
        )
        return {
            "parameters": list(gathered),
            "gradients": super().passing()["gradients"] + self._unreduced(),
        }
