"""Starts a collective on gloo, with host tensors. What NCCL has and gloo lacks is built from other calls."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from zmoe_lab.device.collectives import Collective, WatchedWork, unwatched


def start(call: Collective, group: dist.ProcessGroup, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """`args` and `kwargs` are the call's, with host aliases in place of device tensors."""
    if call.method.__name__ == "alltoall":
        return _exchange_lists(group, args[0], args[1])
    if call.method.__name__ == "allgather" and _is_uneven(args[0]):
        return _exchange_lists(group, args[0][0], [args[1][0]] * group.size())
    if call.op == "reduce" and not call.operands()[1]:  # gloo would use this rank's input as scratch space
        args[0] = tree_map(Tensor.clone, args[0])
    reduction = getattr(args[-1], "reduceOp", None) if args else None
    if reduction is not None and reduction == dist.ReduceOp.AVG and not _has_fractions(args[0]):
        args[-1].reduceOp = dist.ReduceOp.SUM
        work = call.method(group, *args, **kwargs)
        return WatchedWork(work, partial(_divide_integers, tree_leaves(args[0]), group.size()))
    if reduction is not None and reduction == dist.ReduceOp.PREMUL_SUM:
        _multiply_first(call.op, args)
    return call.method(group, *args, **kwargs)


def _has_fractions(tensors: Any) -> bool:
    return all(tensor.is_floating_point() or tensor.is_complex() for tensor in tree_leaves(tensors))


def _divide_integers(sums: list[Tensor], ranks: int) -> None:
    """NCCL rounds their average towards zero. Lightning relies on it for its batch sizes."""
    for total in sums:
        total.div_(ranks, rounding_mode="trunc")


def _is_uneven(outputs: Any) -> bool:
    return isinstance(outputs[0], list) and len({tensor.shape for tensor in outputs[0]}) > 1


def _exchange_lists(group: dist.ProcessGroup, outputs: list[Tensor], inputs: list[Tensor]) -> dist.Work:
    """An all-to-all of tensors that may differ in size."""
    sizes_in, sizes_out = ([tensor.numel() for tensor in some] for some in (inputs, outputs))
    sent = torch.cat([tensor.flatten() for tensor in inputs])
    received = sent.new_empty(sum(sizes_out))
    work = unwatched("alltoall_base")(group, received, sent, sizes_out, sizes_in, dist.AllToAllOptions())
    return WatchedWork(work, partial(_copy_all, outputs, received.split(sizes_out)))


def _copy_all(outputs: list[Tensor], parts: tuple[Tensor, ...]) -> None:
    for output, part in zip(outputs, parts, strict=True):
        output.copy_(part.view(output.shape))


def _multiply_first(op: str, args: list[Any]) -> None:
    """Turn a PREMUL_SUM, which FSDP2 uses for a divisor of the user's, into a plain sum."""
    factor = float(args[-1].reduceOp.factor)
    args[-1].reduceOp = dist.ReduceOp.SUM
    if op == "reduce_scatter":  # its inputs must stay as they are
        args[1] = tree_map(lambda tensor: tensor * factor, args[1])
    else:
        torch._foreach_mul_(args[0], factor)
