"""Which optimizer a config means, and whether the user's own can be sharded."""

import re
from typing import Any

import torch
from torch import nn

from zmoe_lab.engine.config import ConfigError
from zmoe_lab.engine.plain_adam import AdamStep, PlainAdam
from zmoe_lab.engine.settings import Choice
from zmoe_lab.optim import CPUAdam

# These look at a whole matrix or the whole model, and a rank has only flat chunks.
_NOT_ELEMENT_WISE = re.compile(
    "lbfgs|adafactor|muon|sparseadam|lamb(?!da)|lars|shampoo|soap|novograd", re.IGNORECASE
)


def from_config(
    choice: Choice, params: Any, on_host: bool, adam_step: AdamStep | None
) -> torch.optim.Optimizer:
    """`torch_adam` asks for torch's own Adam. Otherwise it is the fused kernel for where the state lives."""
    settings = dict(choice.params)
    if choice.name not in ("Adam", "AdamW"):
        return getattr(torch.optim, choice.name)(params, **settings)

    torch_adam = settings.pop("torch_adam", False)
    decoupled = settings.pop("adam_w_mode", True) or choice.name == "AdamW"
    if "bias_correction" in settings and (adam_step or not on_host):
        raise ConfigError("Only CPUAdam can leave out bias_correction. Remove it, or set offload_optimizer.")
    if adam_step is not None:
        return PlainAdam(params, adam_step, decoupled_weight_decay=decoupled, **settings)
    if torch_adam:
        return (torch.optim.AdamW if decoupled else torch.optim.Adam)(params, **settings)
    if on_host:
        return CPUAdam(params, adamw_mode=decoupled, **settings)
    settings = {"weight_decay": 0.0, **settings, "fused": True}
    return (torch.optim.AdamW if decoupled else torch.optim.Adam)(params, **settings)


def check(optimizer: torch.optim.Optimizer, model: nn.Module, on_host: bool) -> None:
    name = type(optimizer).__name__
    if any(_NOT_ELEMENT_WISE.search(cls.__name__) for cls in type(optimizer).__mro__):
        raise ConfigError(
            f"{name} is not element-wise, so it cannot update flat chunks. AdamW or SGD would work."
        )
    if isinstance(optimizer, CPUAdam) and not on_host:
        raise ConfigError(
            'CPUAdam needs its state on the host. Set offload_optimizer to {"device": "cpu"}, '
            "or use torch.optim.AdamW."
        )
    known = set(map(id, model.parameters()))
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if strangers := sum(id(param) not in known for param in params):
        raise ConfigError(
            f"{strangers} of the optimizer's {len(params)} parameters are not the model's. Build a new "
            "optimizer from model.parameters(); one that an engine has used now holds its shards."
        )
    if not any(param.requires_grad for param in params):
        raise ConfigError(
            "None of the optimizer's parameters has requires_grad=True, so there is nothing to train."
        )
