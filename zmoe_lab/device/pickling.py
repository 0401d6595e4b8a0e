"""Pickling results for a process that may not have the device."""

from typing import Any

import torch
from torch import Tensor

from zmoe_lab.device.base import Accelerator


def reduce_on_host(value: object) -> Any:
    """A `Pickler.reducer_override`: device tensors and devices arrive as the host's."""
    if isinstance(value, torch.device) and value.type == "lab":
        return torch.device, ("cpu",)
    if not isinstance(value, Tensor) or value.is_cpu or value.is_meta:
        return NotImplemented
    with Accelerator.unobserved():
        host = value.detach().cpu()
    if isinstance(value, torch.nn.Parameter):
        return torch.nn.Parameter, (host, value.requires_grad)
    return host.requires_grad_(value.requires_grad).__reduce_ex__(2)
