"""Stage 3: gather a module's parameters when it runs, in forward and again in backward.

Forward hooks hold the parameters for the length of each module call, and note the call on a tape,
stamped with autograd's sequence numbers. Backward runs its nodes in falling sequence number, so it
plays the tape in reverse: gather where a call ended, release where it began.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.hooks import RemovableHandle

from zmoe_lab.device import Accelerator
from zmoe_lab.events import Hooks
from zmoe_lab.zero.gather import Gatherer
from zmoe_lab.zero.placeholder import ReleasedParameterError
from zmoe_lab.zero.replay import Replay, Tape, Visit
from zmoe_lab.zero.residency import Residency
from zmoe_lab.zero.settings import ZeroSettings
from zmoe_lab.zero.shard import Shard, State
from zmoe_lab.zero.stored import guard_views, viewed_shard


@dataclass
class ForwardPass:
    """One outermost call. The last one of the same module is the best guess at what it will use."""

    predicted: list[Shard]
    used: list[Shard]
    remaining: int  # elements still to be used, as far as is known
    on_track: bool = True

    def use(self, shards: Sequence[Shard]) -> Iterator[Shard]:
        """Note that `shards` are used now, and return those that should follow."""
        done = len(self.used)
        self.on_track &= self.predicted[done : done + len(shards)] == list(shards)
        self.used += shards
        self.remaining -= sum(shard.numel for shard in shards)
        return islice(self.predicted if self.on_track else (), len(self.used), None)


class _EngineHook(partial[Any]):
    """A copy of the module has whole weights and no engine, so there this hook does nothing."""

    def __reduce__(self) -> Any:
        return partial, (_do_nothing,)


def _do_nothing(*_: object) -> None:
    pass


class Visits:
    def __init__(self, owner: object, settings: ZeroSettings, accelerator: Accelerator, hooks: Hooks) -> None:
        self._owner = owner  # a module whose weights are sharded must keep them alive, through its hooks
        self.residency = Residency(settings, Gatherer(accelerator, hooks, self._on_use))
        self.tape = Tape()
        self.replay: Replay | None = None  # set during backward
        self._shards: dict[int, Shard] = {}
        self._calls: list[Visit] = []  # the modules that are running, outermost first
        self._last_order: dict[str, list[Shard]] = {}
        self._forward = ForwardPass([], [], 0)

    def add(self, shard: Shard) -> None:
        self._shards[id(shard.param)] = shard
        self.residency.add(shard)

    def watch(self, model: nn.Module) -> list[RemovableHandle]:
        handles = []
        for name, module in model.named_modules():
            own = [self._shards[id(p)] for p in module.parameters(recurse=False) if id(p) in self._shards]
            enter = _EngineHook(self._enter, name or "the model", own)
            handles.append(module.register_forward_pre_hook(enter, prepend=True))
            handles.append(module.register_forward_hook(_EngineHook(self._leave), always_call=True))
        return handles

    def _enter(self, name: str, shards: list[Shard], module: nn.Module, args: Any) -> None:
        if not self._calls and self.replay is None:
            predicted = self._last_order.get(name, [])
            self._forward = ForwardPass(
                predicted, [], sum(s.numel for s in predicted or self._shards.values())
            )
        visit = Visit(name)
        self._calls.append(visit)
        if self.replay is None:
            self.tape.begin(visit)
        self._hold(visit, shards)

    def _on_use(self, param: nn.Parameter) -> None:
        """The running module reached for another module's parameter, as attention layers often do."""
        if self._calls:
            self._hold(self._calls[-1], [self._shards[id(param)]])

    def _hold(self, visit: Visit, shards: list[Shard]) -> None:
        if shards:
            upcoming = self._forward.use(shards) if self.replay is None else ()
            self.residency.hold(shards, upcoming, f"gathers {shards[0].name} to call {visit.name}")
            visit.shards += shards

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        visit = self._calls[-1]
        if visit.shards:
            output = _map_tensors(partial(self._make_safe, visit), output)
            guard_views(module, visit.shards)
        self._end_call()
        return output

    def _make_safe(self, visit: Visit, result: Tensor) -> Tensor:
        """Keep a module's result from reaching the memory of its parameters once that is gone."""
        if viewed_shard(_unwrapped(result)[-1], visit.shards) is not None:
            result = result.clone()
        for tensor in _unwrapped(result):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(partial(self._refuse_other_backward, visit))
        return result

    def _refuse_other_backward(self, visit: Visit, grads: object) -> None:
        if self.replay is None and any(shard.state is not State.WHOLE for shard in visit.shards):
            raise ReleasedParameterError(
                f"Backward reached {visit.name}, whose weights ZeRO-3 gathers only in its own engine's "
                "backward. Call engine.backward(loss), not loss.backward(); or do both forward and "
                "backward inside `with zl.GatheredParameters(model.parameters()):`."
            )

    def _end_call(self) -> None:
        visit = self._calls.pop()
        if self.replay is not None:  # activation checkpointing repeated the call; its backward is next
            self.replay.recomputed += visit.shards
            return
        self.tape.end(visit)
        # Before backward is here again, the rest of the model runs forward and backward.
        distance = 2 * max(self._forward.remaining, 0) if torch.is_grad_enabled() else float("inf")
        self.residency.let_go(visit.shards, distance)
        if not self._calls:
            self._last_order[visit.name] = self._forward.used
            self.residency.release_idle(kept_too=False)

    def unwind(self) -> None:
        """End the calls that an interrupt left open; torch runs no hook for it."""
        while self._calls:
            self._end_call()

    @contextmanager
    def whole(self, shards: Sequence[Shard]) -> Iterator[None]:
        """Hold `shards` for code outside any module. Backward can flow through what it computes."""
        visit = Visit("GatheredParameters", list(shards))
        if shards:
            self.residency.hold(shards, place=f"gathers {shards[0].name} for the user")
        self.tape.begin(visit)
        try:
            yield
        finally:
            self.tape.end(visit)
            self.residency.let_go(shards, spare_views=True)


def _unwrapped(tensor: Tensor) -> list[Tensor]:
    """`torch.vmap` and its kin each wrap a tensor. This is every layer, down to the one with the memory."""
    is_wrapper = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return [tensor, *(_unwrapped(torch._C._functorch.get_unwrapped(tensor)) if is_wrapper else ())]


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `function` throughout a module's output. The same object comes back if nothing changed."""
    if isinstance(value, Tensor):
        return function(value)
    leaves, structure = tree_flatten(value)
    if not structure.is_leaf():
        mapped = [_map_tensors(function, leaf) for leaf in leaves]
        unchanged = all(new is old for new, old in zip(mapped, leaves, strict=True))
        return value if unchanged else tree_unflatten(mapped, structure)
    if is_dataclass(value) and not isinstance(value, type):
        for field in fields(value):
            object.__setattr__(value, field.name, _map_tensors(function, getattr(value, field.name)))
    return value
