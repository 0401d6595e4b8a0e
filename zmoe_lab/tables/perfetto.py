"""Write a trace in the Trace Event Format, which ui.perfetto.dev opens.

Each rank is a process, and the host and each of its streams are tracks.
"""

import gzip
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from zmoe_lab import atomic
from zmoe_lab.tables.data import TraceData
from zmoe_lab.tables.schema import MEMORY_KINDS

Row = dict[str, Any]

_TRACK_ORDER = ("host", "compute", "comm", "copy")


class _Slice(NamedTuple):
    start_ns: int
    end_ns: int
    name: str
    table: str
    details: Row


def write(trace: TraceData, path: str | os.PathLike[str]) -> None:
    """A name that ends in `.gz` gets a gzipped file."""
    name = Path(path).name
    with (
        atomic.replacing(path) as draft,
        draft.open("wb") as file,
        gzip.GzipFile(name, "wb", 5, file) if name.endswith(".gz") else nullcontext(file) as stream,
    ):
        stream.write(b'{"traceEvents": [')
        for index, event in enumerate(_events(trace)):
            stream.write((",\n" if index else "\n").encode() + json.dumps(event).encode())
        about = {key: str(value) for key, value in asdict(trace.info).items()}
        stream.write(f'\n], "metadata": {json.dumps(about)}}}\n'.encode())


def _events(trace: TraceData) -> Iterator[Row]:
    tracks = _tracks(trace)
    ranks = sorted({*trace.info.ranks, *(rank for rank, _ in tracks), *trace.memory["rank"].tolist()})
    # Processes and threads share one set of ids, in which 0 is the idle task.
    pids = {rank: index + 1 for index, rank in enumerate(ranks)}
    tids = count(len(ranks) + 1)
    clock = " (modelled time)" if trace.info.clock == "modelled" else ""
    for rank, pid in pids.items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"rank {rank}{clock}"}}
        yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}

    for rank, track in sorted(tracks, key=_track_order):
        for number, lane in enumerate(_lanes(tracks[rank, track], nest=track == "host")):
            tid = next(tids)
            where = {"pid": pids[rank], "tid": tid}
            name = f"{track} (overlap {number})" if number else track
            yield {"ph": "M", "name": "thread_name", **where, "args": {"name": name}}
            yield {"ph": "M", "name": "thread_sort_index", **where, "args": {"sort_index": tid}}
            for one in lane:
                times = {"ts": one.start_ns / 1000, "dur": (one.end_ns - one.start_ns) / 1000}
                yield {"ph": "X", "name": one.name, "cat": one.table, **where, **times, "args": one.details}

    for row in _rows(trace, "memory"):
        if "time_us" in row and row.get("rank") in pids:
            kinds = {kind: row[kind] for kind in MEMORY_KINDS if kind in row}
            name = f"{row.get('place', '')} bytes:"
            yield {"ph": "C", "name": name, "pid": pids[row["rank"]], "ts": row["time_us"], "args": kinds}


def _track_order(key: tuple[int, str]) -> tuple[int, int, str]:
    rank, track = key
    role = track.partition(" ")[0]
    return rank, _TRACK_ORDER.index(role) if role in _TRACK_ORDER else len(_TRACK_ORDER), track


def _rows(trace: TraceData, table: str) -> Iterator[Row]:
    """Each row without what was not recorded. JSON has no NaN and no infinity."""
    columns = list(trace.tables[table].columns)
    for values in trace.tables[table].itertuples(index=False, name=None):
        yield {
            column: value
            for column, value in zip(columns, values, strict=True)
            if value not in ("", -1) and not (isinstance(value, float) and not math.isfinite(value))
        }


def _tracks(trace: TraceData) -> dict[tuple[int, str], list[_Slice]]:
    tracks: dict[tuple[int, str], list[_Slice]] = defaultdict(list)

    def add(table: str, row: Row, track: str, name: str, **times: float | None) -> None:
        """A slice from the row's `start_us` to its `end_us`, unless `times` gives others."""
        start, end = (times.get(key, row.get(key)) for key in ("start_us", "end_us"))
        if start is not None:
            start_ns = round(start * 1000)
            end_ns = start_ns if end is None else max(start_ns, round(end * 1000))
            details = {
                key: value for key, value in row.items() if key not in ("rank", "name", "start_us", "end_us")
            }
            tracks[row.get("rank", 0), track].append(_Slice(start_ns, end_ns, name, table, details))

    for row in _rows(trace, "steps"):
        add("steps", row, "host", f"step {row.get('step')}")
    for row in _rows(trace, "phases"):
        add("phases", row, "host", row.get("phase", "phase"))
    for row in _rows(trace, "syncs"):
        end = row.get("start_us", 0) + row.get("duration_us", 0)
        add("syncs", row, "host", f"wait: {row.get('op', '')}", end_us=end)
    for row in _rows(trace, "buckets"):
        name = f"flush bucket {row.get('bucket')}"
        add("buckets", row, "host", name, start_us=row.get("flush_us"), end_us=None)
    for row in _rows(trace, "kernels"):
        add("kernels", row, row.get("stream", "compute"), row.get("name", "kernel"))
    for row in _rows(trace, "transfers"):
        name = f"copy {row.get('direction', '').replace('_', ' ')}"
        add("transfers", row, row.get("stream", "copy"), name)
    for row in _rows(trace, "collectives"):
        name = ": ".join(row[key] for key in ("op", "label") if key in row)
        # One that never ran, as in a hang, shows as a moment where it was called.
        add("collectives", row, "comm", name, start_us=row.get("start_us", row.get("issue_us")))
    return tracks


def _lanes(slices: list[_Slice], nest: bool) -> list[list[_Slice]]:
    """Perfetto drops a slice that straddles the end of another, so such a one moves to a further track."""
    lanes: list[list[_Slice]] = []
    open_ends: list[list[int]] = []  # for each lane, a stack
    for one in sorted(slices, key=lambda one: (one.start_ns, -one.end_ns)):
        for lane, ends in zip(lanes, open_ends, strict=True):
            while ends and ends[-1] <= one.start_ns:
                ends.pop()
            if not ends or (one.end_ns <= ends[-1] and (nest or one.start_ns == one.end_ns)):
                lane.append(one)
                ends.append(one.end_ns)
                break
        else:
            lanes.append([one])
            open_ends.append([one.end_ns])
    return lanes
