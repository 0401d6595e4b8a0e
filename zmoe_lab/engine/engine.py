"""The training step. Start reading here: `forward`, `backward` and `step` tell the whole story."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from zmoe_lab import events
from zmoe_lab.comm import world
from zmoe_lab.device import Accelerator
from zmoe_lab.engine.checkpoint import Checkpointing
from zmoe_lab.engine.config import Config
from zmoe_lab.engine.forward import explaining_errors, precision_context
from zmoe_lab.engine.habits import LoopGuard
from zmoe_lab.engine.parts import Parts
from zmoe_lab.engine.queries import Queries
from zmoe_lab.engine.schedule import SchedulerStepper
from zmoe_lab.engine.settings import Settings
from zmoe_lab.moe import MoE
from zmoe_lab.optim import LossScaler
from zmoe_lab.zero import changes
from zmoe_lab.zero.loading import watch_loads
from zmoe_lab.zero.memory import MemoryMeter, ModelState
from zmoe_lab.zero.model import ShardedModel
from zmoe_lab.zero.norm import local_shares
from zmoe_lab.zero.shard import Shard
from zmoe_lab.zero.sums import GradientSums


class Engine(Queries, Checkpointing, nn.Module):
    """Made by `initialize`. Attributes that it lacks, such as `generate`, are looked up on the model."""

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        lr_scheduler: Any,
        config: Config,
        settings: Settings,
        parts: Parts,
        accelerator: Accelerator,
    ) -> None:
        nn.Module.__init__(self)
        self.module, self.optimizer, self.lr_scheduler = module, optimizer, lr_scheduler
        self.config, self.settings, self.parts = config, settings, parts
        self.accelerator, self.device = accelerator, accelerator.device
        self.global_rank, self.world_size = world.rank(), world.size()
        self.hooks = events.Hooks()
        self.scaler = LossScaler(**asdict(settings.loss_scale))
        self.global_steps = self.skipped_steps = 0
        self.micro = 0  # the micro-batch within the accumulation window
        self._forced_boundary: bool | None = None
        self._applied = self._no_sync = False
        self._backwards = 0  # that asked for the average, since the last call of `step`
        self._dropped_at: int | None = None  # the micro-batch after whose backward `zero_grad` came
        self._norm: float | None = None

        accumulates = settings.accumulation_steps > 1
        sums = GradientSums(
            settings.zero, accelerator, accumulates, settings.communication_dtype, settings.accumulation_dtype
        )
        self.zero = ShardedModel(
            module, settings.dtype, settings.buffer_dtype, settings.zero, sums, parts.bucket_rule,
            accelerator, self.hooks,
        )  # fmt: skip
        self.zero.handles += watch_loads(module)
        self.shards = self.zero.shards
        self._meter = MemoryMeter(self.zero)
        self._loop = LoopGuard(self.zero, settings.gradient_clipping, self.zero_grad)
        self._schedule = SchedulerStepper()
        if optimizer is not None:
            self.zero.train_with(optimizer)
        for name, layer in module.named_modules():
            if isinstance(layer, MoE):
                layer.attach(name or "MoE", self.hooks, parts.gate)
        self._is_built = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        dtype = self.settings.dtype
        if self.settings.cast_inputs:
            args, kwargs = tree_map_only(
                Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs)
            )
        autocast = precision_context(self.settings, self.device)
        with self._phase("forward"), autocast, explaining_errors(self.module, self.zero, dtype):
            try:
                return self.module(*args, **kwargs)
            finally:
                self.zero.visits.unwind()

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Add this micro-batch's gradient to the window's. Do not divide the loss yourself.

        With `scale_wrt_gas=False` the micro-batches are summed instead of averaged. Returns the loss's
        share of the window's objective, as DeepSpeed does.
        """
        self._require_optimizer()
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise ValueError(
                "engine.backward needs a one-element loss tensor, computed with gradients enabled."
            )
        self.zero.refuse_changes(self)
        steps = self.settings.accumulation_steps if scale_wrt_gas else 1

        def divisor_of(shard: Shard) -> float:
            return self.parts.divisor(self.world_size, shard.layout.ep_size, steps, shard.kind == "expert")

        scale = self.zero.loss_scale = self.scaler.scale
        last = self.is_gradient_accumulation_boundary() and not self._no_sync
        self.zero.awaits_step, self._dropped_at = False, None
        with self._phase("backward", loss, scale_wrt_gas):
            try:
                scaled = loss if scale == 1 else loss.float() * scale  # lifts fp16 gradients clear of zero
                self.zero.backward(scaled, divisor_of, last, retain_graph)
            except BaseException:
                self._start_window()  # half a backward pass must never reach the optimizer
                raise
            self.zero.awaits_step = True
        self._backwards += steps > 1 and self._forced_boundary is None
        return loss.detach() / steps if steps > 1 else loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call after every `backward`. The weights change only at the end of an accumulation window."""
        self._require_optimizer()
        if self._dropped_at is not None:  # as in PyTorch, the loop keeps its place and nothing is applied
            self.micro, self._dropped_at, self._applied = self._dropped_at, None, False
            self.micro = 0 if self.is_gradient_accumulation_boundary() else self.micro + 1
            return
        if not self.is_gradient_accumulation_boundary():
            self._count_micro_batch()
            return
        if not self.zero.reducer.is_reduced:
            raise RuntimeError(
                "engine.step() has no reduced gradient to apply: call engine.backward(loss) before each "
                "step, and make a window's last call outside no_sync()."
            )
        self.zero.refuse_new_data()
        changes.refuse_stray_gradients(self.zero.trained)
        step_scheduler = self._schedule.prepare(self.lr_scheduler, self.global_steps, lr_kwargs or {})

        self.zero.awaits_step = self._applied = ended = False
        try:
            with self._phase("step"):
                self._apply_gradients()
                if self._applied:
                    step_scheduler()
            ended = True
        finally:
            self.global_steps += ended or self._applied  # an update counts, whatever went wrong after it
            self._start_window()

    def _count_micro_batch(self) -> None:
        if self._backwards == self.settings.accumulation_steps:
            warnings.warn(
                f"engine.step() came after {self._backwards} backward passes, and counts them as one "
                "micro-batch. The engine does the accumulating: call engine.step() after every micro-batch.",
                stacklevel=3,
            )
        self.micro, self._backwards = self.micro + 1, 0
        self.zero.awaits_step = self._applied = False

    def _apply_gradients(self) -> None:
        scale, limit = self.zero.loss_scale, self.settings.gradient_clipping
        norm = self._norm = self._global_norm() / scale
        # One non-finite element on any rank spoils the norm on all, so they skip together.
        usable = self._is_usable(norm)
        clip = self.parts.clip(norm, limit) if usable and limit > 0 else 1.0
        self.hooks.emit(events.NormComputed(norm, limit, clip, scale))
        self.scaler.update(overflow=not usable)
        if not usable:
            self.skipped_steps += 1
            self.hooks.emit(events.StepSkipped(scale, self.scaler.scale))
            return
        self.zero.update(grad_scale=clip / scale)
        self._applied = True
        self.hooks.emit(events.WeightsUpdated())

    def _global_norm(self) -> float:
        reducer = self.zero.reducer
        reducer.sums.settle()
        with self.accelerator.label("norm"):
            norm = self.parts.norm(local_shares(reducer.buckets), self.device)
        return float(norm)  # a deliberate wait: the host decides whether to skip

    def _is_usable(self, norm: float) -> bool:
        return math.isfinite(norm)

    def _start_window(self) -> None:
        self.micro, self._backwards, self._dropped_at = 0, 0, None
        self.zero.end_window()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Between `backward` and `step`, throw the window away. Elsewhere it is harmless: `step` clears."""
        if self.zero.awaits_step:
            micro = self.micro
            self._start_window()
            self._dropped_at = micro

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Takes the model's keys, as `full_state_dict` gives them, or the engine's, which add "module."."""
        own = self.module.state_dict(keep_vars=True)
        if sum(f"module.{key}" in state_dict for key in own) > sum(key in state_dict for key in own):
            return super().load_state_dict(state_dict, strict, assign)
        return self.module.load_state_dict(state_dict, strict, assign)

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` will change the weights."""
        if self._forced_boundary is not None:
            return self._forced_boundary
        return self.micro + 1 >= self.settings.accumulation_steps

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Decide yourself, before each `backward`, whether it ends the window. None goes back to counting."""
        self._forced_boundary = is_boundary

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward pass inside does not end the window, so stages 0 and 1 send nothing for it."""
        before, self._no_sync = self._no_sync, True
        try:
            yield
        finally:
            self._no_sync = before

    def get_global_grad_norm(self) -> float | None:
        """The last optimizer step's norm, before clipping; None until there has been one."""
        return self._norm

    def was_step_applied(self) -> bool:
        """Whether the last call of `step` changed the weights."""
        return self._applied

    def memory(self) -> dict[str, ModelState]:
        """This rank's bytes of model state, on the "device" and on the "host"."""
        return self._meter.read()

    def subscribe(self, callback: Callable[[events.Event], object]) -> Callable[[], None]:
        """Call `callback` with every event of the engine and its device. Returns the way to stop."""
        endings = self.hooks.subscribe(callback), self.accelerator.hooks.subscribe(callback)

        def unsubscribe() -> None:
            for end in endings:
                end()

        return unsubscribe

    @contextmanager
    def _phase(
        self, phase: events.Phase, loss: Tensor | None = None, averaged: bool = True
    ) -> Iterator[None]:
        self.hooks.emit(events.PhaseStarted(phase, self.global_steps, self.micro, loss, averaged))
        yield
        self.hooks.emit(events.PhaseEnded(phase, self.global_steps, self.micro))

    def _require_optimizer(self) -> None:
        if self.optimizer is None:
            raise RuntimeError(
                'This engine cannot train: pass an optimizer to initialize, or add "optimizer" to the config.'
            )
        self.zero.require_undissolved()
        if self.zero.updater is None or self.optimizer is not self.zero.updater.optimizer:
            raise RuntimeError(
                "engine.optimizer was replaced, but only the one that initialize got holds the shards. "
                f"Change that one's param_groups, or {changes.START_AGAIN}."
            )
        changes.refuse_foreign_tensors(self.optimizer, list(self.zero.updater.masters.values()))

    def __setattr__(self, name: str, value: Any) -> None:
        """What is read from the model is set on it too. Scripts often call the engine `model`."""
        is_own = name == "module" or name in vars(self) or hasattr(type(self), name)
        if "_is_built" in vars(self) and not is_own and hasattr(self.module, name):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
        try:
            return getattr(self.module, name)
        except AttributeError as error:
            if hasattr(type(self.module), name):  # a property of the model's has failed
                raise
            raise AttributeError(
                f"Neither zmoe_lab's Engine nor its {type(self.module).__name__} has the attribute {name!r}. "
                "docs/engine.md lists which of DeepSpeed's the engine has."
            ) from error
