"""A rank's last collectives, in memory that the parent shares.

When two ranks disagree on a size, gloo aborts the process. What is written here outlives that, and
costs a collective no system call.
"""

import marshal
import mmap
import struct
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from zmoe_lab.events import CollectiveStarted

SLOTS, SLOT_BYTES = 64, 2048
_WORD = struct.Struct("q")
_COUNT, _STOP_AFTER, _TRACE_WANTED, _FIRST_SLOT = 0, 8, 16, 24  # offsets
SIZE = _FIRST_SLOT + SLOTS * SLOT_BYTES


class Entry(NamedTuple):
    group: str
    members: tuple[int, ...]
    turn: int  # counts this group's collectives from 1, so that all members should agree on it
    op: str
    numel: int
    dtype: str
    label: str
    site: str
    module: str

    @property
    def is_pairwise(self) -> bool:
        """Sends and receives involve two ranks, whatever their group."""
        return self.op in ("send", "recv")


class Journal:
    def __init__(self, file: int) -> None:
        self._memory = mmap.mmap(file, SIZE)
        self._turns: Counter[tuple[str, tuple[int, ...]]] = Counter()

    @property
    def count(self) -> int:
        """How many collectives the rank has started."""
        return int(_WORD.unpack_from(self._memory, _COUNT)[0])

    def stop_after(self, count: int) -> None:
        """Interrupt the rank when it would start more than `count` collectives. 0 lifts the limit."""
        _WORD.pack_into(self._memory, _STOP_AFTER, count)

    def request_trace(self) -> None:
        """Ask for the unfinished step's trace. A message would not do: a stuck rank reads none."""
        self._memory[_TRACE_WANTED] = 1

    def take_request_for_trace(self) -> bool:
        if not self._memory[_TRACE_WANTED]:
            return False
        self._memory[_TRACE_WANTED] = 0
        return True

    def record(self, event: CollectiveStarted) -> None:
        count = self.count
        if 0 < _WORD.unpack_from(self._memory, _STOP_AFTER)[0] <= count:
            self.stop_after(0)
            raise KeyboardInterrupt
        group = event.group[:80], event.group_ranks
        place = event.site[-200:], event.module[-120:]
        entry = Entry(*group, 0, event.op, event.numel, event.dtype, event.label[:80], *place)
        if not entry.is_pairwise:
            self._turns[group] += 1
        data = marshal.dumps((*group, self._turns[group], *entry[3:]))[:SLOT_BYTES]
        start = _FIRST_SLOT + count % SLOTS * SLOT_BYTES
        self._memory[start : start + len(data)] = data
        _WORD.pack_into(self._memory, _COUNT, count + 1)

    def entries(self) -> list[Entry]:
        """Oldest first. The slot that the rank may be writing is left out."""
        count, entries = self.count, []
        for index in range(max(0, count - SLOTS + 1), count):
            start = _FIRST_SLOT + index % SLOTS * SLOT_BYTES
            with suppress(EOFError, ValueError, TypeError):  # the rank overwrote this slot while we read it
                entries.append(Entry(*marshal.loads(self._memory[start : start + SLOT_BYTES])))
        return entries

    def close(self) -> None:
        self._memory.close()
