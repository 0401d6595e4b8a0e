"""Which `shards-<id>` folders of a tag may be removed, while other jobs may be saving under that tag.

A save holds a file lock for as long as it runs, and the system frees the lock of a killed process. So
a folder whose lock is free will never be committed again: unless the manifest names it, it can go.
"""

import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from zmoe_lab.engine.checkpoint import manifest
from zmoe_lab.engine.checkpoint.folder import read_manifest
from zmoe_lab.engine.checkpoint.manifest import CheckpointError


@contextmanager
def new_shards(folder: Path) -> Iterator[str]:
    """The name of a folder that no other save will remove until the block ends. Then this tidies up."""
    shards = f"shards-{secrets.token_hex(8)}"
    try:
        with ExitStack() as held:
            held.callback(_remove_lock, folder, shards)
            with suppress(OSError, NotImplementedError):  # with no locks here, no other save can take it
                held.enter_context(FileLock(_lock_of(folder, shards)))
            yield shards
    except BaseException:
        _discard(folder, shards)
        raise
    with suppress(CheckpointError, OSError):  # the checkpoint is safe, and the next save tries again
        _remove_unused(folder)


def _remove_unused(folder: Path) -> None:
    """Remove what earlier saves under this tag wrote, and what killed ones left."""
    names = [entry.name for entry in folder.iterdir() if re.fullmatch(manifest.SHARDS, entry.name)]
    ended = {shards for shards in names if _has_ended(folder, shards)}
    # The manifest is read last, because a save may commit at any moment until it has ended.
    for shards in ended - {read_manifest(folder).shards}:
        shutil.rmtree(folder / shards, ignore_errors=True)


def _has_ended(folder: Path, shards: str) -> bool:
    lock = _lock_of(folder, shards)
    if lock.exists():
        try:
            with FileLock(lock, timeout=0):
                _remove_lock(folder, shards)
        except (OSError, NotImplementedError):  # filelock's Timeout is an OSError
            return False
    return True


def _discard(folder: Path, shards: str) -> None:
    """Remove what a failed save wrote, unless it got as far as the manifest."""
    with suppress(CheckpointError, OSError):
        if read_manifest(folder).shards == shards:
            return
    shutil.rmtree(folder / shards, ignore_errors=True)
    with suppress(OSError):
        folder.rmdir()  # only if it is empty


def _lock_of(folder: Path, shards: str) -> Path:
    return folder / f".{shards}.lock"


def _remove_lock(folder: Path, shards: str) -> None:
    with suppress(OSError):
        _lock_of(folder, shards).unlink()
