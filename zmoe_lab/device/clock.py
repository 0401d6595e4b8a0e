"""The queue model: the host enqueues work and runs ahead, and each stream drains in order.

It knows nothing of torch, so it can also replay the launches of a real profile. Times are microseconds.
"""

from collections import deque


class Clock:
    def __init__(self, latency_us: float = 0.0, queue_depth: int | None = None) -> None:
        """`latency_us` passes between a launch and its earliest start.

        With `queue_depth` launches unfinished, the next one blocks the host, as a GPU's driver does.
        """
        self.now_us = 0.0  # where the host is
        self.latency_us = latency_us
        self._ends: dict[object, float] = {}
        self._queued: deque[float] = deque(maxlen=queue_depth or 0)

    def spend(self, duration_us: float) -> None:
        """The host does work of its own."""
        self.now_us += duration_us

    def launch(self, stream: object, duration_us: float, after_us: float = 0.0) -> tuple[float, float]:
        """Enqueue work that cannot start before `after_us`. Returns its start and end."""
        queued = self._queued
        if queued and len(queued) == queued.maxlen and queued[0] > self.now_us:
            self.now_us = queued[0]
        start = max(self.now_us + self.latency_us, self._ends.get(stream, 0.0), after_us)
        end = self._ends[stream] = start + duration_us
        queued.append(end)
        return start, end

    def end_us(self, stream: object = None) -> float:
        """When the work enqueued so far on `stream`, or on all streams, will have run."""
        if stream is None:
            return max(self._ends.values(), default=0.0)
        return self._ends.get(stream, 0.0)

    def hold(self, stream: object, until_us: float) -> None:
        """Later work on `stream` starts no earlier than `until_us`. The host goes on."""
        self._ends[stream] = max(self.end_us(stream), until_us)

    def wait_until(self, time_us: float) -> float:
        """The host waits for a moment that may have passed. Returns how long it waited."""
        waited = max(0.0, time_us - self.now_us)
        self.now_us += waited
        return waited

    def wait(self, stream: object = None) -> float:
        """The host waits until `stream`, or every stream, is empty. Returns how long it waited."""
        return self.wait_until(self.end_us(stream))
