"""Write a file so that it is either whole or as it was before."""

import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

_DRAFT = re.compile(r"\.(trace|checkpoint)-[0-9a-f]{16}\.draft")
_ABANDONED_AFTER_S = 3600  # a younger draft may belong to a save that is still running


@contextmanager
def replacing(file: Path, kind: Literal["trace", "checkpoint"] = "trace") -> Iterator[BinaryIO]:
    """What is written to the stream becomes `file`, by one rename, when the block ends well."""
    draft = file.with_name(f".{kind}-{secrets.token_hex(8)}.draft")
    try:
        with draft.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(file.parent)  # the new name must reach the disk before an old file goes


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # not every system can open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_abandoned_drafts(folder: Path) -> None:
    """A killed process leaves its draft behind."""
    for file in folder.iterdir():
        if _DRAFT.fullmatch(file.name) and time.time() - file.lstat().st_mtime > _ABANDONED_AFTER_S:
            file.unlink(missing_ok=True)
