"""From profiler files to one trace: which rank each file is, and what the profiles cannot tell."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import pandas as pd

from zmoe_lab import atomic
from zmoe_lab.tables import TraceError, limits
from zmoe_lab.tables.data import RunInfo, TraceData
from zmoe_lab.tables.joining import join
from zmoe_lab.tables.schema import SCHEMA
from zmoe_lab.tracing.profiler.comms import listed_groups
from zmoe_lab.tracing.profiler.rows import ProfileTables
from zmoe_lab.tracing.profiler.spans import ProfileEvents, clean_text, sort_events, whole_number
from zmoe_lab.tracing.profiler.stream import ForeignFileError, read_events

_NO_VALUES = "A profile records times and sizes, not tensors. Wrap the engine in `zl.trace` to get this."
_NO_GPU = "The profile has no GPU activity. Record with `ProfilerActivity.CUDA` on a GPU."
_NO_PHASES = "The profile has no module, autograd or optimizer events."


@dataclass
class _ProfileFile:
    """What is kept of one file. Its events are not, or a folder would need them all in memory at once."""

    name: str
    rank: int | None
    world_size: int | None
    hardware: str
    process: str
    origin: float
    length: float
    has_gpu: bool
    has_step_marks: bool
    tables: dict[str, pd.DataFrame]
    counts: dict[str, float]


def read_profiles(path: str | os.PathLike[str]) -> TraceData:
    """A `torch.profiler` file, plain or gzipped, or a folder with one or more for each rank."""
    path = atomic.expand(path)
    if not path.exists():
        raise TraceError(f"{path} does not exist.")
    if not path.is_dir():
        limits.check_file(path, path.resolve().parent)
        return _combine([_read_file(path)], [])

    recordings, others = [], []
    for file in sorted(path.iterdir()):
        if (
            file.name.lower().endswith((".json", ".gz"))
            and not file.name.startswith(".")
            and not file.is_dir()
        ):
            limits.check_file(file, path)
            try:
                recordings.append(_read_file(file))
            except ForeignFileError as error:  # such as the job's config
                others.append(str(error).replace(str(file), clean_text(file.name)))
    if not recordings:
        found = " ".join(others[:3]) or (
            "It has no .json or .gz file." if any(path.iterdir()) else "It is empty."
        )
        raise TraceError(f"{path} holds neither a saved trace nor a PyTorch profile. {found}")
    return _combine(recordings, [f"Skipped: {why}" for why in others[:10]])


def from_events(events: Iterable[Any], distributed_info: dict[str, Any] | None = None) -> TraceData:
    """One rank's "traceEvents", already parsed. Times count from the earliest event."""
    profile = sort_events(events, "The list of events")
    return _combine([_summarize("the profile", profile, {"distributedInfo": distributed_info})], [])


def _read_file(file: Path) -> _ProfileFile:
    header: dict[str, Any] = {}
    profile = sort_events(read_events(file, header), file)
    return _summarize(clean_text(file.name), profile, header)


def _summarize(name: str, profile: ProfileEvents, header: dict[str, Any]) -> _ProfileFile:
    distributed = header.get("distributedInfo")
    distributed = distributed if isinstance(distributed, dict) else {}
    rank, world_size = (_optional_count(distributed.get(key)) for key in ("rank", "world_size"))
    limits.check_ranks([rank or 0], world_size, name)
    devices = header.get("deviceProperties")
    first = devices[0] if isinstance(devices, list) and devices else None
    rows = ProfileTables(profile, listed_groups(distributed))
    items, waiting_items = rows.count_items()
    return _ProfileFile(
        name=name,
        rank=rank,
        world_size=world_size,
        hardware=clean_text(first.get("name")) if isinstance(first, dict) else "",
        process=profile.process,
        origin=profile.origin,
        length=profile.length,
        has_gpu=bool(profile.work or profile.calls),
        has_step_marks=rows.phases.has_step_marks,
        tables=rows.tables(),
        counts={
            "items": items,
            "waiting_items": waiting_items,
            "pageable_us": rows.pageable_copy_us(),
            "unlaunched": sum(work.kind == "kernel" and not profile.launch_of(work) for work in profile.work),
            "malformed": profile.malformed,
            "escaped": header.get("escaped", 0),
        },
    )


