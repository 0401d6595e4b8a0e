"""Follow a loop from its last backward pass to the end of the optimizer's step."""

import math
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from zmoe_lab.events import PhaseEnded, PhaseStarted
from zmoe_lab.tracing.probes.sampling import TracedShard
from zmoe_lab.tracing.recorder import Claims, Recorder
from zmoe_lab.tracing.sources.patching import Patches
from zmoe_lab.tracing.sources.pytorch.clipping import ClipWatcher
from zmoe_lab.tracing.sources.pytorch.scaler import ScalerWatcher
from zmoe_lab.tracing.sources.pytorch.window import Window, tensors_of


def is_dummy_step() -> bool:
    """Whether torch.distributed.checkpoint is stepping an optimizer, only so that it creates its state.

    The gradients and the learning rate are zero in that step, so it is no training.
    """
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in frames)


class UpdateWatcher:
    def __init__(self, optimizer: Optimizer, recorder: Recorder, patches: Patches) -> None:
        self._optimizer, self._recorder = optimizer, recorder
        self._guarded = partial(patches.guarded, "updates")
        self._window = Window(recorder, optimizer)
        self._clip = ClipWatcher(
            recorder, patches, self._window, partial(self._read_gradients, will_unscale=True)
        )
        self._scaler = ScalerWatcher(optimizer, patches, self._clip.around_unscale, self._around_scaler)
        self._stepped_elsewhere: set[int] = set()  # the `id`s of parameters that other optimizers hold
        self._depth = 0  # of calls to `optimizer.step`, since a subclass may call its parent's
        self._in_closure = False
        self._begin_window()

        undo = recorder.source.undo
        eager = torch.compiler.disable  # the loop may have compiled `optimizer.step`
        self._hook = optimizer.register_step_pre_hook(eager(self._before_step))
        undo += [self._hook.remove, optimizer.register_step_post_hook(eager(self._after_step)).remove]
        undo.append(register_optimizer_step_post_hook(eager(self._after_any_step)).remove)

    def _begin_window(self) -> None:
        self.micro = 0
        self._reduced_by_framework = True
        self._read_scaled = False  # the gradient still had the loss scale in it when we read it
        self._updating = self._ran = False
        self._overflow: Tensor | None = None
        self._clip.begin_window()
        self._scaler.begin_window()

    def is_updating(self) -> bool:
        """Whether a call of the model belongs to the update, as those of LBFGS's line search do."""
        if self._depth and not self._in_closure:  # the last `step` raised, and the program went on
            self._depth = 0
            self._begin_window()
        return self._updating

    def before_backward(self, loss: Tensor | None) -> None:
        # A hook that the user adds later may change the gradients, so ours stays the last.
        hooks = self._optimizer._optimizer_step_pre_hooks
        hooks[self._hook.id] = hooks.pop(self._hook.id)
        self._clip.before_backward()
        backward = self._recorder.autograd.current
        backward.seed, backward.seed_in_loss = self._scaler.seed_of(loss), True
        with self._recorder.reading():
            self._window.look()

    def after_backward(self, reduced_by_framework: bool) -> None:
        passes = self._recorder.autograd.passes
        if not passes[-1].gradients:  # it was another model's
            passes.pop()
            return
        self.micro += 1
        self._reduced_by_framework = reduced_by_framework
        with self._recorder.reading():
            self._window.add(passes[-1])

    def _read_gradients(self, shards: list[TracedShard], will_unscale: bool) -> None:
        recorder, self._read_scaled = self._recorder, not self._scaler.unscaled
        with recorder.reading() as probe:
            self._window.look()
            probe.forget_reduced()
            unscale = 1 / self._scaler.scale() if will_unscale and self._read_scaled else 1.0
        if "updates" not in recorder.info.lacks:
            recorder.reduced(((shard, shard.param.grad) for shard in shards), unscale)

    def _around_scaler(self, step: Callable[[], Any]) -> Any:
        self._guarded(self._begin_update)(will_unscale=True)
        result = step()
        if self._updating:  # the optimizer's own hook has not ended the step, so it was skipped
            self._end_update()
        return result

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dummy_step():
            return None
        self._depth += 1
        if self._depth > 1:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self._guarded(self._before_update)()

        def watched(*given: Any, **named: Any) -> Any:
            """Forward and backward run in here, as under Lightning, so the update begins afterwards."""
            self._in_closure = True
            try:
                loss = closure(*given, **named)
            finally:
                self._in_closure = False
            self._guarded(self._before_update)()
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": watched}
        return (args[0], watched, *args[2:]), kwargs

    def _before_update(self) -> None:
        if not self._ran:
            self._ran = True
            self._begin_update(will_unscale=False)
            # A fused optimizer is given these two, and does the GradScaler's work itself.
            scale = getattr(self._optimizer, "grad_scale", None)
            self._overflow = getattr(self._optimizer, "found_inf", None)
            with self._recorder.reading() as probe:
                probe.read_handed(1.0 if scale is None else 1 / float(scale))

    def _begin_update(self, will_unscale: bool) -> None:
        if self._updating:
            return
        recorder, stepped = self._recorder, self._window.stepped()
        self._updating = True
        recorder.on_event(PhaseStarted("step", recorder.step, max(self.micro - 1, 0)))
        if (clip := self._clip.settle()) is None:
            self._read_gradients(stepped, will_unscale)
        with recorder.reading() as probe:
            scale = self._scaler.scale() if will_unscale or self._scaler.unscaled or clip else 1.0
            norm, limit = clip or (math.nan, self._clip.early_limit)
            # A loop may clip scaled gradients on purpose, with a limit that is scaled alike.
            if self._read_scaled and scale >= 1024 and limit >= scale / 100:
                norm, limit = norm / scale, limit / scale
            recorder.claims = Claims(norm, limit, scale)
            idle = {id(shard.param) for shard in stepped if shard.param.grad is None}
            probe.read_before(self._optimizer, skipped=idle)
        self._note_holders(stepped)

    def _note_holders(self, stepped: list[TracedShard]) -> None:
        by_param = self._window.by_param
        strangers = [one for one in tensors_of(self._optimizer) if id(one) not in by_param]
        unused = [one.shape for one in strangers if one.requires_grad and one.grad is None]
        if strangers and not stepped and not unused:
            why = "The optimizer works on copies of the parameters, to which the loop hands the gradients."
            self._recorder.info.lacks.setdefault("updates", why)
        held = dict.fromkeys(self._stepped_elsewhere, "other") | {id(one.param): "traced" for one in stepped}
        loose = [one for key, one in by_param.items() if key not in held and one.param.grad is not None]
        # An unused tensor is taken for an old copy of a parameter if their shapes or their numbers agree.
        copied = len(loose) == len(unused) or all(one.shape in unused for one in loose)
        held |= {id(one.param): "copy" for one in loose if copied}
        self._recorder.arrivals.optimizers = {
            one.name: held.get(key, "none") for key, one in by_param.items()
        }

    def _after_step(self, *_: object) -> None:
        self._depth = max(self._depth - 1, 0)
        if not self._depth and self._updating:
            self._end_update()

    def _after_any_step(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer is not self._optimizer and not self._depth and not is_dummy_step():
            self._stepped_elsewhere |= set(map(id, tensors_of(optimizer)))
            self._window.mark_spent()
            self._clip.early_limit = 0.0

    def _end_update(self) -> None:
        recorder = self._recorder
        self._guarded(self._measure_update)()
        micro = max(self.micro - 1, 0)
        self._begin_window()
        self._guarded(recorder.on_event)(PhaseEnded("step", recorder.step, micro))

    def _measure_update(self) -> None:
        recorder = self._recorder
        with recorder.reading() as probe:
            recorder.claims.skipped = not self._ran or (self._overflow is not None and bool(self._overflow))
            probe.read_after()
            probe.read_working("after")
            self._window.close(self._scaler.scale(), self._read_scaled, self._reduced_by_framework)
