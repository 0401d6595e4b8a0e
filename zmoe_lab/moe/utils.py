"""What DeepSpeed's MoE scripts import besides the layer."""

from collections.abc import Iterable
from typing import Any


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: dict[str, Any] | Iterable[dict[str, Any]], max_group_size: float | None = None
) -> list[dict[str, Any]]:
    """The same groups, as a list. `initialize` finds experts by itself, so nothing needs splitting."""
    groups = [param_groups] if isinstance(param_groups, dict) else param_groups
    return [{**group, "params": list(group["params"])} for group in groups]
