"""Make `load_state_dict` work on a sharded model: values go to the masters, in full precision."""

from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from zmoe_lab.zero.access.accessors import safe_get_shape, safe_set_full_fp32_param
from zmoe_lab.zero.model import owner_of
from zmoe_lab.zero.stage3.placeholder import Placeholder


def watch_loads(model: nn.Module) -> list[RemovableHandle]:
    return [module.register_load_state_dict_pre_hook(_load_own_parameters) for module in model.modules()]


def _load_own_parameters(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    errors: list[str] = rest[-1]
    for key, param in module.named_parameters(
        prefix.removesuffix("."), recurse=False, remove_duplicate=False
    ):
        value = state.get(key)
        if owner_of(param) is None or not isinstance(value, Tensor):
            continue
        if isinstance(value, Placeholder):
            errors.append(f"{key} is a ZeRO-3 placeholder with no values. Use engine.full_state_dict().")
        elif value.shape != (shape := safe_get_shape(param)):
            errors.append(f"size mismatch for {key}: got {tuple(value.shape)}, the model has {tuple(shape)}.")
        else:
            safe_set_full_fp32_param(param, value)
        state[key] = param  # `state` is torch's own copy, so its load now copies the parameter onto itself
