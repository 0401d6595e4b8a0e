"""On a GPU, only `torch.profiler` sees waits, copies and kernels. This decides when it runs.

It is slow and keeps every call in memory, so it runs for a few steps, and pauses whenever the job does
something other than train. The job's own profiler always comes first, and no error of ours reaches the job.
"""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._guards import CompileContext

from zmoe_lab.tracing.assembly.chunk import StepRows
from zmoe_lab.tracing.gpu.other_profilers import OtherProfilers
from zmoe_lab.tracing.gpu.rows import add_profile
from zmoe_lab.tracing.gpu.session import OWN_READS, Session, has_open_operator, mark, without_own_reads
from zmoe_lab.tracing.gpu.timer import INTERVAL_S, MainThreadTimer
from zmoe_lab.tracing.profiler import from_events

__all__ = ["PROFILED_STEPS", "GpuTimes", "add_profile", "without_own_reads"]

PROFILED_STEPS = 8
MOST_PASSES = 32  # forward and backward passes of one step
# Of the host's own work, so waiting for data or for the GPU costs nothing. A loop of plain Python makes
# millions of events a second, and each takes about 2 KB when the profiler stops.
LONGEST_GAP_S, LONGEST_PASS_S = 0.1, 2.0
_PATIENCE_S = 2.0

_UNSEEN = "Some waits, copies and kernels were not recorded, because "
_OTHER_PROFILER = _UNSEEN + "the job ran a profiler of its own. `zl.load_trace` opens what that one wrote."
_EVALUATION = _UNSEEN + "the profiler pauses for a forward pass without gradients."
_MANY_PASSES = _UNSEEN + f"only the first {MOST_PASSES} passes of a step are profiled."
_TOO_LONG = _UNSEEN + (
    f"the profiler pauses after {LONGEST_PASS_S:g} s of the host's work in a pass, or {LONGEST_GAP_S:g} s "
    "between two."
)
_COMPILING = _UNSEEN + "the profiler pauses when `torch.compile` compiles."
_FORK = _UNSEEN + "the profiler pauses when the job forks, as it does to start a DataLoader's workers."
_OTHER_THREAD = _UNSEEN + "the job trains on another thread than the one that began the trace."

_instances: "weakref.WeakSet[GpuTimes]" = weakref.WeakSet()


