"""One profile as the tables of one rank."""

from collections import Counter
from math import nan
from typing import Any

import pandas as pd

from zmoe_lab.tracing.profiler import comms
from zmoe_lab.tracing.profiler.phases import PhaseIndex
from zmoe_lab.tracing.profiler.sites import locate
from zmoe_lab.tracing.profiler.spans import ProfileEvents, Span

SYNCHRONIZE = {f"{api}{what}Synchronize" for api in ("cuda", "hip") for what in ("Stream", "Device", "Event")}
# On ROCm, `.item()` and `.cpu()` wait inside the copy, and no Synchronize call follows.
BLOCKING_COPIES = {"hipMemcpyWithStream", "hipMemcpy", "hipMemcpyDtoH", "hipMemcpyHtoD"}

_DIRECTIONS = {"HtoD": "to_device", "DtoH": "to_host"}
_HIP_DIRECTIONS = {1: "to_device", 2: "to_host"}  # hipMemcpyKind

Row = dict[str, Any]


class ProfileTables:
    def __init__(self, profile: ProfileEvents, groups: dict[str, str]) -> None:
        self._profile, self._groups = profile, groups
        self.phases = PhaseIndex(profile)
        self._streams = _name_streams(profile.work)
        self._copies = {profile.launch_of(work): work for work in profile.work if work.kind == "copy"}
        self._collectives = [work for work in profile.work if work.is_collective]
        self._blocking = [
            call
            for call in profile.calls
            if call.kind == "runtime" and call.name in SYNCHRONIZE | BLOCKING_COPIES
        ]
        launches = [*self._copies, *map(profile.launch_of, self._collectives)]
        self._stacks = profile.stacks({*self._blocking, *filter(None, launches)})

        # PyTorch makes a blocking copy as an asynchronous one and a wait, both within one operator.
        copy_within = {
            self._stacks[call][-1]: copy
            for call, copy in self._copies.items()
            if call and self._in_operator(call)
        }
        self._awaited = {
            call: copy
            for call in self._blocking
            if (
                copy := self._copies.get(call)
                or (self._in_operator(call) and copy_within.get(self._stacks[call][-1]))
            )
        }

    def tables(self) -> dict[str, pd.DataFrame]:
        kernels = [work for work in self._profile.work if work.kind == "kernel" and not work.is_collective]
        rows = {
            "steps": self.phases.step_rows(),
            "phases": self.phases.phase_rows(),
            "syncs": [self._sync(call) for call in self._blocking],
            "collectives": self._collective_rows(),
            "transfers": self._transfer_rows(),
            "kernels": [{**self._timing(kernel), "name": kernel.name} for kernel in kernels],
        }
        return {name: pd.DataFrame(table) for name, table in rows.items()}

    def count_items(self) -> tuple[int, int]:
        """Calls of `aten::item`, and how many of them waited: one on a host tensor does not."""
        items = {
            frame for frame in self._profile.frames if (frame.kind, frame.name) == ("operator", "aten::item")
        }
        waiting = items.intersection(frame for call in self._blocking for frame in self._stacks[call])
        return len(items), len(waiting)

    def pageable_copy_us(self) -> float:
        """The host's time inside CUDA calls that copy pageable memory, which return only when it is safe."""
        return sum(
            call.duration
            for call, copy in self._copies.items()
            if call and _blocks_the_host(call, copy) and call.name not in BLOCKING_COPIES
        )

    def _in_operator(self, call: Span) -> bool:
        return bool(self._stacks[call]) and self._stacks[call][-1].name.startswith("aten::")

    def _timing(self, work: Span) -> Row:
        launch = self._profile.launch_of(work)
        return {
            **self.phases.at((launch or work).start),
            "stream": self._streams.get(work.number("stream"), ""),
            "issue_us": launch.start if launch else nan,
            "start_us": work.start,
            "end_us": work.end,
        }

    def _site(self, launch: Span | None) -> str:
        return locate(launch, self._stacks[launch])["site"] if launch else ""

    def _sync(self, call: Span) -> Row:
        stream = -1
        if wait := self._profile.waits.get(call.number("correlation")):
            stream = wait.number("wait_on_stream" if "Event" in call.name else "stream")
        elif call in self._awaited:
            stream = self._awaited[call].number("stream")
        name = self._streams.get(stream, "") if stream >= 0 else ""
        return {
            **self.phases.at(call.start),
            **locate(call, self._stacks[call]),
            "op": call.name,
            "stream": "all" if "Device" in call.name else name,
            "start_us": call.start,
            "duration_us": call.duration,
        }

    def _transfer_rows(self) -> list[Row]:
        awaited = set(self._awaited.values())
        rows = []
        for copy in self._profile.work:
            launch = self._profile.launch_of(copy)
            if copy.kind == "copy" and (direction := _direction(copy, launch)):
                blocking = copy in awaited or _blocks_the_host(launch, copy)
                row = {"direction": direction, "bytes": copy.number("bytes"), "blocking": blocking}
                rows.append({**self._timing(copy), **row, "site": self._site(launch)})
        return rows

    def _collective_rows(self) -> list[Row]:
        rows = []
        for kernel in sorted(
            self._collectives, key=lambda work: (self._profile.launch_of(work) or work).start
        ):
            launch = self._profile.launch_of(kernel)
            what = comms.describe(kernel, self._stacks[launch] if launch else [], self._groups)
            rows.append({**self._timing(kernel), **what, "device": "cuda", "site": self._site(launch)})
        if not self._profile.work:  # with no GPU, gloo's own annotations are the collectives
            for frame in self._profile.frames:
                if frame.name.startswith("gloo:"):
                    rows.append({**self._timing(frame), **comms.describe(frame, [], {}), "device": "cpu"})
        return rows


def _blocks_the_host(launch: Span | None, copy: Span) -> bool:
    # A copy to pageable memory always blocks. A small one from it does not: the driver buffers it.
    return "-> Pageable" in copy.name or bool(
        launch and (launch.name == "cudaMemcpy" or ("Pageable" in copy.name and launch.end > copy.start + 1))
    )


def _direction(copy: Span, launch: Span | None) -> str:
    """Empty for a copy within the GPU. ROCm may call an `.item()` DtoD, so a blocking call is asked first."""
    if launch and launch.name in BLOCKING_COPIES and launch.number("kind") in _HIP_DIRECTIONS:
        return _HIP_DIRECTIONS[launch.number("kind")]
    return next((direction for word, direction in _DIRECTIONS.items() if word in copy.name), "")


def _name_streams(work: list[Span]) -> dict[int, str]:
    """Name streams as `lab` does, by what runs on them. All but the busiest of a kind keep their number."""
    counts = Counter(
        (
            "comm" if span.is_collective else "compute" if span.kind == "kernel" else "copy",
            span.number("stream"),
        )
        for span in work
    )
    names: dict[int, str] = {}
    for role in ("compute", "comm", "copy"):
        streams = [
            stream for (kind, stream), _ in counts.most_common() if kind == role and stream not in names
        ]
        names |= {stream: f"{role} {stream}" if index else role for index, stream in enumerate(streams)}
    return names
