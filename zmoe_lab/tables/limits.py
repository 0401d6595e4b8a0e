"""Limits on the size and shape of a trace or a profile, which may come from anyone."""

import re
import stat
from pathlib import Path

MAX_FILE_BYTES = 4 * 2**30  # one file, as it lies on disk
MAX_UNPACKED_BYTES = 4 * 2**30  # one profile's text, or all the tables of a saved trace
MAX_VALUE_BYTES = 16 * 2**20  # a manifest, or one event of a profile
MAX_PACKING_RATIO = 200  # of a gzipped profile past 64 MiB; real ones shrink 10 to 30 times
MAX_NESTING = 64
MAX_RANKS = 2**17

_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[][{}]', re.DOTALL)


class TraceError(ValueError):
    """A trace or a profile cannot be read or saved. The message names the file and the cause."""


def check_file(file: Path, folder: Path) -> None:
    """Refuse a file of `folder` that leads out of it, could block the reader, or is too large."""
    try:
        if not file.resolve().is_relative_to(folder.resolve()):
            raise TraceError(f"{file} is a link that leads out of its folder, so it was not opened.")
        status = file.stat()
    except (OSError, RuntimeError) as error:  # RuntimeError is a loop of links
        raise TraceError(f"{file} cannot be opened: {error}") from error
    if not stat.S_ISREG(status.st_mode):
        raise TraceError(f"{file} is not a regular file.")
    if status.st_size == 0:
        raise TraceError(f"{file} is empty (0 bytes).")
    check_size(status.st_size, MAX_FILE_BYTES, f"{file} is")


def check_size(nbytes: int, limit: int, subject: str) -> None:
    if nbytes > limit:
        raise TraceError(f"{subject} more than the limit of {limit / 2**20:,.0f} MiB.")


def check_nesting(text: str, file: Path) -> None:
    """Refuse JSON `text` that nests too deeply, before a recursive parser sees it."""
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        first = text[token.start()]
        depth += (first in "[{") - (first in "]}")
        if depth > MAX_NESTING:
            raise too_deep(file)


def too_deep(file: Path) -> TraceError:
    return TraceError(f"{file} nests deeper than the limit of {MAX_NESTING} levels.")


def check_ranks(ranks: list[int], world_size: int | None, file: Path | str) -> None:
    if max([world_size or 0, *(rank + 1 for rank in ranks)]) > MAX_RANKS:
        raise TraceError(f"{file} claims more than the limit of {MAX_RANKS:,} ranks.")
    bound = MAX_RANKS if world_size is None else world_size
    if bound < 1 or any(not 0 <= rank < bound for rank in ranks):
        raise TraceError(f"{file} claims ranks {ranks[:8]} of a world of {world_size}.")
