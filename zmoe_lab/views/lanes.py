"""A step's kernels, collectives, copies and host waits, as one timeline per rank."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from zmoe_lab.events import CONTROL_GROUP
from zmoe_lab.views.selection import Selection

LANES = ("compute", "communication", "copy")


@dataclass(frozen=True)
class Timeline:
    """One rank's step, in microseconds since it began."""

    lane: np.ndarray  # for each piece of device work, its place in LANES
    stream: np.ndarray
    blocking: np.ndarray  # true for a copy that the host waits for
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


def launch_latency(issue: np.ndarray, start: np.ndarray) -> float:
    """How long a launch takes to reach an idle device: a low quantile, since most work also queues."""
    known = (issue > 0) & (start > issue)
    delays = start[known] - issue[known]
    return float(np.quantile(delays, 0.02, method="lower")) if len(delays) else 0.0


def _device_work(at: Selection) -> dict[str, np.ndarray]:
    """Columns for this step and the one before, which the device may still be working through."""
    sources = (
        ("kernels", "stream", "host"),
        ("collectives", "group", CONTROL_GROUP),
        ("transfers", "stream", None),
    )
    parts = []
    for lane, (name, column, on_the_host) in enumerate(sources):
        table = at.trace.tables[name]
        steps = table.step.to_numpy()
        rows = np.flatnonzero((steps == at.step) | ((steps == at.step - 1) & (steps >= 0)))
        streams, names = pd.factorize(table[column].iloc[rows])
        on_device = np.array([name != on_the_host for name in names] + [True])[streams]
        rows, streams = rows[on_device], streams[on_device]
        part = {
            key: table[key].to_numpy()[rows] for key in ("rank", "step", "issue_us", "start_us", "end_us")
        }
        blocking = table.blocking.to_numpy()[rows] if "blocking" in table else np.zeros(len(rows), bool)
        parts.append(
            part
            | {"lane": np.full(len(rows), lane), "stream": streams * len(LANES) + lane, "blocking": blocking}
        )
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def timelines(at: Selection, ranks: list[int]) -> dict[int, tuple[Timeline, float]]:
    """For each of `ranks` that recorded times: its timeline, and when that begins on the trace's clock."""
    work = _device_work(at)
    start, end, own = work["start_us"], work["end_us"], work["step"] == at.step
    issue, timed = np.fmin(work["issue_us"], start), np.isfinite(start + end) & (end >= start)
    syncs = at.all_ranks("syncs").sort_values("start_us", kind="stable")
    waits = syncs[["rank", "start_us", "duration_us"]].fillna(0).to_numpy()
    spans = np.vstack([at.all_ranks(name)[["rank", "start_us", "end_us"]] for name in ("steps", "phases")])

    found = {}
    for rank in ranks:
        rows = np.flatnonzero(timed & (work["rank"] == rank))
        _, began, lasted = waits[waits[:, 0] == rank].T
        host = np.r_[spans[spans[:, 0] == rank, 1:].ravel(), began, began + lasted, issue[rows[own[rows]]]]
        host = host[np.isfinite(host)]
        if len(host):
            zero = float(host.min())
            rows = rows[own[rows] | (end[rows] > zero)]
            backlog = end[rows[~own[rows]]].max(initial=zero)
            times = (issue[rows], start[rows], end[rows], began, began + lasted, host.max(), backlog)
            kinds = (work[key][rows] for key in ("lane", "stream", "blocking"))
            found[rank] = Timeline(*(*kinds, *(np.maximum(0, part - zero) for part in times))), zero
    return found
