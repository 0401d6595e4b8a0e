"""Keep one rank's part of a trace on disk while the run goes on.

A kill gives no warning, so the training thread itself appends each step and each move. While it is blocked,
a second thread appends where and for how long. When the recording ends, an ordinary save replaces the file.
"""

import errno
import os
import sys
import tempfile
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from multiprocessing.util import Finalize
from pathlib import Path

from zmoe_lab import atomic
from zmoe_lab.events import CollectiveStarted, CollectiveTimed, PhaseEnded
from zmoe_lab.tables import storage
from zmoe_lab.tables.data import TraceData
from zmoe_lab.tables.limits import TraceError
from zmoe_lab.tracing.assembly.builder import merge
from zmoe_lab.tracing.assembly.chunk import Chunk, Row
from zmoe_lab.tracing.live import records
from zmoe_lab.tracing.live.place import Move, PlaceTracker
from zmoe_lab.tracing.recorder import Recorder

_POLL_S = 0.1
_FLUSH_AFTER_S = 5  # a network file system shows other hosts only what has been flushed
_OPEN_TABLES = ("phases", "buckets", "collectives")  # what explains a hang in the unfinished step


def prepare(folder: str | os.PathLike[str]) -> Path:
    """Make the folder, or refuse it before the run. The result survives a change of directory."""
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a path, not {folder!r}.")
    path = atomic.expand(folder).absolute()
    try:
        atomic.check_folder(path)
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # room may be found later
            cause = f"{error.strerror}. Name another folder." if error.strerror else error
            raise TraceError(f"The trace cannot be saved in {path}: {cause}") from error
    return path


