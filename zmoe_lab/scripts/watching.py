"""Find what a script trains, trace it from the first step, and stop the script after enough steps.

The recording begins as the script first calls a module that an engine or an optimizer trains. That call may
only be a trial, made before the model is moved, wrapped or sharded. So until a backward pass has reached the
model, the recording begins again whenever the model has changed.
"""

import sys
import threading
import traceback
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from zmoe_lab.comm import launchers
from zmoe_lab.device.observer import code_at
from zmoe_lab.scripts.hand_updates import HandUpdates
from zmoe_lab.scripts.progress import Progress
from zmoe_lab.tracing.assembly import outbox
from zmoe_lab.tracing.assembly.chunk import Chunk
from zmoe_lab.tracing.errors import error_text
from zmoe_lab.tracing.live import stacks
from zmoe_lab.tracing.outermost_calls import OutermostCalls
from zmoe_lab.tracing.peaks import with_own_peaks
from zmoe_lab.tracing.probes.wrapping import wrap
from zmoe_lab.tracing.recorder import Recorder
from zmoe_lab.tracing.recording import DEFAULT_MAX_BYTES, Recording
from zmoe_lab.tracing.sources import search, source_for
from zmoe_lab.tracing.sources.pytorch.update import is_dummy_step
from zmoe_lab.tracing.sources.pytorch.window import tensors_of

_PATIENCE = 3  # steps of another optimizer, before the traced one is taken for a leftover
_MOST_STOPS = 3  # a script that goes on after so many catches everything


class EnoughSteps(BaseException):
    """Ends the script. Like KeyboardInterrupt, it passes through `except Exception`."""


class _Running(NamedTuple):
    target: search.Target
    state: object  # of the target's model, as the recording began
    recorder: Recorder
    recording: Recording


