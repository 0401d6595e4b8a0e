"""The training step. Start reading here, with `forward`, `backward` and `step`.

The micro-batches that make one optimizer step are called an accumulation window.

`self.zero` is ZeRO: the `ShardedModel` of zero/model.py, which holds the tensors. `self.parts` has the small
functions that a user may replace, such as the divisor. An `accelerator` wraps the device: its `backward` is
`loss.backward()`, and its `label` names work for a tracer. You can skip `self._guard`, which looks for
mistakes in the user's loop, and `_phase` and `_emit`, which inform a tracer.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from zmoe_lab import events
from zmoe_lab.comm import world
from zmoe_lab.device import Accelerator
from zmoe_lab.engine import patches
from zmoe_lab.engine.checkpoint import Checkpointing
from zmoe_lab.engine.config import Config
from zmoe_lab.engine.guard import LoopGuard
from zmoe_lab.engine.parts import Parts
from zmoe_lab.engine.settings import Settings
from zmoe_lab.moe import MoE
from zmoe_lab.optim import LossScaler
from zmoe_lab.zero.core import precision
from zmoe_lab.zero.core.shard import Shard
from zmoe_lab.zero.memory import MemoryMeter, ModelState
from zmoe_lab.zero.sharding import shard_model


class Engine(Checkpointing):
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
        super().__init__()
        self.module, self.optimizer, self.lr_scheduler = module, optimizer, lr_scheduler
        self.config, self.settings, self.parts = config, settings, parts
        self.accelerator, self.device = accelerator, accelerator.device
        self.global_rank, self.world_size = world.rank(), world.size()
        self.hooks = events.Hooks()
        self.scaler = LossScaler(**asdict(settings.loss_scale))
        self.global_steps = self.skipped_steps = self.micro = 0
        self._forced_boundary: bool | None = None
        self._applied = self._no_sync = False
        self._dropped_at: int | None = None  # the micro-batch after whose backward `zero_grad` came
        self._norm: float | None = None

        self.zero = shard_model(
            module, optimizer, settings.zero, settings.dtypes, parts.bucket_rule, accelerator, self.hooks
        )
        self.shards = self.zero.shards
        self._meter = MemoryMeter(self.zero)
        self._guard = LoopGuard(self)
        patches.install()
        for name, layer in module.named_modules():
            if isinstance(layer, MoE):
                layer.attach(name or "MoE", self.hooks, parts.gate)
        self._biased = [one for one in module.modules() if isinstance(one, MoE) and one.balancer is not None]
        self._is_built = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.settings.cast_inputs:
            args, kwargs = precision.cast((args, kwargs), self.settings.dtype)
        autocast = self._guard.autocast()
        phase = self._phase("forward", inputs=(args, kwargs))
        with phase, autocast, self._guard.explaining_errors(), self.zero.forward_pass((args, kwargs)):
            return self.module(*args, **kwargs)

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Add this micro-batch's gradient to the window's. Do not divide the loss yourself.

        With `scale_wrt_gas=False` the micro-batches are summed instead of averaged. As in DeepSpeed, the
        result is the loss divided by the accumulation steps. It is only for logging.
        """
        self._guard.before_backward(loss)
        steps = self.settings.accumulation_steps if scale_wrt_gas else 1

        def divisor_of(shard: Shard) -> float:  # by default `divisor` in zero/core/reducer.py
            return self.parts.divisor(self.world_size, shard.layout.ep_size, steps, shard.kind == "expert")

        scale = self.zero.loss_scale = self.scaler.scale  # 1, except in fp16
        ends_window = self.is_gradient_accumulation_boundary() and not self._no_sync
        self._dropped_at = None
        with self._phase("backward", loss, scale_wrt_gas):
            try:
                # In fp16 the loss is scaled up, so that small gradients do not round to 0.
                scaled = loss if scale == 1 else loss.float() * scale
                self.zero.backward(scaled, divisor_of, ends_window, retain_graph)
            except BaseException:
                self._start_window()  # half a backward pass must never reach the optimizer
                raise
            self._guard.after_backward(engine_counts=steps > 1 and self._forced_boundary is None)
        return loss.detach() / steps if steps > 1 else loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call after every `backward`. The weights change only at the end of an accumulation window."""
        self._guard.check_optimizer()
        if self._dropped_at is not None:
            self._pass_dropped_batch(self._dropped_at)
        elif self.is_gradient_accumulation_boundary():
            step_scheduler = self._guard.before_update(lr_kwargs or {})
            self._end_window(step_scheduler)
        else:
            self._guard.after_micro_batch()
            self.micro, self._applied = self.micro + 1, False

    def _end_window(self, step_scheduler: Callable[[], None]) -> None:
        self._applied, skipped_before = False, self.skipped_steps
        try:
            with self._phase("step"):
                self._apply_gradients()
                if self._applied:
                    step_scheduler()
        finally:
            if self._applied or self.skipped_steps > skipped_before:  # even if an error came after that
                self.global_steps += 1
            self._start_window()

    def _apply_gradients(self) -> None:
        scale, limit = self.zero.loss_scale, self.settings.gradient_clipping
        norm = self._norm = self._global_norm() / scale
        # One non-finite element on any rank spoils the norm on all, so they skip together.
        usable = self._is_usable(norm)
        # By default `clip_factor` in zero/core/norm.py. The limit is 1 unless the config sets it; 0 is off.
        clip = self.parts.clip(norm, limit) if usable and limit > 0 else 1.0
        self._emit(events.NormComputed, norm, limit, clip, scale)
        self.scaler.update(overflow=not usable)
        vars(self.optimizer).update(overflow=not usable, cur_scale=self.scaler.scale)  # scripts read these
        if not usable:
            self.skipped_steps += 1
            self._emit(events.StepSkipped, scale, self.scaler.scale)
            return
        self.zero.update(grad_scale=clip / scale)  # one multiplication clips and undoes the loss scale
        self._applied = True
        for layer in self._biased:  # the MoE layers that balance their experts by a bias
            layer.update_bias()
        self._emit(events.WeightsUpdated)

    def _global_norm(self) -> float:
        with self.accelerator.label("norm"):
            # By default `global_norm` in zero/core/norm.py, which adds up all ranks' sums of squares.
            norm = self.parts.norm(self.zero.norm_shares(), self.device)
        return float(norm)  # a deliberate wait: the host decides whether to skip

    def _is_usable(self, norm: float) -> bool:
        return math.isfinite(norm)

    def _start_window(self) -> None:
        self.micro, self._dropped_at = 0, None
        self.zero.start_window()
        for layer in self._biased:
            layer.forget_load()
        self._guard.reset()

    # That is the whole step. The rest is DeepSpeed's other methods, and helpers.

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Between `backward` and `step`, throw the window away. Elsewhere it is harmless: `step` clears."""
        if self._guard.awaits_step:
            micro = self.micro
            self._start_window()
            self._dropped_at = micro

    def _pass_dropped_batch(self, micro: int) -> None:
        """`step` came after `zero_grad`. As in PyTorch, nothing is applied and the loop keeps its place."""
        self.micro, self._dropped_at, self._applied = micro, None, False
        self.micro = 0 if self.is_gradient_accumulation_boundary() else micro + 1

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
        self, phase: events.Phase, loss: Tensor | None = None, averaged: bool = True, inputs: object = None
    ) -> Iterator[None]:
        self._emit(events.PhaseStarted, phase, self.global_steps, self.micro, loss, averaged, inputs)
        yield
        self._emit(events.PhaseEnded, phase, self.global_steps, self.micro)

    def _emit(self, kind: Callable[..., events.Event], *fields: object) -> None:
        """Tell the listeners, such as a tracer, if there are any."""
        if self.hooks:
            self.hooks.emit(kind(*fields))

    def __setattr__(self, name: str, value: Any) -> None:
        """Scripts often call the engine `model`, so an attribute that only the model has is set there."""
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