class GpuTimes:
    def __init__(self, enabled: bool) -> None:
        self.notes: list[str] = []  # for the trace: what was missed, and why
        self._steps_left = PROFILED_STEPS if enabled else 0
        self._thread = threading.current_thread()
        self._others = OtherProfilers(self._make_way) if enabled else None
        self._running: Session | None = None
        self._ended: list[Session] = []  # this step's
        self._timer: MainThreadTimer | None = None
        self._allowed_s = self._checked_at_s = 0.0
        self._passes = 0
        self._wanted = False  # another thread waits to start a profiler of its own
        self._stopped = threading.Event()
        _instances.add(self)

    def phase_started(self, phase: str, clock: Callable[[], float]) -> None:
        self._allow(LONGEST_PASS_S)
        if phase == "forward" and not torch.is_grad_enabled():
            self._pause(_EVALUATION)
            return
        self._passes += 1
        if self._passes > MOST_PASSES and phase != "step":
            self._pause(_MANY_PASSES)
        else:
            self.start(clock)

    def phase_ended(self) -> None:
        self._allow(LONGEST_GAP_S)

    def follow_gap(self, clock: Callable[[], float]) -> None:
        """Profile from the end of a step on, where a loop logs its loss and uploads the next batch."""
        if self._thread is threading.main_thread():  # elsewhere, nothing could end a long gap
            self.start(clock)
            self.phase_ended()

    def start(self, clock: Callable[[], float]) -> None:
        if self._running is not None or not self._steps_left or self._others is None:
            return
        if threading.current_thread() is not self._thread:
            self._note(_OTHER_THREAD)
        elif self._others.active:
            self._note(_OTHER_PROFILER)
        elif self._can_switch():
            with self._guarded(), self._others.ignoring():
                self._stopped.clear()
                self._running = Session(clock)
                self._allow(LONGEST_PASS_S)
                if self._thread is threading.main_thread():
                    self._timer = MainThreadTimer(self._check)

    def own_reads(self) -> AbstractContextManager[Any]:
        """Mark the probes' reads in the profile, so that they are not blamed on the user's program."""
        return mark(OWN_READS) if self._running is not None else nullcontext()

    def stop(self, rows: StepRows) -> None:
        """The step is over. Add what the profiler saw to its rows."""
        last = self._running
        self._pause()
        ended, self._ended, self._passes = self._ended, [], 0
        self._steps_left = max(0, self._steps_left - bool(ended))
        for session in ended:
            with self._guarded():
                events, start_us = session.read()
                add_profile(rows, from_events(events), start_us)
                # Such as a compiled region around the whole step. Its end would corrupt the next session.
                if session is last and has_open_operator(events):
                    raise RuntimeError("an operator was still running when the step ended")
        if not self._steps_left:
            self.close()

    def close(self) -> None:
        """Never profile again, and leave torch as it was."""
        self._steps_left = 0
        self._pause()
        if self._others is not None and self._running is None:
            self._others.close()
            self._others = None

    def _can_switch(self) -> bool:
        """The profiler's state belongs to a thread, and autograd puts its own copy back after backward."""
        if threading.current_thread() is not self._thread or torch._C._current_graph_task_id() >= 0:
            return False
        # Stopping waits for the GPU, which is an error while a CUDA graph is being captured.
        return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def _pause(self, why: str = "") -> None:
        others = self._others
        if self._running is None or others is None or not self._can_switch():
            return
        if self._running.displaced and others.prepared:  # stopping now would stop the other one too
            return
        timer, self._timer = self._timer, None
        if timer is not None:  # first, or its call could come in here and stop the session twice
            timer.cancel()
        session, self._running = self._running, None
        if session is None:
            return
        self._note(why)
        with self._guarded(), others.ignoring():
            session.stop()
            self._ended += [] if session.displaced else [session]
        self._stopped.set()

    def _make_way(self) -> None:
        self._pause(_OTHER_PROFILER)
        if self._timer is not None and threading.current_thread() is not self._thread:
            self._wanted = True  # only the training thread can stop ours, which it does in `_check`
            self._stopped.wait(_PATIENCE_S)
            self._wanted = False
        if self._running is not None:  # that thread is blocked, or this is inside backward
            self._running.displaced = True
            self._note(_OTHER_PROFILER)

    def _allow(self, seconds: float) -> None:
        if self._running is not None and threading.current_thread() is self._thread:
            self._allowed_s, self._checked_at_s = seconds, time.thread_time()

    def _check(self) -> None:
        # A call that comes late was held up by one long call into C, such as a wait that spins.
        before_s, self._checked_at_s = self._checked_at_s, time.thread_time()
        self._allowed_s -= min(self._checked_at_s - before_s, 2 * INTERVAL_S)
        if not self._steps_left:  # it was closed at a moment when it could not stop
            self.close()
        elif self._wanted:
            self._pause(_OTHER_PROFILER)
        elif CompileContext.try_get() is not None:
            self._pause(_COMPILING)
        elif self._allowed_s < 0:
            self._pause(_TOO_LONG)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._steps_left = 0
            self._note(f"{_UNSEEN}profiling had to end ({type(error).__name__}: {error}).")

    def _note(self, note: str) -> None:
        if note and note not in self.notes:
            self.notes.append(note)


def _pause_all(why: str = "") -> None:
    for times in list(_instances):
        times._pause(why)


atexit.register(_pause_all)  # a recording need not be stopped, but Python must not exit under the profiler
if hasattr(os, "register_at_fork"):  # a child would inherit the profiler, and record for as long as it lives
    os.register_at_fork(before=lambda: _pause_all(_FORK))
