"""Work out what a script trains, from a module that it calls or an optimizer that it steps.

A module does not know its parents, nor a parameter its module, so this looks through all live objects.
"""

import gc
import sys
import traceback
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from zmoe_lab.tracing.sources import is_engine
from zmoe_lab.tracing.sources.pytorch import fsdp
from zmoe_lab.tracing.sources.pytorch.source import is_fsdp1, unwrapped
from zmoe_lab.tracing.sources.pytorch.window import tensors_of


@dataclass(frozen=True)
class Target:
    """An engine, or a model with its optimizer. The model may be in parts that no module holds together."""

    parts: tuple[nn.Module, ...]
    optimizer: Optimizer | None = None

    def model(self) -> nn.Module:
        if len(self.parts) == 1:
            return self.parts[0]
        names = [type(unwrapped(part)).__name__ for part in self.parts]
        numbered = [f"{name}{at}" if names.count(name) > 1 else name for at, name in enumerate(names)]
        return nn.ModuleDict(zip(numbered, self.parts, strict=True))  # type: ignore[arg-type]

    def overlaps(self, other: "Target") -> bool:
        return not _modules_in(self.parts).isdisjoint(_modules_in(other.parts))

    def __str__(self) -> str:
        inner = (part.module if is_engine(part) or is_fsdp1(part) else unwrapped(part) for part in self.parts)
        return " and ".join(type(one).__name__ for one in inner)


def from_call(module: nn.Module, optimizers: list[Optimizer]) -> Target | None:
    """None if nothing trains `module`, as for a teacher. `optimizers` has the oldest first."""
    modules = _live_modules()
    if owner := _owner(module, modules):
        return owner
    held = _parameter_ids(module)

    def share(optimizer: Optimizer) -> int:
        return sum(
            max(one.numel(), 1) for one in tensors_of(optimizer) if id(one) in held and _has_shape(one)
        )

    holders = [one for one in reversed(optimizers) if not held.isdisjoint(map(id, tensors_of(one)))]
    return _trained_by(max(holders, key=share), module, modules) if holders else None


def from_step(optimizer: Optimizer, last_called: nn.Module | None) -> Target | None:
    """None if the optimizer works on tensors that have nothing to do with any module."""
    modules = _live_modules()
    target = _trained_by(optimizer, None, modules)
    if last_called is None or (target and target.overlaps(Target((last_called,)))):
        return target
    # It may have been given the parameters before they were replaced. The checks say so, if it is traced.
    shapes = Counter(one.shape for one in tensors_of(optimizer))
    unused = all(one.grad is None for one in tensors_of(optimizer))
    if (unused or not target) and shapes <= Counter(one.shape for one in last_called.parameters()):
        return _owner(last_called, modules) or Target((last_called,), optimizer)
    return target


def state_of(module: nn.Module) -> tuple[object, ...]:
    """It changes when the module is moved, cast or sharded, or the script joins its process group."""
    params = fsdp.sharded_parameters(module) or nn.Module.parameters(module)
    return dist.is_initialized(), *((id(one), type(one), one.device, one.dtype) for one in params)


def _trained_by(optimizer: Optimizer, called: nn.Module | None, modules: list[nn.Module]) -> Target | None:
    wanted = set(map(id, tensors_of(optimizer)))
    shares = {module: share for module in modules if (share := wanted & _parameter_ids(module))}
    missing, parts = set().union(*shares.values()), []
    # A method such as Lightning's `training_step` may call the model's parts, and never the model itself.
    preferred = [*_running_modules(), *([] if called is None else [called])]
    while missing:
        most = max(len(share & missing) for share in shares.values())
        best = [module for module, share in shares.items() if len(share & missing) == most]
        # Without a sign from the script, take the smallest: a larger one may only keep a copy for averaging.
        part = next((one for one in preferred if one in best), None)
        inner = unwrapped(min(best, key=_size) if part is None else part)
        parts.append(max((one for one in best if unwrapped(one) is inner), key=_size))  # with its wrappers
        missing -= shares[parts[-1]]
    if not parts:
        return None
    order = {id(one): at for at, one in enumerate(tensors_of(optimizer))}
    parts.sort(key=lambda part: min(map(order.__getitem__, shares[part])))  # the same on every rank
    return _owner(parts[0], modules) or Target(tuple(parts), optimizer)


def _owner(module: nn.Module, modules: list[nn.Module]) -> Target | None:
    """The engine or FSDP1 wrapper that has taken `module` over."""
    engines = (one for one in modules if is_engine(one) and getattr(one, "optimizer", None) is not None)
    for owner in (*engines, *filter(is_fsdp1, modules)):
        if id(module) in _modules_in([owner]) or id(owner) in _modules_in([module]):
            return Target((owner,))
    return None


def _size(module: nn.Module) -> int:
    return len(_modules_in([module]))


def _has_shape(tensor: object) -> bool:
    return not isinstance(tensor, nn.UninitializedParameter)


def _live_modules() -> list[nn.Module]:
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, nn.Module)}
    return [one for one in objects if type(one) in kinds and "_modules" in vars(one)]


def _running_modules() -> list[nn.Module]:
    """Those with a method on the stack, outermost first."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    selves = (one.f_locals.get("self") for one in reversed(frames) if "self" in one.f_code.co_varnames[:1])
    return [one for one in selves if isinstance(one, nn.Module)]


def _modules_in(parts: Iterable[nn.Module]) -> set[int]:
    return {id(module) for part in parts for module in part.modules()}


def _parameter_ids(module: nn.Module) -> set[int]:
    """Those that an optimizer would hold. After a forward pass, FSDP2 may show gathered ones instead."""
    return {*map(id, nn.Module.parameters(module)), *map(id, fsdp.sharded_parameters(module))}
