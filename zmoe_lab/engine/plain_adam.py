"""Adam in six lines of PyTorch, and an optimizer that runs any such function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

AdamStep = Callable[[Tensor, Tensor, Tensor, Tensor, int, float, tuple[float, float], float, float], object]


def adam_step(
    weight: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """One AdamW update, in place. `step` counts from 1."""
    beta1, beta2 = betas
    exp_avg.mul_(beta1).add_(grad, alpha=1 - beta1)
    exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    mean = exp_avg / (1 - beta1**step)  # the averages start at zero; this undoes that bias
    spread = (exp_avg_sq / (1 - beta2**step)).sqrt()
    weight.mul_(1 - lr * weight_decay).sub_(mean / (spread + eps), alpha=lr)


class PlainAdam(torch.optim.Adam):
    """torch's Adam, with its settings and state, but updating through `function`."""

    def __init__(self, params: Any, function: AdamStep = adam_step, **settings: Any) -> None:
        decoupled = settings.pop("decoupled_weight_decay", False)  # torch 2.6's Adam does not take it
        super().__init__(params, **settings)
        self.defaults["decoupled_weight_decay"] = decoupled
        for group in self.param_groups:
            group["decoupled_weight_decay"] = decoupled
        self._function = function

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)

    def _update(self, weight: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state.update(
                step=torch.tensor(0.0), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
            )
        state["step"] += 1
        decay = group["weight_decay"]
        if not group["decoupled_weight_decay"]:  # the original Adam adds the decay to the gradient
            grad, decay = grad.add(weight, alpha=decay), 0.0
        moments = state["exp_avg"], state["exp_avg_sq"]
        self._function(
            weight,
            grad,
            *moments,
            int(state["step"]),
            group["lr"],
            tuple(group["betas"]),
            group["eps"],
            decay,
        )
