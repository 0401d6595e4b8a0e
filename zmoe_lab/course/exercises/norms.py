"""Lesson 7: the global norm and clipping."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from zmoe_lab.course import bench
from zmoe_lab.course.contract import Contract
from zmoe_lab.course.verdict import Mistake, Trial
from zmoe_lab.zero.access.accessors import safe_get_full_fp32_param
from zmoe_lab.zero.core import norm

_LAYOUTS = {4: ((2, 1, False), (2, 2, False), (0, 2, False), (2, 2, True)), 3: ((3, 1, False),)}


def global_norm(answer: bench.Answer) -> Iterator[Trial]:
    for ranks, layouts in _LAYOUTS.items():
        run = bench.run(_norms, answer, layouts, ranks=ranks, contract=Contract(on_device=False))
        for (stage, ep_size, offload), rows in zip(layouts, zip(*run, strict=True), strict=True):
            yours, held, own = torch.tensor(rows).T
            right = own.sum().sqrt().expand(ranks)
            suspects = {
                "": right,
                "That is the squared norm. Take the root, after the sum.": right**2,
                "Each rank has the norm of its own shard, so each would clip differently. Add the squares "
                "up over all ranks.": own.sqrt(),
                "Right where ranks hold different elements, too large at stage 0, where `share.copies` ranks "
                "hold the same ones. Count each once.": held.sum().sqrt(),
                "That adds norms. It is squares that add: take the root last.": own.sqrt().sum(),
                "That averages the ranks' norms, which is right only if they hold the same values. Add "
                "squares.": own.sqrt().mean(),
                "That averages the squares. Ranks hold different elements, so add them.": own.mean().sqrt(),
            }
            hint = bench.first_match(
                yours, suspects, "Add `squared / copies` over every share of every rank, then take the root."
            )
            said = (
                f"{yours[0]:.4f}" if yours.min() == yours.max() else f"{yours.min():.4f} to {yours.max():.4f}"
            )
            setting = f"{ranks} ranks, stage {stage}, ep={ep_size}{', offload' * offload}"
            yield Trial(setting, f"you say {said}; the norm is {right[0]:.4f}", hint)


def _norms(answer: bench.Answer, layouts: Sequence[tuple[int, int, bool]]) -> list[list[float]]:
    """Per layout: the answer's norm, the square that this rank holds, and its part of the true square."""
    rows = []

    def part(shares: Sequence[norm.NormShare], device: torch.device) -> Tensor:
        held = sum(float(share.squared) for share in shares)
        own = sum(float(share.squared) / share.copies for share in shares)
        yours = bench.as_number(answer(shares, device))
        if sum(float(share.squared) for share in shares) != held:
            raise Mistake(
                "A share has changed. Collectives and `+=` work in place, so add into a new tensor."
            )
        rows.append([yours, held, own])
        return torch.tensor(1.0)  # alike on all ranks, so that a wrong norm cannot derail the rest

    for stage, ep_size, offload in layouts:
        zero = {"offload_optimizer": {"device": "cpu" if offload else "none"}}
        engine = bench.tiny_engine(stage, {"experts": 4, "ep_size": ep_size}, zero, norm=part)
        bench.backward(engine)
        engine.step()
    return rows


def clip_factor(answer: bench.Answer) -> Iterator[Trial]:
    any_number = Contract(on_device=False)
    for ranks, stage in ((2, 1), (4, 3)):
        for limit, before, after in bench.run(_clip, answer, stage, ranks=ranks, contract=any_number)[0]:
            suspects = {
                "": min(before, limit),
                "A norm above the limit was not clipped. Is that a `max` where you meant `min`?": before,
                "A gradient below the limit was scaled up to it. Clipping only ever shrinks.": limit,
                "The ratio is upside down: the gradient is multiplied by what you return.": before**2 / limit,
            }
            hint = bench.first_match(after, suspects, "The norm afterwards must be `min(norm, limit)`.")
            setting = f"{ranks} ranks, stage {stage}, limit {limit:g}"
            yield Trial(setting, f"a norm of {before:.4f} reached the optimizer as {after:.4f}", hint)
    yield bench.on_drawn_inputs(
        answer,
        lambda dice: (10 ** dice.uniform(-1, 3), 10 ** dice.uniform(-1, 2)),
        lambda norm, limit: min(1, limit / norm),
        lambda yours, right: bench.close(bench.as_number(yours), right),
    )


def _clip(answer: bench.Answer, stage: int) -> list[tuple[float, float | None, float]]:
    """Plain SGD at a rate of 1 moves the weights by exactly the clipped gradient."""
    rows = []
    for limit in (round(bench.dice().uniform(0.05, 0.2), 2), 10.0):
        config = {"gradient_clipping": limit, "optimizer": {"type": "SGD", "params": {"lr": 1.0}}}
        engine = bench.tiny_engine(stage, config=config, clip=lambda *pair: bench.as_number(answer(*pair)))
        before = [safe_get_full_fp32_param(param) for param in engine.parameters()]
        bench.backward(engine)
        engine.step()
        moves = [
            safe_get_full_fp32_param(p) - old for p, old in zip(engine.parameters(), before, strict=True)
        ]
        rows.append((limit, engine.get_global_grad_norm(), float(torch.nn.utils.get_total_norm(moves))))
    return rows
