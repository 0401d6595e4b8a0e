"""ZeRO in a student's hands. One function writes every stage, in several styles and with the usual slips."""

from functools import partial

import torch
import torch.distributed as dist

from tests.course.answers.tensors import RACE


class Piece:
    def __init__(self, param, group, stage, offload):
        self.param, self.group = param, group
        self.ranks, self.index = (dist.get_world_size(group), dist.get_rank(group)) if stage else (1, 0)
        self.whole = self.flat(param.detach())
        param.data = self.whole[: param.numel()].view_as(param)
        self.master = self.whole.chunk(self.ranks)[self.index].to(
            "cpu" if offload else param.device, copy=True
        )

    def flat(self, tensor):
        return torch.cat([tensor.flatten(), tensor.new_zeros(-tensor.numel() % self.ranks)])

    def gather(self, by_lists=False):
        self.whole.untyped_storage().resize_(self.whole.nbytes)
        mine = self.master.to(self.whole.device)
        if self.ranks == 1:
            self.whole.copy_(mine)
        elif by_lists:
            dist.all_gather(list(self.whole.chunk(self.ranks)), mine, self.group)
        else:
            dist.all_gather_single(self.whole, mine, self.group)

    def release(self):
        self.whole.untyped_storage().resize_(0)


def zero(model, make_optimizer, group_of=None, max_norm=None, *, stage, **how):
    """`how` has styles (`by_lists`, `divides_last`, `many_optimizers`) and slips (all its other keys)."""
    pieces = [
        (module, Piece(param, group_of and group_of(param), stage, group_of and not how.get("on_device")))
        for module in model.modules()
        for param in module.parameters(recurse=False)
    ]
    masters = [piece.master for _, piece in pieces]
    groups = [[master] for master in masters] if how.get("many_optimizers") else [masters]
    optimizers = [make_optimizer(group) for group in groups]

    def reduce(piece):
        divisor = how.get("divisor", lambda piece: dist.get_world_size())(piece)
        grad, piece.param.grad = piece.flat(piece.param.grad), None
        grad = grad if how.get("divides_last") else grad / divisor
        if not stage or how.get("all_reduces"):
            work = dist.all_reduce(grad, group=piece.group, async_op=True)
            chunk = grad.chunk(piece.ranks)[piece.index]
        else:
            chunk = grad.new_empty(len(grad) // piece.ranks)
            work = dist.reduce_scatter_single(chunk, grad, group=piece.group, async_op=True)
        if not how.get("races"):
            work.wait()
        chunk = (chunk / divisor if how.get("divides_last") else chunk.clone()).to(piece.master.device)
        piece.master.grad = chunk if piece.master.grad is None else piece.master.grad + chunk

    def prepare(module, piece):
        def after_forward(module, inputs, output):
            piece.release()
            output.register_hook(lambda _: piece.gather())

        if stage >= 2:
            piece.param.register_post_accumulate_grad_hook(lambda _: reduce(piece))
        if stage == 3:
            module.register_forward_pre_hook(lambda *_: piece.gather(how.get("by_lists")))
            module.register_forward_hook(after_forward)
            piece.param.register_post_accumulate_grad_hook(lambda _: piece.release())
            piece.release()

    def step():
        for _, piece in pieces if stage < 2 else ():
            reduce(piece)
        if max_norm:
            squares = sum(master.grad.square().sum() for master in masters).to(pieces[0][1].whole.device)
            if not how.get("own_norm"):
                dist.all_reduce(squares)
            for master in masters:
                master.grad *= min(1, max_norm / squares.item() ** 0.5)
        for optimizer in optimizers:
            optimizer.step()
            if not how.get("keeps_gradients"):
                optimizer.zero_grad()
        for _, piece in pieces if stage < 3 and not how.get("forgets_to_gather") else ():
            piece.gather(how.get("by_lists"))

    for module, piece in pieces:
        prepare(module, piece)
    return step


def all_at_once(model, make_optimizer):
    """Stage 3 with the whole model as one module."""
    model.modules, parameters = (lambda: [model]), list(model.parameters())
    model.parameters = lambda recurse=True: parameters
    return zero(model, make_optimizer, stage=3)


def slips(stage):
    return [
        (partial(zero, stage=stage, divisor=lambda piece: 1), "4 times too large"),
        (partial(zero, stage=stage, divisor=lambda piece: 4), "25% too small"),
        (partial(zero, stage=stage, races=True), RACE),
        (partial(zero, stage=stage, keeps_gradients=True), "a later one is not"),
    ]


def styles(stage):
    return [
        partial(zero, stage=stage, **{one: True}) for one in ("by_lists", "divides_last", "many_optimizers")
    ]


WRONG = {
    "stage_0": [*slips(0), (lambda model, make: make(model.parameters()).step, "different models")],
    "stage_1": [
        *slips(1),
        (partial(zero, stage=0), "only the masters"),
        (partial(zero, stage=1, forgets_to_gather=True), "has not changed"),
        (partial(zero, stage=1, all_reduces=True), "sends too much"),
    ],
    "stage_2": [*slips(2), (partial(zero, stage=1), "whole gradients outlive backward")],
    "stage_3": [
        *slips(3),
        (partial(zero, stage=2), "whole weights or gradients outlive"),
        (all_at_once, "outlive their module"),
    ],
    "finish_the_engine": [
        (partial(zero, stage=1, divisor=lambda piece: piece.ranks), "whole world"),
        (partial(zero, stage=1, divisor=lambda piece: 4), "25% too small"),
        (partial(zero, stage=1, own_norm=True), "clipping takes effect"),
        (partial(zero, stage=1, on_device=True), "on the host"),
        (partial(zero, stage=1, races=True), RACE),
    ],
}
RIGHT = {**{f"stage_{stage}": styles(stage) for stage in range(4)}, "finish_the_engine": styles(1)}
