"""Where DeepSpeed keeps each parameter's master weights, for each of its optimizer wrappers."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zmoe_lab.tracing.probes.sampling import Piece

_EXPERT = re.compile(r"(?<=deepspeed_experts\.)\d+")


def group_ranks(group: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))


def moe_layers(engine: Any) -> Iterator[tuple[str, Any]]:
    for name, module in engine.module.named_modules():
        if type(module).__name__ == "MOELayer":
            yield name, module


def whole_parameters(engine: Any) -> list[Piece]:
    """Every parameter, with nothing owned yet. Experts are numbered over all ranks, not from 0 on each."""
    first_expert = {
        id(param): dist.get_rank(layer.ep_group) * layer.num_local_experts
        for _, layer in moe_layers(engine)
        for param in layer.experts.parameters()
    }
    everyone = group_ranks(engine.data_parallel_group)
    expert_groups = getattr(engine, "expert_data_parallel_group", None) or {}
    pieces = []
    for name, param in engine.module.named_parameters():
        kind, holders = "dense", everyone
        if not getattr(param, "allreduce", True) and getattr(param, "group_name", None) in expert_groups:
            kind, holders = "expert", group_ranks(expert_groups[param.group_name])
            if (local := _EXPERT.search(name)) and id(param) in first_expert:
                name = _EXPERT.sub(str(int(local[0]) + first_expert[id(param)]), name, count=1)
        if len(holders) < dist.get_world_size() and (
            id(param) not in first_expert or len(everyone) < dist.get_world_size()
        ):
            name += f"@rank{holders[0]}"  # other ranks use this name for other values
        shape = tuple(getattr(param, "ds_shape", param.shape))
        sharded = hasattr(param, "ds_tensor")
        pieces.append(
            Piece(
                name, param, kind, shape, torch.Size(shape).numel(), param.dtype, holders,
                working=(lambda p=param: p.ds_tensor) if sharded else (lambda p=param: p),  # type: ignore[misc]
                working_is_shard=sharded,
            )
        )  # fmt: skip
    return pieces


def place_masters(engine: Any, pieces: list[Piece]) -> list[Piece]:
    """`pieces`, with what this rank's optimizer owns. Raises LookupError for a layout that it cannot read."""
    wrapper, by_param = engine.optimizer, {id(piece.param): piece for piece in pieces}
    inner = inner_optimizers(engine)[0]
    if wrapper is inner:
        masters = (param for group in inner.param_groups for param in group["params"])
        placed = [_whole(by_param[id(param)], param, 0) for param in masters if id(param) in by_param]
    elif engine.zero_optimization_stage() == 3:
        placed = list(_stage_3(wrapper, by_param))
    else:
        placed = []
        for group, params in zip(inner.param_groups, _model_groups(wrapper, inner, by_param), strict=True):
            placed += _flat_group([by_param[id(param)] for param in params], group["params"], engine)
    by_param |= {id(piece.param): piece for piece in placed}
    return list(by_param.values())


def inner_optimizers(engine: Any) -> list[torch.optim.Optimizer]:
    """The plain optimizers that do the updates. Partial offload has a second one."""
    wrapper = engine.optimizer
    found = [getattr(wrapper, "optimizer", wrapper), getattr(wrapper, "backup_optimizer", None)]
    if not isinstance(found[0], torch.optim.Optimizer):
        raise LookupError(f"no torch optimizer inside {type(wrapper).__name__}")
    return [one for one in found if isinstance(one, torch.optim.Optimizer)]


def shards_masters(engine: Any) -> bool:
    """Go by the wrapper, not by the stage: some releases give stage 1 the one that shards nothing."""
    names = " ".join(kind.__name__ for kind in type(engine.optimizer).__mro__)
    return "DeepSpeedZeroOptimizer" in names or "BF16_Optimizer" in names


def _whole(piece: Piece, master: Tensor, offset: int) -> Piece:
    return replace(piece, stop=piece.numel, copies=len(piece.holders), master=master, offset=offset)


def _part(piece: Piece, master: Tensor, first: int, size: int, offset: int, owners: tuple[int, ...]) -> Piece:
    """For a parameter that begins at `first` in a buffer of which each owner has `size` elements."""
    begin = owners.index(dist.get_rank()) * size - first
    start, stop = (min(max(at, 0), piece.numel) for at in (begin, begin + size))
    cuts = tuple(range(-first % size or size, piece.numel, size)) if size else ()
    return replace(piece, cuts=cuts, start=start, stop=stop, master=master, offset=offset + max(-begin, 0))


def _stage_3(wrapper: Any, by_param: dict[int, Piece]) -> Iterator[Piece]:
    """Each parameter is cut into equal padded chunks, and a rank's chunks lie end to end in a master."""
    for params, master in zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True):
        offset = 0
        for param in params:
            piece, size = by_param[id(param)], param.ds_tensor.ds_numel
            if size != -(-piece.numel // len(piece.holders)):
                raise LookupError(f"{piece.name} is not cut evenly over its {len(piece.holders)} holders")
            yield _part(piece, master, 0, size, offset, piece.holders)
            offset += size


def _model_groups(
    wrapper: Any, inner: torch.optim.Optimizer, by_param: dict[int, Piece]
) -> list[list[Tensor]]:
    """The wrapper's list of the model's parameters for each group. Its name varies, so go by its content."""
    candidates = [
        value
        for value in vars(wrapper).values()
        if isinstance(value, list)
        and len(value) == len(inner.param_groups)
        and all(isinstance(group, list) and all(id(one) in by_param for one in group) for group in value)
    ]
    if not any(map(any, ([len(group) for group in value] for value in candidates))):
        raise LookupError(f"{type(wrapper).__name__} has no list of the model's parameters")
    return max(candidates, key=lambda groups: sum(map(len, groups)))


def _flat_group(pieces: list[Piece], masters: list[Tensor], engine: Any) -> list[Piece]:
    """Below stage 3, a group's parameters are views of one flat buffer, and its master mirrors that."""
    unsharded = not shards_masters(engine)
    if unsharded and [master.shape for master in masters] == [piece.shape for piece in pieces]:
        return [_whole(piece, master, 0) for piece, master in zip(pieces, masters, strict=True)]
    if len(masters) != 1:
        raise LookupError("a parameter group does not have one flat master")
    master, placed, end = masters[0], [], 0
    storages = [piece.param.untyped_storage().data_ptr() for piece in pieces]
    flat = max(set(storages), key=storages.count)
    owners = pieces[0].holders
    if sum(piece.numel for piece in pieces) > master.numel() * len(owners):
        owners = group_ranks(engine.data_parallel_group)  # experts, wrongly cut over all ranks
    for piece, storage in zip(pieces, storages, strict=True):
        # A parameter that has been cut off from the buffer still has its place there.
        first = int(piece.param.storage_offset()) if storage == flat else end
        end = first + piece.numel
        if end > master.numel() * (1 if unsharded else len(owners)):
            raise LookupError(f"{piece.name} lies outside its group's master")
        placed.append(
            _whole(piece, master, first)
            if unsharded
            else _part(piece, master, first, master.numel(), 0, owners)
        )
    return placed
