"""A dashboard that follows a run as its steps arrive."""

import time
import warnings
from typing import Any

from zmoe_lab.ranks.results import Recording

MIN_SECONDS = 1.0
MAX_SHARE = 0.2  # of the time spent drawing: the ranks need the cores, and wait while we do not read


class LiveDashboard:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._dashboard: Any = None
        self._chunks_shown = 0
        self._next = 0.0
        self._broken = False

    def tick(self) -> None:
        if time.monotonic() >= self._next:
            self.draw()

    def draw(self) -> None:
        if self._broken or self._recording.chunks == self._chunks_shown:
            return
        started = time.monotonic()
        self._chunks_shown = self._recording.chunks
        try:
            self._show()
        except Exception as error:  # a picture is not worth the run
            self._broken = True
            warnings.warn(f"The live dashboard failed, and the run goes on: {error!r}", stacklevel=2)
        now = time.monotonic()
        self._next = now + max(MIN_SECONDS, (now - started) * (1 / MAX_SHARE - 1))

    def _show(self) -> None:
        trace = self._recording.so_far()
        if trace is not None and self._dashboard is not None:
            self._dashboard.update(trace)
        elif trace is not None:
            from IPython.display import display

            from zmoe_lab import views

            self._dashboard = views.dashboard(trace)
            display(self._dashboard)
