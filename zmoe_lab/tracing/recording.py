"""`trace(engine)`, which picks the source for an engine, and the `Recording` that it returns."""

import sys
import threading
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import pandas as pd

from zmoe_lab import atomic
from zmoe_lab.tables.data import RunInfo
from zmoe_lab.tracing.assembly import outbox
from zmoe_lab.tracing.assembly.builder import merge
from zmoe_lab.tracing.assembly.chunk import Row, StepRows
from zmoe_lab.tracing.data import PathLike, Trace
from zmoe_lab.tracing.errors import error_text
from zmoe_lab.tracing.live import sigterm
from zmoe_lab.tracing.live.place import PlaceTracker
from zmoe_lab.tracing.live.writer import LiveWriter, prepare
from zmoe_lab.tracing.peaks import with_own_peaks
from zmoe_lab.tracing.recorder import Recorder, Source
from zmoe_lab.tracing.sources import source_for

DEFAULT_MAX_BYTES = 32 * 2**20
_SAVED_EARLY = "The recording had not been stopped when it was saved, so it does not show what came after."


class Recording(Trace):
    """A trace of this rank that grows by a step at a time until it is stopped."""

    def __init__(self, recorder: Recorder, folder: Path | None, max_bytes: int) -> None:
        tracker = PlaceTracker(recorder)
        self._running: tuple[Recorder, PlaceTracker] | None = recorder, tracker
        self._log, self._thread = recorder.log, threading.current_thread()
        self._built: tuple[int, Trace] | None = None
        self._rescue = sigterm.Rescue(self._save_before_dying, unwind=folder is None)
        self._writer = folder and LiveWriter(folder, recorder, tracker, max_bytes, self._stop)
        if folder:
            self._catch_sigterm()

    def _current(self) -> Trace:
        if self._built is None or self._built[0] != len(self._log):
            self._built = len(self._log), merge([self._log])
        return self._built[1]

    @property
    def info(self) -> RunInfo:  # type: ignore[override]
        return self._current().info

    @property
    def tables(self) -> dict[str, pd.DataFrame]:  # type: ignore[override]
        return self._current().tables

    def save(self, folder: PathLike) -> None:
        """Write this rank's part into `folder`. If the recording goes on, the saved trace ends here."""
        writer = self._writer
        if writer and atomic.expand(folder).resolve() == writer.folder.resolve() and writer.catch_up():
            return
        with self._undisturbed():
            self._ended_here(sys.exc_info()[1]).save(folder)

    def _ended_here(self, error: BaseException | None) -> Trace:
        """What `stop` would leave now. In a `finally` or `except` block, `error` is what led there."""
        recorder, tracker = self._running or (None, None)
        # Inside a phase with no error, a hook is saving, and nothing can be said about the end.
        if not (recorder and tracker and recorder.running) or (recorder.timeline.phase and error is None):
            return self._current()
        rows, log = StepRows(), self._log.copy()
        rows.single.update(recorder.timeline.rows.single)
        rows.add("endings", **(_ending(error, tracker) if error else {"micro": -1, "how": "stopped"}))
        log.end(rows)
        ended = merge([log])
        ended.info.notes += [] if error else [_SAVED_EARLY]
        return ended

    def stop(self) -> None:
        """End the recording and leave the engine as it was. Stopping twice does no harm."""
        self._stop(None)

    def _stop(self, error: BaseException | None) -> None:
        if self._running is None:
            return
        (recorder, tracker), error = self._running, sigterm.origin(error)
        with self._undisturbed():
            try:
                unfinished = (
                    error or recorder.timeline.phase or threading.current_thread() is not self._thread
                )
                recorder.stop(error, **(tracker.now(error) if unfinished else {}))
            finally:
                self._running = self._writer = None  # so that a kept trace does not keep the model
                sigterm.release(self._rescue)

    def _catch_sigterm(self) -> None:
        if not outbox.has_sink():  # `launch` has every step already, and reports how its ranks end
            sigterm.protect(self._rescue)

    def _undisturbed(self) -> AbstractContextManager[None]:
        return nullcontext() if outbox.has_sink() else sigterm.postponed(self._rescue.unwind)

    def _save_before_dying(self, error: sigterm.Terminated) -> None:
        writer, running = self._writer, self._running
        if running and writer:
            writer.end_abruptly(_ending(error, running[1]))
        elif running:  # the main thread is stuck in C++, and will not reach the user's `save`
            self._stop(error)
            folder = Path(f"zmoe-trace-{self._log.info.run_id}").absolute()
            self.save(folder)
            message = f"SIGTERM found rank {running[0].rank} blocked, so its trace was saved in {folder}."
            print(message, "Pass `folder=` to `trace` to choose the place.", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        if self._running and not self._writer:
            self._catch_sigterm()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._stop(error)


def _ending(error: BaseException, tracker: PlaceTracker) -> Row:
    how = "raised" if isinstance(error, Exception) else "interrupted"
    return {"how": how, "error": error_text(error), **tracker.now(error)}


def trace(
    engine: Any,
    *,
    optimizer: Any = None,
    folder: PathLike | None = None,
    max_bytes: int = DEFAULT_MAX_BYTES,
    profile: bool = True,
) -> Recording:
    """Start recording `engine` on this rank. Results stay the same to the bit.

    `engine` is ours or DeepSpeed's. It may also be a plain, DDP or FSDP2 model, given with its `optimizer`.
    Use the result in a `with` block or call `stop()`. With a `folder`, each step is saved there as it
    finishes, so that a job that hangs or is killed leaves a trace. Past `max_bytes` of detail, older steps
    are thinned out. On a GPU, `profile=False` keeps the tracer from ever starting `torch.profiler`.
    """
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, int | float) or not max_bytes > 0:
        raise ValueError(f"max_bytes must be a positive number of bytes, not {max_bytes!r}.")
    return record(source_for(engine, optimizer), folder, max_bytes, profile)


def record(
    source: Source, folder: PathLike | None, max_bytes: int = DEFAULT_MAX_BYTES, profile: bool = True
) -> Recording:
    path = None if folder is None else prepare(folder)
    return Recording(Recorder(with_own_peaks(source), max_bytes, profile), path, max_bytes)
