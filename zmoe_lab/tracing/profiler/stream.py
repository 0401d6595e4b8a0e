"""Parse a profiler file one event at a time, so that its whole text is never in memory.

It does not use ijson, which rejects a whole file for one NaN or one stray byte in a name, and gives no line.
"""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from zmoe_lab.tables import TraceError, limits
from zmoe_lab.tracing.profiler.names import escape_names

_CHUNK = 2**20
_LOOKAHEAD = 32  # a number or a word this near the end of the buffer may go on in the next chunk
_LONGEST_EVENT = 2**16  # this much is read past the start of a damaged event before it is given up
_SPACE = re.compile(r"[ \t\r\n]*")
_HEADER_KEYS = ("distributedInfo", "deviceProperties")


class ForeignFileError(TraceError):
    """The file is something other than a profile."""


def foreign(file: Path | str, why: str) -> ForeignFileError:
    return ForeignFileError(f"{file} is not a PyTorch profiler trace: {why}.")


def read_events(file: Path, header: dict[str, Any]) -> Iterator[Any]:
    """The events of `file`. By the time they end, `header` holds the top-level keys that matter.

    Under "escaped" it has the number of names that were not valid JSON, if there were any.
    """
    try:
        with file.open("rb") as raw:
            packed = raw.read(2) == b"\x1f\x8b"
        if packed:
            _check_gzip(file)
        with (gzip.open if packed else open)(file, "rt", encoding="utf-8-sig", errors="replace") as text:
            yield from _Parser(text, file, header).events()
    except EOFError as error:
        raise _truncated(file, "gzip stream") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise TraceError(f"{file} is a damaged gzip file: {error}.") from error
    except OSError as error:
        raise TraceError(f"{file} cannot be opened: {error.strerror}.") from error


def _check_gzip(file: Path) -> None:
    """Measures the unpacked size. That is far quicker than parsing, so a gzip bomb is refused early."""
    size = 0
    with file.open("rb") as raw, gzip.open(raw) as stream:
        while chunk := stream.read(_CHUNK):
            size += len(chunk)
            limits.check_size(size, limits.MAX_UNPACKED_BYTES, f"{file} unpacks to")
            if size > max(64 * _CHUNK, limits.MAX_PACKING_RATIO * raw.tell()):
                raise TraceError(
                    f"{file} unpacks to more than the limit of {limits.MAX_PACKING_RATIO} times its size."
                )


def _truncated(file: Path, what: str) -> TraceError:
    return TraceError(
        f"{file} is truncated: its {what} stops midway. "
        "The job was killed while the profiler wrote it, the disk was full, or a copy was cut short."
    )


class _Parser:
    """Walks the two outer levels of the JSON itself, and leaves each value to `json`."""

    def __init__(self, text: TextIO, file: Path, header: dict[str, Any]) -> None:
        self._text, self._file, self._header = text, file, header
        self._decoder = json.JSONDecoder(strict=False)  # names may hold raw control characters
        self._buffer, self._at = "", 0
        self._lines_before = 0

    def events(self) -> Iterator[Any]:
        first = self._peek()
        if first == "":
            raise TraceError(f"{self._file} is empty.")
        if first == "[":  # early profilers wrote the bare list
            yield from self._list()
        elif first == "{":
            yield from self._object()
        else:
            start = self._buffer[self._at : self._at + 12]
            raise foreign(self._file, f"it is not JSON, and starts with {start!r}")
        if self._peek():
            raise self._damaged("more text after the end", self._at)

    def _object(self) -> Iterator[Any]:
        found = False
        for _ in self._items("}"):
            key = self._value()
            self._take(":")
            if key == "traceEvents" and self._peek() == "[":
                found = True
                yield from self._list()
            elif key in _HEADER_KEYS:
                self._header[key] = self._value()
            elif key == "traceName" and self._peek() == '"':  # the file's own path, and the last key
                self._escape_names(key='"traceName": ')
                self._value()
            else:
                self._value()
        if not found:
            raise foreign(self._file, 'it is JSON with no "traceEvents" list')

    def _list(self) -> Iterator[Any]:
        for _ in self._items("]"):
            yield self._value()

    def _items(self, closer: str) -> Iterator[None]:
        """Yields once at the start of each item of the list or object that opens here."""
        self._at += 1
        if self._peek() == closer:
            self._at += 1
            return
        yield
        while self._take("," + closer) == ",":
            yield

    def _take(self, allowed: str) -> str:
        sign = self._peek()
        if sign == "":
            raise _truncated(self._file, "JSON")
        if sign not in allowed:
            raise self._damaged(f"expecting {' or '.join(map(repr, allowed))}", self._at)
        self._at += 1
        return sign

    def _peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            assert space
            if space.end() < len(self._buffer) or not self._read_more():
                self._at += len(space[0])
                return self._buffer[self._at : self._at + 1]

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                if error.pos + _LOOKAHEAD < len(self._buffer) and not error.msg.startswith("Unterminated"):
                    if not self._escape_names():
                        raise self._damaged(error.msg.lower(), error.pos) from None
                elif not (self._read_more() or self._escape_names()):
                    raise self._failure_at_end(error) from None
            except RecursionError:
                raise limits.too_deep(self._file) from None
            except ValueError as error:  # a number with thousands of digits
                raise self._damaged("a number is too long", self._at) from error
            else:
                if end + _LOOKAHEAD < len(self._buffer) or not self._read_more():
                    limits.check_nesting(self._buffer[self._at : end], self._file)
                    self._at = end
                    return value

    def _escape_names(self, key: str = "") -> bool:
        """Mend all names in the buffer at once: an error for each would take far longer. False if none."""
        while len(self._buffer) - self._at < _LONGEST_EVENT and self._read_more():
            pass
        # The buffer may end in the middle of a name, so its last event waits for the next chunk.
        end = self._buffer.rfind('"ph":', self._at + _LONGEST_EVENT // 2)
        end = len(self._buffer) if end < 0 else end
        text, count = escape_names(key + self._buffer[self._at : end])
        if count:
            self._buffer = self._buffer[: self._at] + text[len(key) :] + self._buffer[end:]
            self._header["escaped"] = self._header.get("escaped", 0) + count
        return bool(count)

    def _failure_at_end(self, error: json.JSONDecodeError) -> TraceError:
        # A truncated file ends inside a string, a number or a word. Anything else is damage.
        if error.msg.startswith("Unterminated") or re.fullmatch(r"[\w.+\\-]*", self._buffer[error.pos :]):
            return _truncated(self._file, "JSON")
        return self._damaged(error.msg.lower(), error.pos)

    def _read_more(self) -> bool:
        unread = len(self._buffer) - self._at
        chunk = self._text.read(max(_CHUNK, unread))
        if chunk:
            limits.check_size(unread + 1, limits.MAX_VALUE_BYTES, f"A single entry of {self._file} is")
            self._lines_before += self._buffer.count("\n", 0, self._at)
            self._buffer, self._at = self._buffer[self._at :] + chunk, 0
        return bool(chunk)

    def _damaged(self, why: str, position: int) -> TraceError:
        line = self._lines_before + self._buffer.count("\n", 0, position) + 1
        return TraceError(f"{self._file} is damaged, or not JSON: {why} on line {line:,}.")
