"""Let recordings that run at the same time each see every peak of device memory.

A virtual device keeps one peak, and reading it starts a new one. So whoever reads it tells the others.
"""

import copy
import weakref
from collections.abc import Callable

from zmoe_lab.tracing.recorder import Source


class PeakReader:
    def __init__(self, take: Callable[[], int | None]) -> None:
        self._take, self._most = take, 0
        _readers.add(self)

    def __call__(self) -> int:
        peak = self._take() or 0
        for reader in list(_readers):
            reader._most = max(reader._most, peak)
        most, self._most = self._most, 0
        return most


_readers: weakref.WeakSet[PeakReader] = weakref.WeakSet()


def with_own_peaks(source: Source) -> Source:
    if source.accelerator.clock == "modelled":  # on a real GPU, reading the peak changes nothing
        shared, source.accelerator = source.accelerator, copy.copy(source.accelerator)
        vars(source.accelerator)["take_peak_bytes"] = PeakReader(shared.take_peak_bytes)
    return source