def _optional_count(value: object) -> int | None:
    if type(value) is int and value >= 0:  # of any size, so that the limit sees it
        return value
    return whole_number(value) if whole_number(value) >= 0 else None


def _combine(recordings: list[_ProfileFile], notes: list[str]) -> TraceData:
    sized = {one.world_size: one.name for one in recordings if one.world_size is not None}
    if len(sized) > 1:
        sizes = " and ".join(f"{name} has {size} ranks" for size, name in list(sized.items())[:2])
        raise TraceError(
            f"These profiles are from different jobs: {sizes}. Give each job a folder of its own."
        )
    world_size = next(iter(sized), None)
    has_gpu = any(one.has_gpu for one in recordings)
    info = RunInfo(
        source="profiler",
        device="cuda" if has_gpu else "cpu",
        hardware=next((one.hardware for one in recordings if one.hardware), ""),
        world_size=world_size,
        notes=notes + _remarks(recordings),
    )
    by_rank = _by_rank(recordings)
    limits.check_ranks(list(by_rank), world_size, "This set of profiles")
    trace = join([TraceData(replace(info, ranks=[rank]), _chain(rank, own)) for rank, own in by_rank.items()])
    for name in SCHEMA:
        if name not in recordings[0].tables:
            trace.info.lacks[name] = _NO_VALUES
        elif trace.tables[name].empty and (name == "phases" or not has_gpu):
            trace.info.lacks[name] = _NO_PHASES if name == "phases" else _NO_GPU
    return trace


def _by_rank(recordings: list[_ProfileFile]) -> dict[int, list[_ProfileFile]]:
    """A file's name is never trusted. Processes that recorded no rank take the free numbers in turn."""
    taken = {one.rank for one in recordings}
    free = (rank for rank in count() if rank not in taken)
    given: dict[str, int] = {}
    by_rank: dict[int, list[_ProfileFile]] = {}
    for one in recordings:
        if one.rank is None and one.process not in given:
            given[one.process] = next(free)
        by_rank.setdefault(given[one.process] if one.rank is None else one.rank, []).append(one)
    return by_rank


def _chain(rank: int, windows: list[_ProfileFile]) -> dict[str, pd.DataFrame]:
    """A profiler with a repeating schedule writes a file per window. They go on one clock."""
    windows.sort(key=lambda one: one.origin)
    for earlier, later in pairwise(windows):
        if earlier.process != later.process or earlier.origin + earlier.length > later.origin:
            raise TraceError(
                f"{earlier.name} and {later.name} are both rank {rank}, but not successive recordings of one "
                "process. Open one of them, or give each job a folder of its own."
            )
    pieces: dict[str, list[pd.DataFrame]] = {}
    for index, one in enumerate(windows):
        for name, table in one.tables.items():
            if len(table):
                moments = [key for key in table.columns if key.endswith("_us") and key != "duration_us"]
                table[moments] += one.origin - windows[0].origin
                step = table["step"] if one.has_step_marks else index
                pieces.setdefault(name, []).append(table.assign(rank=rank, step=step))
    return {name: pd.concat(tables) for name, tables in pieces.items()}


def _remarks(recordings: list[_ProfileFile]) -> list[str]:
    total = {key: sum(one.counts[key] for one in recordings) for key in recordings[0].counts}
    remarks = []
    if len(recordings) > 1 and any(one.rank is None for one in recordings):
        remarks.append(
            "Some files record no rank. Their processes are numbered in the order of the file names."
        )
    if not all(one.has_step_marks for one in recordings):
        remarks.append("There are no ProfilerStep marks, so a whole recording counts as one step.")
    if total["items"]:
        remarks.append(
            f"Calls of aten::item: {total['items']:,}. With a wait for the GPU: {total['waiting_items']:,}."
        )
    if total["pageable_us"] > 1000:
        remarks.append(
            f"Beyond the waits in `syncs`, the host spent {total['pageable_us'] / 1000:,.1f} ms inside "
            "calls that copy pageable memory. They are blocking rows of `transfers`."
        )
    if total["unlaunched"]:
        remarks.append(f"Kernels with no recorded launch, and so no `issue_us`: {total['unlaunched']:,}.")
    if total["escaped"]:
        remarks.append(f"Names with a bare quote or backslash, read as they stand: {total['escaped']:,}.")
    if total["malformed"]:
        remarks.append(f"Events left out for lack of a name, a time or a duration: {total['malformed']:,}.")
    return remarks
