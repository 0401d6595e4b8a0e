"""Write a file so that it is either whole or as it was before. Every writer in the package comes here."""

import os
import re
import secrets
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_DRAFT = re.compile(r"\.(zmoe|trace|checkpoint)-[0-9a-f]{16}\.draft")  # 0.1.0 used the last two
_ABANDONED_AFTER_S = 3600  # a younger draft may belong to a save that is still running


def expand(path: str | os.PathLike[str]) -> Path:
    """A user's path, with `~` read as a shell reads it: a name such as `~draft.txt` stays as it is."""
    return Path(os.path.expanduser(path))


@contextmanager
def replacing(path: str | os.PathLike[str], follow_links: bool = True) -> Iterator[Path]:
    """Gives a draft to write. When the block ends well, one rename makes it the file at `path`.

    Missing folders are made. As with `open`, a link is followed and a file keeps its permissions. Pass
    `follow_links=False` for a name that the user did not choose: there, a link that came with someone
    else's folder must not send the write elsewhere.
    """
    file = expand(path)
    if follow_links:
        check_writable(path)
        if file.exists() and not file.is_file():
            yield from _copy_into_device(file)
            return
        file = Path(os.path.realpath(file))
    file.parent.mkdir(parents=True, exist_ok=True)
    yield from _rename_over(file)
    _sync_folder(file.parent)  # the new name must reach the disk before an old file goes
    with suppress(OSError):
        _remove_abandoned_drafts(file.parent)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise if `replacing(path)` is bound to fail, so that a command can refuse before a long run."""
    file = expand(path)
    if file.is_dir() or os.fspath(path).endswith(os.sep):
        raise IsADirectoryError(f"{path} is a folder. Name a file in it.")
    with suppress(FileNotFoundError, NotADirectoryError):
        file.stat()  # raises for a loop of links
        if not os.access(file, os.W_OK):  # a rename would get round this protection
            raise PermissionError(f"{path} is read-only. Name another file, or make it writable.")
        if not file.is_file():  # a device or a pipe, which needs no draft beside it
            return
    check_folder(Path(os.path.realpath(file)).parent)


def check_folder(path: str | os.PathLike[str]) -> None:
    """Raise unless files can be made in this folder, which need not exist yet."""
    folder = expand(path).absolute()
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file, so nothing can be put in it. Name another folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"The folder {nearest} is read-only. Name another folder.")


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # not every system can open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _rename_over(file: Path) -> Iterator[Path]:
    old = file.stat() if file.is_file() and not file.is_symlink() else None
    draft = file.with_name(f".zmoe-{secrets.token_hex(8)}.draft")
    try:
        draft.touch(0o666 if old is None else 0o600, exist_ok=False)  # the old file may have been private
        wanted = old or draft.stat()  # read now: safetensors puts a private file in the draft's place
        yield draft
        with draft.open("r+b") as stream:
            os.fsync(stream.fileno())
        with suppress(OSError, AttributeError):  # only root may give a file away, and Windows has no chown
            os.chown(draft, -1, wanted.st_gid)
            os.chown(draft, wanted.st_uid, -1)
        with suppress(OSError):  # some file systems have no permissions
            draft.chmod(stat.S_IMODE(wanted.st_mode))
        draft.replace(file)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):  # the user knows the file, not its draft
            raise OSError(error.errno, error.strerror, str(file)) from error
        raise
    finally:
        draft.unlink(missing_ok=True)


def _copy_into_device(device: Path) -> Iterator[Path]:
    """For a pipe or a device, such as /dev/null, which a rename would replace with an ordinary file."""
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "draft")
        yield draft
        with draft.open("rb") as source, device.open("wb") as target:
            shutil.copyfileobj(source, target)


def _remove_abandoned_drafts(folder: Path) -> None:
    """A killed process leaves its draft behind."""
    for file in folder.iterdir():
        if _DRAFT.fullmatch(file.name) and time.time() - file.lstat().st_mtime > _ABANDONED_AFTER_S:
            file.unlink(missing_ok=True)
