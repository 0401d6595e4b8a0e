"""What a step would take without one host wait: its recorded launches, run through the queue model again.

A trace does not say what depends on what. The replay assumes that work needed everything that was
launched before it and had ended when it began, so it may understate a saving but never invents one.
With nothing removed it gives back the recorded times.
"""

from dataclasses import replace

import numpy as np

from zmoe_lab.device.clock import Clock
from zmoe_lab.views.scenes.timeline.lanes import Timeline, launch_latency

_ROUNDING_US = 1e-3


class Replay:
    """Works out the step's dependencies once, for any number of replays."""

    def __init__(self, recorded: Timeline) -> None:
        self.recorded, self.launches = recorded, len(recorded.issue)
        lasted = recorded.wait_end - recorded.wait_start
        # A blocking copy is launched during its own wait. Count it as launched just before.
        issue = recorded.issue.copy()
        if len(lasted):
            wait = np.maximum(0, np.searchsorted(recorded.wait_start, issue, "right") - 1)
            inside = (issue > recorded.wait_start[wait]) & (issue < recorded.wait_end[wait] - _ROUNDING_US)
            issue[inside] = recorded.wait_start[wait[inside]]
        # Events are the launches, then the waits. `_order` is the order in which the host met them.
        reached, left = np.r_[issue, recorded.wait_start], np.r_[issue, recorded.wait_end]
        self._order = np.lexsort((np.r_[recorded.start, np.full(len(lasted), np.inf)], reached))
        self._host_work = reached[self._order] - np.r_[0, left[self._order][:-1]]
        self._host_tail = recorded.host_end - (left[self._order[-1]] if len(left) else 0)

        began = np.r_[recorded.start, recorded.wait_end]
        self._needs = self._find_needs(began)
        ready = np.r_[recorded.end, -np.inf][self._needs].max(axis=1)
        # A delay that nothing explains (a slow driver, a peer) is added to what the event last waited for.
        latency = np.r_[np.full(self.launches, launch_latency(issue, recorded.start)), np.zeros(len(lasted))]
        earliest = np.minimum(reached + latency, began)
        held = ready > earliest
        self._after_host = np.where(held, earliest, began) - reached
        self._after_needs = np.where(held, began - ready, 0)

    def _find_needs(self, began: np.ndarray) -> np.ndarray:
        """For each event and stream, the last launch that had ended when the event went ahead, or -1."""
        place = np.argsort(self._order)
        columns = [np.full(len(began), -1)]
        for stream in np.unique(self.recorded.stream):
            members = np.flatnonzero(self.recorded.stream == stream)
            members = members[np.argsort(place[members])]
            ended = np.searchsorted(
                np.maximum.accumulate(self.recorded.end[members]), began + _ROUNDING_US, "right"
            )
            columns.append(np.r_[-1, members][np.minimum(ended, np.searchsorted(place[members], place))])
        return np.column_stack(columns[1:] or columns)

    def without(self, removed: np.ndarray) -> Timeline:
        """The step without the waits that `removed` marks."""
        recorded, clock, launches = self.recorded, Clock(), self.launches
        events = len(self._order)
        reached, starts, ends = [0.0] * events, [0.0] * events, [0.0] * events + [-np.inf]
        # A blocking copy goes with its wait: both come from the one line.
        before = np.argsort(self._order)[launches:][removed] - 1
        before = before[(before >= 0) & np.r_[recorded.blocking, np.zeros_like(removed)][self._order[before]]]
        work, host = recorded.end - recorded.start, self._host_work.copy()
        work[self._order[before]] = 0
        is_launch = self._order < launches
        between_launches = host[1:][is_launch[1:] & is_launch[:-1]]
        cheapest_launch = between_launches[between_launches > _ROUNDING_US].min(initial=np.inf)
        host[before] -= np.minimum(host[before], cheapest_launch)
        durations, dropped = work.tolist(), removed.tolist()
        facts = (self._needs, self._after_host, self._after_needs)
        in_order = (
            self._order.tolist(),
            host.tolist(),
            *(fact[self._order].tolist() for fact in facts),
        )
        for event, host_work, needs, after_host, after_needs in zip(*in_order, strict=True):
            clock.spend(host_work)
            reached[event] = clock.now_us
            ready = max(max([ends[need] for need in needs]) + after_needs, clock.now_us + after_host)
            if event < launches:  # `needs` keeps each stream in order, and lets measured work overlap
                starts[event], ends[event] = clock.launch(event, durations[event], ready)
            else:
                if not dropped[event - launches]:
                    clock.wait_until(ready)
                ends[event] = clock.now_us
        clock.spend(self._host_tail)
        return replace(
            recorded, issue=np.array(reached[:launches]), start=np.array(starts[:launches]),
            end=np.array(ends[:launches]), wait_start=np.array(reached[launches:]),
            wait_end=np.array(ends[launches:-1]), host_end=clock.now_us,
        )  # fmt: skip
