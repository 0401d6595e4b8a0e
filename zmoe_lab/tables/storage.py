"""Save a trace into a folder and open it again.

A merged trace is one file, `trace-<id>.zip`. Ranks that save for themselves write one part each,
`trace-<id>-rank<r>-of-<w>.zip`, with the id of their run. A file appears by one rename, and an earlier
save is removed only once the new one is at least as complete. So ranks need no collective, and a
kill or a full disk at any moment leaves a complete trace.

While a rank records into a folder, its part is a live file, which ends in `.live` instead of `.zip`.
"""

import hashlib
import os
import re
import secrets
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from zmoe_lab import atomic
from zmoe_lab.tables import archive, limits
from zmoe_lab.tables.data import RunInfo, TraceData
from zmoe_lab.tables.joining import join
from zmoe_lab.tables.limits import TraceError
from zmoe_lab.tables.words import name_ranks

_NAME = re.compile(
    r"trace-(?P<id>[0-9a-f]{16})(?:-rank(?P<rank>[0-9]{1,9})-of-(?P<parts>[0-9]{1,9}))?\.(?:zip|live)"
)
_LIVE = ".live"
_LOCK = ".trace.lock"
_LOCK_WAIT_S = 10  # it is held only while a few files are removed

PartReader = Callable[[Path], TraceData]


@dataclass
class _Save:
    """The files that share an id."""

    parts: int
    files: dict[int, Path] = field(default_factory=dict)  # by rank; a merged trace has the one key 0
    written_ns: int = 0

    @property
    def whole(self) -> bool:
        return len(self.files) >= self.parts

    def replaces(self, other: "_Save") -> bool:
        return self.whole or (not other.whole and other.files.keys() <= self.files.keys())


def save(trace: TraceData, folder: str | os.PathLike[str]) -> None:
    """Write `trace`, or this rank's part of it, in place of any trace that `folder` held."""
    file = atomic.expand(folder) / _file_name(trace.info)
    write(trace, file)
    remove_replaced(file)


def write(trace: TraceData, file: Path) -> None:
    try:
        with atomic.replacing(file, follow_links=False) as draft, draft.open("wb") as stream:
            archive.write(trace, stream)
    except OSError as error:
        raise TraceError(
            f"The trace was not saved in {file.parent}: {error.strerror or error}. What was there is "
            "unchanged."
        ) from error


def live_file(folder: Path, info: RunInfo) -> Path:
    return folder / f"{_part_name(info)}{_LIVE}"


def remove_replaced(file: Path) -> None:
    # The trace is safe, and the next save tidies up what this one cannot. Some file systems have no locks.
    with suppress(OSError, TraceError, NotImplementedError):
        _remove_replaced(file)


def holds_trace(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a folder that `save` wrote into, or one of its files."""
    path = atomic.expand(path)
    return bool(_list_saves(path)) if path.is_dir() else path.suffix in (".zip", _LIVE)


def load(path: str | os.PathLike[str], read_live: PartReader | None = None) -> TraceData:
    """The trace in a folder. Given one of its files, the save to which that file belongs."""
    path = atomic.expand(path)
    if not path.exists():
        raise TraceError(f"{path} does not exist.")
    if not path.is_dir():
        path = path.resolve()
        owners = [one for one in _list_saves(path.parent) if path in one.files.values()]
        return _read(owners[0] if owners else _Save(parts=1, files={0: path}), read_live)  # it was renamed
    saves = _list_saves(path)
    if not saves:
        raise TraceError(f"{path} holds no saved trace: no file is named trace-<id>.zip.")
    newest = saves[0]
    chosen = next((one for one in saves if one.whole), newest)
    trace = _read(chosen, read_live)
    if chosen is not newest:
        note = (
            f"This is the last whole trace in its folder. A later save was not finished: only "
            f"{name_ranks(newest.files)} of {newest.parts} wrote a part. To see that one, "
            f"open {newest.files[min(newest.files)].name}."
        )
        trace.info.notes.append(note)
        warnings.warn(note, stacklevel=2)
    return trace


def _file_name(info: RunInfo) -> str:
    if info.run_id and len(info.ranks) == 1 and (info.world_size or 1) > 1:
        return f"{_part_name(info)}.zip"
    return f"trace-{secrets.token_hex(8)}.zip"


def _part_name(info: RunInfo) -> str:
    shared_id = hashlib.sha256(info.run_id.encode()).hexdigest()[:16]
    return f"trace-{shared_id}-rank{info.ranks[0]}-of-{info.world_size}"


def _list_saves(folder: Path) -> list[_Save]:
    """Newest first."""
    saves: dict[tuple[str, int], _Save] = {}
    try:
        # A rank's live file is removed after its last save. So if it has both, the live one counts.
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name.endswith(_LIVE))
    except OSError as error:
        raise TraceError(f"{folder} cannot be listed: {error.strerror}.") from error
    for entry in entries:
        if name := _NAME.fullmatch(entry.name):
            with suppress(FileNotFoundError):  # another rank has just removed it
                written_ns = entry.stat(follow_symlinks=False).st_mtime_ns
                parts = int(name["parts"] or 1)
                one = saves.setdefault((name["id"], parts), _Save(parts))
                one.files[int(name["rank"] or 0)] = folder / entry.name
                one.written_ns = max(one.written_ns, written_ns)
    return sorted(saves.values(), key=lambda one: one.written_ns, reverse=True)


def _remove_replaced(file: Path) -> None:
    """Remove older saves. Only the rank that writes the last file of this save finds it complete, and does.

    One process at a time does this, or two runs that save at once could each remove the other.
    """
    if len(_list_saves(file.parent)) < 2:
        return
    lock = file.with_name(_LOCK)
    with FileLock(lock, timeout=_LOCK_WAIT_S):
        try:
            saves = _list_saves(file.parent)
            names = {file, file.with_suffix(_LIVE)}
            mine = next((one for one in saves if names & set(one.files.values())), None)
            for other in saves:
                if mine is not None and other is not mine and mine.replaces(other):
                    for stale in other.files.values():
                        stale.unlink(missing_ok=True)
                        stale.with_suffix(".zip").unlink(missing_ok=True)
        finally:
            lock.unlink(missing_ok=True)  # while it is held, so that whoever waits starts a new one


def _read(one: _Save, read_live: PartReader | None) -> TraceData:
    reader = archive.ArchiveReader()
    parts = []
    for rank, file in sorted(one.files.items()):
        try:
            part = _read_part(file, read_live if read_live and file.suffix == _LIVE else reader.read)
        except TraceError:
            if file.suffix != _LIVE or os.path.lexists(file):
                raise
            part = _read_part(file.with_suffix(".zip"), reader.read)  # its recording has just ended
        if one.parts > 1 and _file_name(part.info) != f"{file.stem}.zip":
            raise TraceError(f"{file} does not hold rank {rank} of the run that its name says.")
        parts.append(part)
    return join(parts)


def _read_part(file: Path, read: PartReader) -> TraceData:
    limits.check_file(file, file.parent)
    return read(file)
