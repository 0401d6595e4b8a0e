"""The all-to-all, as a step of the model that autograd can run backwards."""

from typing import Any

import torch
from torch import Tensor

from zmoe_lab import device
from zmoe_lab.comm import collectives
from zmoe_lab.comm.groups import Group


class AllToAll(torch.autograd.Function):
    """Gradients go back the way the tokens came, so an expert's covers the tokens of all ranks in `group`."""

    calls = 0  # in this process so far

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, send: list[int], receive: list[int], group: Group, label: str
    ) -> Tensor:
        ctx.receive, ctx.send, ctx.group = receive, send, group
        ctx.number, ctx.label = AllToAll.calls, label
        AllToAll.calls += 1
        out = rows.new_empty(sum(receive), rows.shape[1])
        with device.current().label(label):
            collectives.all_to_all(out, rows.contiguous(), receive, send, group).wait()
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return AllToAll.apply(grad, ctx.receive, ctx.send, ctx.group, ctx.label), None, None, None, None


# The class of its nodes in an autograd graph. Each has the `label` of its call, and a `number` that counts
# this process's all-to-alls. By these the ranks check that their graphs hold the same ones.
AllToAllNode: Any = AllToAll._backward_cls
