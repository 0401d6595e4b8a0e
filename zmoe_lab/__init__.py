"""See and check the inside of sharded training: ZeRO, mixture of experts and offload."""

import sys
from importlib import import_module
from typing import Any

from zmoe_lab import aliases, head_start
from zmoe_lab.moved import MovedModules

sys.meta_path += [MovedModules(), aliases.AliasModules(__name__)]
head_start.start_in_notebook()

__version__ = "0.1.0"

# Each public name and its home. They load on first use, so that a rank never pays for matplotlib.
_HOMES = {
    "launch": "ranks",
    "Ranks": "ranks",
    "RankError": "ranks",
    "progress": "ranks",
    "run_script": "scripts",
    "initialize": "engine",
    "init_distributed": "engine",
    "add_config_arguments": "engine",
    "read_config": "engine.config",
    "ConfigError": "engine.config",
    "Parts": "engine",
    "RankMismatchError": "comm",
    "Lab": "device",
    "MoE": "moe",
    "expert_parallel": "engine.spreading",
    "CPUAdam": "optim",
    "CheckpointError": "engine.checkpoint",
    "get_fp32_state_dict_from_zero_checkpoint": "engine.checkpoint",
    "Pruner": "prune",
    "GatheredParameters": "zero",
    "Init": "zero",
    "safe_get_full_fp32_param": "zero.access.accessors",
    "safe_get_full_grad": "zero.access.accessors",
    "safe_get_full_optimizer_state": "zero.access.accessors",
    "safe_get_local_fp32_param": "zero.access.accessors",
    "safe_get_local_grad": "zero.access.accessors",
    "safe_get_local_optimizer_state": "zero.access.accessors",
    "safe_get_shape": "zero.access.accessors",
    "safe_set_full_fp32_param": "zero.access.accessors",
    "safe_set_full_grad": "zero.access.accessors",
    "safe_set_full_optimizer_state": "zero.access.accessors",
    "safe_set_local_fp32_param": "zero.access.accessors",
    "safe_set_local_grad": "zero.access.accessors",
    "safe_set_local_optimizer_state": "zero.access.accessors",
    "trace": "tracing",
    "load_trace": "tracing",
    "Trace": "tracing",
    "TraceCallback": "tracing.trainer",
    "TraceError": "tables",
    "diagnose": "checks",
    "compare": "views",
    "plan": "apps.planner",
    "playground": "apps.knobs",
}
_MODULES = ("cases", "course", "events", "models", "views", "zero")

__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return aliases.attribute(__name__, name)  # the rest of DeepSpeed's names


def __dir__() -> list[str]:
    return sorted(__all__)
