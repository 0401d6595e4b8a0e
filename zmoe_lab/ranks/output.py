"""Show what the ranks print, in the cell or terminal that started them."""

import re
import sys
import time
from collections import defaultdict

from zmoe_lab.markup import escape_undecodable

BATCH_SECONDS = 0.25  # lines wait this long, so that those of one moment come out in rank order
ORDER_SECONDS = 5.0  # in a `%%ranks` cell, a line waits up to this long for the ranks before it to finish
_CURSOR_UP = re.compile(r"\x1b\[A")  # nested tqdm bars send it, and it would overwrite another rank's line


class Console:
    """Whole lines, each marked with its rank, above at most one line that is being redrawn."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.waits_for_order = False
        self._held_since: float | None = None
        self._unfinished: dict[tuple[int, str], str] = defaultdict(str)
        self._lines: list[tuple[int, str, str]] = []
        self._warnings: set[str] = set()
        self._bar = "stdout", ""  # its stream and text, as shown now
        self._shown_at = time.monotonic()

    def write(self, rank: int, stream: str, text: str) -> None:
        *lines, rest = (self._unfinished[rank, stream] + _CURSOR_UP.sub("", text)).split("\n")
        self._lines += [(rank, stream, _last_drawn(line)) for line in lines]
        if "\r" in rest:
            rest = "\r" + _last_drawn(rest) + "\r" * rest.endswith("\r")
        self._unfinished[rank, stream] = rest

    def warn(self, rank: int, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self._lines += [(rank, "stderr", line) for line in escape_undecodable(text).splitlines()]

    def refresh(self, first_running: int = 0) -> None:
        """`first_running` is the lowest rank that has not finished."""
        now = time.monotonic()
        if now - self._shown_at < BATCH_SECONDS:
            return
        held = [line for line in self._lines if self.waits_for_order and line[0] > first_running]
        self._held_since = (self._held_since or now) if held else None
        if now - (self._held_since or now) >= ORDER_SECONDS:
            held, self._held_since = [], None
        self._lines = [line for line in self._lines if not held or line[0] <= first_running]
        self._show()
        self._lines = held

    def finish(self) -> None:
        self._lines += [(*key, _last_drawn(text)) for key, text in self._unfinished.items() if text.strip()]
        self._unfinished.clear()
        self._show()

    def _show(self) -> None:
        self._shown_at = time.monotonic()
        bars = [
            (stream, self._mark(rank) + _last_drawn(text))
            for (rank, stream), text in sorted(self._unfinished.items())
            if text.strip()
        ]
        bar = bars[0] if bars else ("stdout", "")
        if not self._lines and bar == self._bar:
            return
        if stale := self._bar[1]:
            covered = not self._lines and bar[0] == self._bar[0] and len(bar[1]) >= len(stale)
            _print(self._bar[0], "\r" if covered else "\r" + " " * len(stale) + "\r")
        for rank, stream, line in sorted(self._lines, key=lambda line: line[0]):
            _print(stream, f"{self._mark(rank)}{line}\n")
        _print(*bar)
        self._lines, self._bar = [], bar
        sys.stdout.flush()
        sys.stderr.flush()

    def _mark(self, rank: int) -> str:
        return f"[rank {rank}] " if self._size > 1 else ""


def _last_drawn(line: str) -> str:
    """What is left of a line in which each carriage return starts again."""
    return line.rstrip("\r").rpartition("\r")[2]


def _print(stream: str, text: str) -> None:
    getattr(sys, stream).write(text)  # looked up now: Jupyter and pytest swap the streams
