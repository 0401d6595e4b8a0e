"""What a step would take without one host wait: its recorded launches, run through the queue model again.

A trace does not say what depends on what. The replay assumes that work needed everything that was
launched before it and had ended when it began, so it understates a saving sooner than invent one.
With nothing removed it gives back the recorded times.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from zmoe_lab.device.clock import Clock
from zmoe_lab.views.selection import Selection

LANES = ("compute", "communication", "copy")
_ROUNDING_US = 1e-3


@dataclass(frozen=True)
class Timeline:
    """One rank's step, in microseconds since it began."""

    lane: np.ndarray  # for each piece of device work, its place in LANES
    stream: np.ndarray
    issue: np.ndarray
    start: np.ndarray
    end: np.ndarray
    wait_start: np.ndarray
    wait_end: np.ndarray
    host_end: float
    backlog: float  # until when the device was busy with the step before

    @property
    def finish(self) -> float:
        """When both the host and the device have finished."""
        return float(np.nanmax(self.end, initial=self.host_end))

    @property
    def length(self) -> float:
        """From the finish of the step before to this one's, so that the steps' lengths add up."""
        return self.finish - self.backlog


def _with_backlog(at: Selection, name: str) -> pd.DataFrame:
    """The step's rows, and those of the step before, which the device may still be working through."""
    table = at.trace.tables[name]
    steps = table.step.to_numpy()
    rows = table[
        ["rank", "step", "group" if name == "collectives" else "stream", "issue_us", "start_us", "end_us"]
    ]
    return rows[(steps == at.step) | ((steps == at.step - 1) & (steps >= 0))]


def timelines(at: Selection, ranks: list[int]) -> dict[int, tuple[Timeline, float]]:
    """For each of `ranks` that recorded times: its timeline, and when that begins on the trace's clock."""
    kernels, calls, copies = tables = [
        _with_backlog(at, name) for name in ("kernels", "collectives", "transfers")
    ]
    on_device = np.r_[kernels.stream != "host", calls.group != "control", np.ones(len(copies), bool)]
    lane = np.repeat(range(len(LANES)), [len(table) for table in tables])
    names = (kernels.stream, calls.group, copies.stream)
    stream = np.concatenate([pd.factorize(column)[0] for column in names]) * len(LANES) + lane
    rank_of, step_of, issue, start, end = (
        np.concatenate([table[column].to_numpy() for table in tables])
        for column in ("rank", "step", "issue_us", "start_us", "end_us")
    )
    usable, issue = on_device & (end >= start), np.fmin(issue, start)
    syncs = at.all_ranks("syncs").sort_values("start_us", kind="stable")
    waits = syncs[["rank", "start_us", "duration_us"]].fillna(0).to_numpy()
    spans = np.vstack(
        [at.all_ranks(name)[["rank", "start_us", "end_us"]].to_numpy() for name in ("steps", "phases")]
    )

    found = {}
    for rank in ranks:
        rows = np.flatnonzero(usable & (rank_of == rank))
        own = rows[step_of[rows] == at.step]
        _, began, lasted = waits[waits[:, 0] == rank].T
        host = np.r_[spans[spans[:, 0] == rank, 1:].ravel(), began, began + lasted, issue[own]]
        if np.isfinite(host).any():
            zero = float(np.nanmin(host))
            rows = rows[(step_of[rows] == at.step) | (end[rows] > zero)]
            backlog = end[rows][step_of[rows] != at.step].max(initial=zero) - zero
            times = (issue[rows], start[rows], end[rows], began, began + lasted)
            issued, started, ended, wait_start, wait_end = (np.maximum(0, part - zero) for part in times)
            timeline = Timeline(
                lane[rows],
                stream[rows],
                issued,
                started,
                ended,
                wait_start,
                wait_end,
                np.nanmax(host) - zero,
                backlog,
            )
            found[rank] = timeline, zero
    return found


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
        # What the record leaves unexplained (launch latency, a peer) stays with whatever held the event up.
        lag = began - np.maximum(reached, ready)
        self._latency = float(np.min(recorded.start - issue)) if self.launches else 0.0
        self._after_host, self._after_needs = (
            np.where(ready <= reached, lag, 0),
            np.where(ready > reached, lag, 0),
        )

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
        """The step if the waits that `removed` marks did not hold the host up."""
        recorded, clock, launches = self.recorded, Clock(self._latency), self.launches
        events = len(self._order)
        reached, starts, ends = [0.0] * events, [0.0] * events, [0.0] * events + [-np.inf]
        durations, dropped = (recorded.end - recorded.start).tolist(), removed.tolist()
        facts = (self._needs, self._after_host, self._after_needs)
        in_order = (
            self._order.tolist(),
            self._host_work.tolist(),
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
