"""Notice the job's own profilers. torch can run only one at a time, and crashes if two overlap."""

import gc
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd import profiler, profiler_legacy

from zmoe_lab.tracing.probes.wrapping import wrap

# Nsight sets one of the first two. With the third, a daemon may start Kineto at any moment.
_OUTSIDE = ("NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH", "KINETO_USE_DAEMON")


class OtherProfilers:
    """Calls `make_way` just before any other profiler starts."""

    def __init__(self, make_way: Callable[[], object]) -> None:
        self._make_way = make_way
        self._ignored: threading.Thread | None = None
        # In its warm-up a profiler holds Kineto, but torch does not count it as enabled, and keeps no list.
        self._prepared = weakref.WeakSet(filter(_may_be_prepared, gc.get_referrers(profiler.profile)))
        self._undo: list[Callable[[], object]] = []
        wrap(profiler.profile, "_prepare_trace", self._around_prepare, self._undo)
        wrap(profiler.profile, "__exit__", self._around_exit, self._undo)
        for kind in (profiler.emit_nvtx, profiler.emit_itt, profiler_legacy.profile):
            wrap(kind, "__enter__", self._around_start, self._undo)

    @property
    def active(self) -> bool:
        outside = any(map(os.environ.get, _OUTSIDE))
        return outside or self.prepared or torch.autograd._profiler_enabled()

    @property
    def prepared(self) -> bool:
        """Whether one holds Kineto, on any thread."""
        return bool(self._prepared)

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        """For starting and stopping the tracer's own profiler."""
        self._ignored = threading.current_thread()
        try:
            yield
        finally:
            self._ignored = None

    @property
    def _ignoring(self) -> bool:
        return self._ignored is threading.current_thread()

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _around_start(self, start: Callable[..., Any], theirs: Any) -> Any:
        if not self._ignoring and theirs.enabled:
            self._make_way()
        return start(theirs)

    def _around_prepare(self, prepare: Callable[..., Any], theirs: Any) -> Any:
        if not self._ignoring:  # first, so that the tracer does not start again once it has made way
            self._prepared.add(theirs)
        return self._around_start(prepare, theirs)

    def _around_exit(self, stop: Callable[..., Any], theirs: Any, *error: object) -> Any:
        try:
            return stop(theirs, *error)
        finally:
            self._prepared.discard(theirs)


def _may_be_prepared(thing: Any) -> bool:
    if not issubclass(type(thing), profiler.profile) or not getattr(thing, "entered", False):
        return False
    # One that accumulates its events is used again for each cycle, so its results do not show that it ended.
    return thing.kineto_results is None or thing.acc_events
