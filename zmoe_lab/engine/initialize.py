"""`initialize`: check everything, then shard the model and build its engine."""

import argparse
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from zmoe_lab.comm import control, init_distributed, world
from zmoe_lab.engine import optimizers, spreading
from zmoe_lab.engine.config import ConfigError, read_config
from zmoe_lab.engine.engine import Engine
from zmoe_lab.engine.loader import sharded_loader
from zmoe_lab.engine.parts import Parts
from zmoe_lab.engine.settings import Settings
from zmoe_lab.moe import MoE
from zmoe_lab.optim import build_scheduler
from zmoe_lab.zero.access.foreign import refuse_foreign
from zmoe_lab.zero.model import owner_of
from zmoe_lab.zero.sharding import undo_sharding


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int | None = None,  # the launcher chooses it
    mpu: Any = None,
    dist_init_required: bool | None = None,  # the job is joined if nobody has joined it yet
    collate_fn: Any = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
    *,
    device: Any = None,
    parts: Parts | None = None,
    auto: Mapping[str, Any] | None = None,
    static: bool | None = None,
) -> tuple[Engine, Any, Any, Any]:
    """Return `(engine, optimizer, loader, scheduler)`, as DeepSpeed's function of this name does.

    `optimizer` and `lr_scheduler` may be objects, or functions of the parameters and of the optimizer.
    `auto` gives values for the config's "auto" entries, by dotted key.
    `static=True` promises that no shape or graph changes, so that hosts need not check on each other.
    With `static=False` they check before every collective that could hang, and by default once a pass.
    """
    if static is not None and not isinstance(static, bool):
        raise TypeError(f"static must be True, False or None, not {static!r}.")
    if not isinstance(model, nn.Module):
        raise TypeError(f"initialize needs model=<an nn.Module>, but got {type(model).__name__}.")
    if mpu is not None or mesh_param is not None:
        raise ConfigError(
            "mpu and mesh_param ask for tensor or sequence parallelism, which is not supported."
        )
    sources = (config, config_params, getattr(args, "deepspeed_config", None))
    source = next((source for source in sources if source is not None), None)
    if source is None:
        raise ConfigError('initialize needs a config, such as config={"train_micro_batch_size_per_gpu": 8}.')

    parts = parts or Parts()
    parsed = read_config(source, auto)
    accelerator = init_distributed(device=device)
    settings = parsed.resolve(world.size(), hidden_size(model))
    on_host = settings.zero.offload_optimizer or accelerator.device.type == "cpu"
    optimizer = _optimizer(optimizer, model_parameters, model, settings, parts, on_host)
    scheduler = _scheduler(lr_scheduler, optimizer, settings)
    loader = None if training_data is None else sharded_loader(training_data, settings, collate_fn)

    # Only now is the model touched, so a refused config leaves it as it was.
    for earlier in dict.fromkeys(map(owner_of, model.parameters())):
        if earlier is not None:  # as when a notebook cell runs twice
            undo_sharding(earlier)
    _check_model(model, static)
    if settings.ep_size is not None:
        spreading.expert_parallel(model, settings.ep_size)
    spread_blocks = spreading.take_in_later_changes(model, optimizer)
    engine = Engine(model, optimizer, scheduler, parsed, settings, parts, accelerator)
    engine.zero.choose_checks(static)
    spreading.attach(spread_blocks, engine.hooks)
    engine._prepare_for_scripts(args, loader)
    return engine, optimizer, loader, scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """DeepSpeed's two flags. Pass the parsed result to `initialize` as `args`."""
    parser.add_argument("--deepspeed", action="store_true", help="accepted for DeepSpeed's sake")
    parser.add_argument("--deepspeed_config", help="the JSON config")
    return parser


def _optimizer(
    given: Any, params: Any, model: nn.Module, settings: Settings, parts: Parts, on_host: bool
) -> torch.optim.Optimizer | None:
    params = list(model.parameters() if params is None else params)
    if parts.adam_step and (
        given or not settings.optimizer or not settings.optimizer.name.startswith("Adam")
    ):
        raise ConfigError('The adam_step part needs the config\'s optimizer: {"type": "AdamW"} would work.')
    if given is not None:
        optimizer = given if isinstance(given, torch.optim.Optimizer) else given(params)
    elif settings.optimizer is not None:
        optimizer = optimizers.from_config(settings.optimizer, params, on_host, parts.adam_step)
    else:
        return None  # an engine for inference
    optimizers.check(optimizer, model, on_host)
    return optimizer


def _scheduler(given: Any, optimizer: torch.optim.Optimizer | None, settings: Settings) -> Any:
    if given is not None:
        return given if hasattr(given, "step") and not isinstance(given, type) else given(optimizer)
    if settings.scheduler is None or optimizer is None:
        return None
    return build_scheduler(settings.scheduler.name, optimizer, settings.scheduler.params)


def hidden_size(model: object) -> int | None:
    """Where Hugging Face models and ours keep it."""
    config = getattr(model, "config", None)
    return getattr(config, "hidden_size", None) or getattr(config, "width", None)


def _check_model(model: nn.Module, static: bool | None) -> None:
    for name, param in model.named_parameters():
        refuse_foreign(param, name)
        if param.is_meta or nn.parameter.is_lazy(param):
            raise ValueError(
                f"{name} has no values yet. To build a model too large for one rank, use zl.Init()."
            )
        if param.requires_grad and param.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(
                f"{name} is {param.dtype}, but the engine trains in fp32 or less. Call model.float()."
            )
    for name, layer in model.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise ValueError(
                f"{name or 'The model'} is TorchScript, which takes no hooks. Use the original module."
            )
        if (
            isinstance(layer, MoE)
            and world.rank() % layer.ep_size * len(layer.experts) != layer.experts.indices[0]
        ):
            raise ValueError(
                f"{name} holds another rank's experts. Build the model inside the launched function."
            )
    outline = [(tuple(param.shape), param.requires_grad) for param in model.parameters()]
    elements = sum(math.prod(shape) for shape, _ in outline)
    frozen = [position for position, (_, trained) in enumerate(outline) if not trained]
    which = f", with the tensors at {frozen} frozen" if frozen else ""
    promise = "" if static is None else f", with static={static}"
    control.assert_ranks_agree(
        f"initializes a model of {len(outline)} tensors and {elements} elements{which}{promise}",
        key=(outline, static),
    )