class LiveWriter:
    def __init__(
        self, folder: Path, recorder: Recorder, tracker: PlaceTracker, max_bytes: int,
        stop: Callable[[BaseException | None], object],
    ) -> None:  # fmt: skip
        self.folder, self._recorder, self._tracker = folder, recorder, tracker
        self._path = storage.live_file(folder, recorder.info)
        self._file: FileIO | None = None  # None after a failure, until the file has been written anew
        self._size = self._kept = 0  # of the file: now, and when it was last written anew
        self._max_bytes = max_bytes
        self._steps = self._failures = self._retry_at = 0
        self._pid, self._lock, self._closed = os.getpid(), threading.RLock(), threading.Event()
        self._place = tracker.at_move(None)
        self._written: Counter[str] = Counter()  # rows of the unfinished step, by table
        self._row_of: dict[int, int] = {}  # by the id of a collective that has not ended
        self._timed: list[int] = []  # rows whose collective has ended since they were written
        self._said_s = 0.0  # the wait that the file last told of
        self._ending = False
        with self._writing():
            self._rewrite()
        recorder.listeners.append(self._on_chunk)
        recorder.source.undo.append(self._end_with_next_chunk)
        tracker.on_move = self._on_move
        threading.Thread(target=self._watch, name="zmoe live file", daemon=True).start()
        # Unlike `atexit`, this also runs at the end of a process that `multiprocessing` forked.
        earlier = getattr(sys, "last_value", None)
        self._at_exit = Finalize(None, lambda: stop(_fatal_error(earlier)), exitpriority=0)

    def catch_up(self) -> bool:
        """Try again now if saving has failed. Returns whether the folder has every finished step."""
        with self._writing():
            if not self._is_open():
                self._rewrite()
        return self._file is not None

    def end_abruptly(self, ending: Row) -> None:
        """Finish from the file alone. The training thread may be stuck anywhere, and hold any lock."""
        self._closed.set()
        with suppress(OSError, ValueError):  # the live file then stays, and opens too
            if file := self._file:
                file.write(records.move(ending, []))
                self._replace_with(records.LiveReader().read(self._path))

    def _replace_with(self, trace: TraceData) -> None:
        saved = self._path.with_suffix(".zip")
        storage.write(trace, saved)
        self._path.unlink(missing_ok=True)
        if not trace.steps["unfinished"].all():  # with no finished step, an earlier trace is worth more
            storage.remove_replaced(saved)

    def _is_open(self) -> bool:
        """False after a failure, or if someone has removed the file."""
        return self._file is not None and os.fstat(self._file.fileno()).st_nlink > 0

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """No failure to save may end the training."""
        with self._lock:
            try:
                yield
            except Exception as error:
                self._close_file()
                with suppress(OSError):
                    records.mark_cut_short(self._path)
                self._retry_at = self._steps + 2**self._failures  # each try costs a whole file
                self._failures += 1
                if self._failures == 1 or self._ending:
                    self._warn(error)

    def _warn(self, error: Exception) -> None:
        cause = getattr(error.__cause__ or error, "strerror", None) or repr(error)
        then = "" if self._ending else " Training goes on, and saving will be tried again."
        text = (
            f"Rank {self._recorder.rank} cannot save its trace in {self.folder}: {cause}.{then} "
            "Make room there, or call `save` on the recording with another folder."
        )
        try:
            warnings.warn(text, RuntimeWarning, stacklevel=1)
        except RuntimeWarning:  # the user has made warnings errors
            print(text, file=sys.stderr)

    def _end_with_next_chunk(self) -> None:
        self._ending = True
        self._closed.set()
        self._at_exit.cancel()

    def _on_move(self, event: Move) -> None:
        if os.getpid() != self._pid:  # a forked process, such as a data loader's worker
            return
        with self._writing():
            if isinstance(event, CollectiveTimed):  # half of all moves, so its times wait for the next one
                self._timed += [self._row_of.pop(event.id)] if event.id in self._row_of else []
                self._said_s = 0.0
                self._append(records.COLLECTIVE_ENDED)
                return
            self._say(self._tracker.at_move(event), self._changed_rows(event))
            if isinstance(event, PhaseEnded):  # a long evaluation finishes no step
                self._bound_size()

    def _on_chunk(self, chunk: Chunk) -> None:
        if os.getpid() != self._pid:
            return
        with self._writing():
            self._steps += 1
            self._written, self._row_of, self._timed = Counter(), {}, []
            if self._is_open():
                self._append(records.step(chunk))
                self._bound_size()
            elif self._steps >= self._retry_at and not self._ending:
                self._rewrite()
            if self._steps == 1 and self._file is not None and not self._ending:
                storage.remove_replaced(self._path)
        if self._ending:
            with self._writing():
                self._close_file()
                self._replace_with(merge([self._recorder.log]))

    def _changed_rows(self, event: Move | None) -> list[tuple[str, int, Row]]:
        tables = self._recorder.timeline.rows.single
        changed, self._timed = [("collectives", number) for number in self._timed], []
        if isinstance(event, PhaseEnded) and self._written["phases"]:
            changed.append(("phases", self._written["phases"] - 1))
        for table in _OPEN_TABLES:
            count = len(tables.get(table, ()))
            changed += [(table, number) for number in range(self._written[table], count)]
            self._written[table] = count
        if isinstance(event, CollectiveStarted):
            self._row_of[event.id] = self._written["collectives"] - 1
        # A collective may end in another thread just as its step is packed, and its row is then gone.
        return [(name, at, tables[name][at]) for name, at in changed if at < len(tables.get(name, ()))]

    def _say(self, place: Row, rows: list[tuple[str, int, Row]]) -> None:
        self._place, self._said_s = place, place["waited_s"]
        self._append(records.move(place, rows))

    def _append(self, line: bytes) -> None:
        self._size += len(line)
        while line and self._file is not None:
            line = line[self._file.write(line) :]  # a disk that fills up takes a part, and then raises

    def _bound_size(self) -> None:
        """Drop old moves and thinned steps. The file has doubled by then, so the total cost is linear."""
        if self._file is not None and not self._ending and self._size > 2 * self._kept + self._max_bytes:
            self._rewrite()

    def _rewrite(self) -> None:
        self._written = Counter()
        with atomic.replacing(self._path, follow_links=False) as draft, draft.open("wb") as stream:
            stream.write(records.header())
            stream.writelines(map(records.step, self._recorder.log.chunks()))
            stream.write(records.move(self._place, self._changed_rows(None)))
            self._size = self._kept = stream.tell()
        self._close_file()
        self._file = FileIO(self._path, "a")

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                file.close()

    def _watch(self) -> None:
        """Say where the training thread is while it does not move: often at first, and then more rarely."""
        while not self._closed.wait(_POLL_S):
            waited = self._tracker.waited_s
            pause = min(max(_POLL_S, waited / 10), records.LONGEST_SILENCE_S)
            if waited < self._said_s + pause:
                continue
            with self._writing():
                if not self._closed.is_set():
                    self._say(self._tracker.now(), [])
            if waited > _FLUSH_AFTER_S and (file := self._file):
                with suppress(OSError, ValueError):  # it may have been closed since
                    os.fsync(file.fileno())


def _fatal_error(earlier: BaseException | None) -> BaseException | None:
    """The exception that is ending the process, if any. A notebook keeps those of earlier cells."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    ends_well = isinstance(error, SystemExit) and not error.code
    return None if error is earlier or ends_well else error
