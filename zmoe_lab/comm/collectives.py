"""The collectives that the engine uses. All but `broadcast` start at once and finish in `wait`.

A `matrix` has one row per rank of the group. On an accelerator each is one call of `torch.distributed`.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec

import torch.distributed as dist
from torch import Tensor

from zmoe_lab import device
from zmoe_lab.comm.groups import Group
from zmoe_lab.device import direct

# Older releases of torch know these two by other names.
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


@dataclass
class Pending:
    """A collective in flight. Leave its tensors alone until `wait` returns."""

    work: Any = None

    def wait(self) -> None:
        """On an accelerator this holds back the compute stream, not the host."""
        if self.work is not None:
            self.work.wait()
        self.work = None


# `replay.py` records a pass's collectives through this hook. You can skip it, and `@_recorded`.
before_start: Callable[[Callable[..., Pending], tuple[Any, ...]], None] | None = None
_Args = ParamSpec("_Args")


def _recorded(start: Callable[_Args, Pending]) -> Callable[_Args, Pending]:
    @wraps(start)
    def recorded_start(*args: _Args.args, **kwargs: _Args.kwargs) -> Pending:
        if before_start is not None:
            before_start(start, (*args, *kwargs.values()))
        return start(*args, **kwargs)

    return recorded_start


def broadcast(tensor: Tensor, group: Group, source: int = 0) -> None:
    """Every rank gets the tensor of the group's member number `source`."""
    if group.size > 1 and tensor.numel():
        dist.broadcast(tensor, group.ranks[source], group=group.handle)


@_recorded
def all_reduce(tensor: Tensor, group: Group) -> Pending:
    """Every rank gets the sum."""
    if group.size == 1:
        return Pending()
    return Pending(dist.all_reduce(tensor, group=group.handle, async_op=True))


@_recorded
def reduce_scatter(out: Tensor, matrix: Tensor, group: Group) -> Pending:
    """Member r gets the sum of everyone's row r. `out` may be this rank's own row."""
    if group.size == 1 or not matrix.numel():
        out.copy_(matrix[0])
        return Pending()
    if matrix.is_cpu:
        return _on_host("reduce_scatter", direct.reduce_scatter, group, out, matrix)
    return Pending(_reduce_scatter(out, matrix.view(-1), group=group.handle, async_op=True))


@_recorded
def all_gather(matrix: Tensor, group: Group, after_copies: bool = False) -> Pending:
    """Member r has filled row r, or is uploading it (`after_copies`). Every rank gets all rows, in place."""
    if group.size == 1 or not matrix.numel():
        return Pending()
    own = matrix[group.index]
    if matrix.is_cpu:
        return _on_host("all_gather", direct.all_gather, group, matrix, own)
    with device.current().after_copies() if after_copies else nullcontext():
        return Pending(_all_gather(matrix.view(-1), own, group=group.handle, async_op=True))


@_recorded
def all_to_all(
    out: Tensor, rows: Tensor, receive: Sequence[int], send: Sequence[int], group: Group
) -> Pending:
    """Member r gets the next `send[r]` of this rank's rows, and gives `receive[r]` of its own."""
    return Pending(dist.all_to_all_single(out, rows, list(receive), list(send), group.handle, async_op=True))


def _on_host(op: str, method: Callable[..., Any], group: Group, *tensors: Tensor) -> Pending:
    """This only makes runs on the CPU faster than gloo's own collective would."""
    assert group.handle is not None
    return Pending(device.run_collective(device.Collective(op, group.handle, method, tensors, {})))