class Watcher:
    """`send` is given each chunk, and each change of `progress`. `leave` ends a script that will not stop."""

    def __init__(
        self, steps: int | None, folder: Path | None, send: Callable[[Chunk | Progress], object],
        leave: Callable[[], NoReturn],
    ) -> None:  # fmt: skip
        self._steps, self._folder, self._send, self._leave = steps, folder, send, leave
        self.progress = Progress(launchers.place().rank or 0)
        self.steps_traced = 0
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._steps_of: Counter[int] = Counter()  # by the optimizer's `id`, traced or not
        self._tried: set[object] = set()  # the searches that have been made, since each takes a while
        self._last_called: Callable[[], nn.Module | None] = lambda: None
        self._running: _Running | None = None
        self._settled = self._enough = False
        self._trains_in_eval_mode = False
        self._stops = 0

        self._calls = OutermostCalls(self._on_call)
        self._calls.start()
        self._by_hand = HandUpdates(self._before_bare_backward)
        wrap(Optimizer, "__init__", self._around_new_optimizer, [])
        register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))
        outbox.stops.append(self.end)  # another thread calls it if the script hangs

    def _around_new_optimizer(self, init: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        init(*args, **kwargs)
        self._optimizers.append(weakref.ref(args[0]))
        self._by_hand.stop()

    def _before_bare_backward(self) -> None:
        """The script has no optimizer so far. If it changes the weights itself, those are its steps."""
        updates = self._by_hand.count(self._last_called())
        self.progress.ran_backward, self.progress.by_hand = True, updates > 0
        if self._steps and updates >= self._steps:
            self._stop_script()

    def _on_call(self, module: nn.Module) -> None:
        if not any(one.requires_grad for one in nn.Module.parameters(module)):
            return
        if self._enough:
            # Only training is sure to bring every rank here. One rank may evaluate while the others wait.
            if module.training or self._trains_in_eval_mode:
                self._stop_script()
        elif self._settled or self.steps_traced or (self._running and self._running.recorder.autograd.passes):
            self._calls.stop()
        else:
            self._last_called, self._trains_in_eval_mode = weakref.ref(module), not module.training
            optimizers = [one for ref in self._optimizers if (one := ref()) is not None]
            key = id(module), len(self._optimizers), search.state_of(module)
            self._search(key, lambda: search.from_call(module, optimizers), replaces_any=False)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Lightning's first forward pass runs inside this step, and a compiled one was not seen at all."""
        if self.progress.ended or self.steps_traced or is_dummy_step():
            return
        if self._running:
            traced = self._running.target.optimizer
            if traced in (None, optimizer) or self._steps_of[id(optimizer)] < _PATIENCE:
                return
        last = self._last_called()
        self._search(id(optimizer), lambda: search.from_step(optimizer, last), replaces_any=True)
        self._settled = self._running is not None

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if is_dummy_step():
            return
        self._steps_of[id(optimizer)] += 1
        if self._running:
            return self._note_other(optimizer, self._running)
        if not self.progress.refusal:
            self.progress.refusal = (
                f"{type(optimizer).__name__} holds no parameter of any nn.Module, and only a module's "
                "training can be traced."
            )
            self._send(self.progress)
        # In a pipeline, this is the only place that every rank reaches with no help from the others.
        if self._steps and self._steps_of[id(optimizer)] >= self._steps:
            self._stop_script()

    def _note_other(self, optimizer: Optimizer, running: _Running) -> None:
        """Say what the trace leaves out. The optimizers inside an engine or a wrapper are part of it."""
        traced, notes = running.target.optimizer, running.recorder.info.notes
        if traced is None or traced is optimizer or self._steps_of[id(optimizer)] > 1:
            return
        note = f"The script also steps another optimizer ({type(optimizer).__name__}), which is not checked."
        if note not in notes and not {*map(id, tensors_of(optimizer))} <= {*map(id, tensors_of(traced))}:
            notes.append(note)

    def _search(self, key: object, find: Callable[[], search.Target | None], replaces_any: bool) -> None:
        if key in self._tried:
            return
        self._tried.add(key)
        try:
            if (target := find()) is None:
                return
            state = [id(target.optimizer), *((id(part), search.state_of(part)) for part in target.parts)]
            if self._running:
                earlier, earlier_state, _, recording = self._running
                if state == earlier_state or not (replaces_any or target.overlaps(earlier)):
                    return
                self._running, self.progress.run_id = None, ""
                recording.stop()
            self._begin(target, state)
        except Exception as error:  # whatever keeps us from tracing, the script goes on
            refused = isinstance(error, TypeError | ValueError)
            self.progress.refusal = str(error) if refused else f"The tracer failed with {error!r}."
            self._send(self.progress)

    def _begin(self, target: search.Target, state: object) -> None:
        self._by_hand.stop()
        recorder = Recorder(with_own_peaks(source_for(target.model(), target.optimizer)), DEFAULT_MAX_BYTES)
        # Processes that have not joined each other all take themselves for rank 0, so only one may save.
        folder = self._folder if recorder.rank == self.progress.rank else None
        self._running = _Running(target, state, recorder, Recording(recorder, folder, DEFAULT_MAX_BYTES))
        site = stacks.user_site(traceback.walk_stack(sys._getframe()))
        self.progress = Progress(self.progress.rank, str(target), site, recorder.info.run_id)
        self._send(self.progress)
        for chunk in recorder.log.chunks():
            self._send(chunk)
        recorder.listeners.append(self._on_chunk)

    def _on_chunk(self, chunk: Chunk) -> None:
        if self.progress.rank == chunk.rank and self.progress.run_id:
            self._send(chunk)
        if self.progress.ended or not self._running:
            return
        self.steps_traced += 1
        # The step's last lines, such as `loss.item()`, are still to come. So stop as the next one begins.
        if self.steps_traced == self._steps:
            self._enough = True
            self._calls.start()
            wrap(torch.autograd, "backward", self._around_backward, [])  # if no module call is seen

    def _around_backward(self, backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> NoReturn:
        self._stop_script()

    def _stop_script(self) -> NoReturn:
        self._stops += 1
        if self._stops > _MOST_STOPS:
            self._leave()
        if self._running:  # an engine may have begun a phase already, which is no sign of trouble
            self._running.recorder.timeline.phase = ""
        self.progress.stopped = True
        outbox.flush()  # this also ends the script's own recordings, as if it had stopped them
        raise EnoughSteps

    def end(self, error: BaseException | None) -> None:
        """The script has ended, with this error if any. From another thread, it means that it hangs."""
        if self.progress.ended:
            return
        self.progress.ended = True
        main = threading.main_thread()
        if self._running:
            self.progress.ran_backward = bool(self._running.recorder.autograd.passes)
            with suppress(Exception):  # the script's own error is the one to report
                self._running.recording.__exit__(type(error), error, None)
        elif error or threading.current_thread() is not main:
            stack = (
                [*traceback.walk_tb(error.__traceback__)][::-1] if error else stacks.stack_of(main.ident or 0)
            )
            site = stacks.user_site(stack)
            self.progress.ending = {
                "how": "raised" if isinstance(error, Exception) else "interrupted",
                "error": error_text(error) if error else "",
                "site": site,
                "code": code_at(site),
            }
        self._send(self.progress)
