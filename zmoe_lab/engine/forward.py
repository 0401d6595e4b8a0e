"""What surrounds the model's forward pass: autocast, and a hint where the engine explains an error."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from zmoe_lab.engine.settings import Settings
from zmoe_lab.zero import precision
from zmoe_lab.zero.model import ShardedModel


def precision_context(settings: Settings, device: torch.device) -> AbstractContextManager[Any]:
    """The config's autocast, or else the caller's own."""
    dtype = settings.autocast_dtype
    if dtype is None and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        unscaled = dtype == torch.float16 and settings.dtype != dtype and torch.is_grad_enabled()
        warnings.warn(
            "The engine runs inside your torch.autocast, which DeepSpeed would turn off. "
            + "With no loss scale, small fp16 gradients round to zero. " * unscaled
            + f'Put "torch_autocast": {{"enabled": true, "dtype": "{str(dtype).removeprefix("torch.")}"}} '
            "into the config instead.",
            stacklevel=5,  # past this function, `forward` and two of nn.Module's
        )
    # Autocast's cache would keep a whole copy of every weight alive, which defeats stage 3.
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype, cache_enabled=False)


@contextmanager
def explaining_errors(module: nn.Module, model: ShardedModel, dtype: torch.dtype | None) -> Iterator[None]:
    """torch reports only that two tensors differ in type or device. Add why they might."""
    try:
        yield
    except RuntimeError as error:
        try:
            model.refuse_changes(module)
        except RuntimeError as cause:
            error.add_note(str(cause))
        if "type" in str(error).lower() and (wider := precision.wider_buffers(module, dtype)):
            error.add_note(
                f"Buffers such as {wider[0]} keep their type while the parameters are {dtype}. Cast them "
                'where they are used, or all at once with "data_types": {"buffer_dtype": ...} in the config.'
            )
        raise
