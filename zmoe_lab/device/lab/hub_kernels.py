"""transformers swaps compiled kernels into a model by device, and raises on one that it does not know."""

from typing import Any

import torch
from torch import nn

from zmoe_lab.device.lab.memory import on_lab

_plain_to = nn.Module.to


def switch_off(model: nn.Module) -> None:
    """Go back to the model's plain torch code, as `from_pretrained(..., use_kernels=False)` would."""
    part: Any
    for part in model.modules():
        if vars(part).get("_use_kernels"):
            part._kernels_device = torch.device("cpu")  # even switching them off asks for a known device
            part.use_kernels = False
            del part._kernels_device


def to(model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """`Module.to`, for a model that goes to `lab` without an engine."""
    moved = _plain_to(model, *args, **kwargs)
    if any(map(on_lab, moved.parameters())):
        switch_off(moved)
    return moved
