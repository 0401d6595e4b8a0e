"""Collect the ranks' chunks within a memory budget, and merge them into a trace."""

import copy
from collections.abc import Iterator

from zmoe_lab.tables.data import RunInfo, TraceData
from zmoe_lab.tables.evidence import derive
from zmoe_lab.tables.joining import join
from zmoe_lab.tracing.assembly.chunk import Chunk, StepRows, unpack
from zmoe_lab.tracing.data import Trace

KEPT_AT_EACH_END = 4  # steps that keep their detail longest: faults show at the start, crashes at the end


class RankLog:
    """One rank's chunks. Past the budget, only every 2nd, 4th, 8th... step keeps its detail.

    Which steps lose it depends on their numbers alone, so all ranks keep the same ones with no communication.
    """

    def __init__(self) -> None:
        self.info = RunInfo()
        self._summaries: list[tuple[int, int, bytes]] = []
        self._details: dict[int, Chunk] = {}  # by step, oldest first
        self._bytes = 0
        self._stride = 1

    def __len__(self) -> int:
        return len(self._summaries)

    def add(self, chunk: Chunk) -> None:
        self.info = chunk.info or self.info
        self._summaries.append((chunk.rank, chunk.step, chunk.summary))
        if not chunk.detail:
            return
        self._details[chunk.step] = chunk
        self._bytes += len(chunk.detail)
        # `aged` is the step that has just stopped being one of the latest few.
        first, aged = self._summaries[0][1], chunk.step - KEPT_AT_EACH_END - 1
        if aged >= first + KEPT_AT_EACH_END and aged % self._stride:
            self._drop(aged)
        while self._bytes > chunk.max_bytes:
            middle = [step for step in self._details if first + KEPT_AT_EACH_END <= step <= aged]
            if middle:
                self._stride *= 2
            # If only the first and the latest steps are left and still too large, drop from the inside out.
            ends = list(self._details)
            for step in [s for s in middle if s % self._stride] if middle else [ends[len(ends) // 2]]:
                self._drop(step)

    def suspend(self) -> None:
        """End the recording of a rank whose process is paused, as by SIGSTOP, unless it has ended."""
        if "endings" not in unpack(self._summaries[-1:]):
            rows = StepRows()
            rows.add("endings", micro=-1, phase="", how="suspended", error="")
            self.end(rows)

    def end(self, rows: StepRows) -> None:
        """Add the rows of the unfinished step, for a rank that has not sent them itself."""
        rank, step, _ = self._summaries[-1]
        step += len(self) > 1  # the first chunk only describes the model, and has the first step's number
        self._summaries.append((rank, step, rows.pack(summary=True)))
        self._details[step] = Chunk(rank, step, None, self.info.run_id, 0, b"", rows.pack(summary=False))

    def copy(self) -> "RankLog":
        twin = copy.copy(self)
        twin._summaries, twin._details = list(self._summaries), dict(self._details)
        return twin

    def chunks(self) -> Iterator[Chunk]:
        """The chunks in their order, without the detail that has been dropped."""
        for number, (rank, step, summary) in enumerate(list(self._summaries)):
            kept = self._details.get(step) if number else None
            info = None if number else self.info
            yield Chunk(rank, step, info, self.info.run_id, 0, summary, kept.detail if kept else b"")

    def _drop(self, step: int) -> None:
        if chunk := self._details.pop(step, None):
            self._bytes -= len(chunk.detail)

    def packed(self) -> Iterator[tuple[int, int, bytes]]:
        yield from self._summaries
        yield from ((chunk.rank, step, chunk.detail) for step, chunk in self._details.items())

    def detailed(self) -> set[tuple[int, int]]:
        """The (rank, step) pairs that still have their detail."""
        return {(chunk.rank, step) for step, chunk in self._details.items()}


def merge(logs: list[RankLog]) -> Trace:
    info = join([TraceData(log.info) for log in logs]).info
    tables = unpack(packed for log in logs for packed in log.packed())
    if (steps := tables.get("steps")) is not None:
        detailed = set().union(*(log.detailed() for log in logs))
        steps["thinned"] = [pair not in detailed for pair in zip(steps["rank"], steps["step"], strict=True)]
        if steps["thinned"].any():
            info.notes.append(
                "To stay within its memory budget, the trace dropped the detail of some steps, which "
                "`steps.thinned` marks. `steps` and `norms` cover every step, and so do the checks of the "
                "norm, clipping and skipping. Raise `max_bytes` in `trace` to keep more."
            )
    trace = Trace(info, tables)
    derive(trace)
    return trace


class TraceBuilder:
    """Takes the chunks of all ranks in any interleaving. One launch may hold several recordings."""

    def __init__(self) -> None:
        self._recordings: dict[str, dict[int, RankLog]] = {}

    def add(self, chunk: Chunk) -> None:
        logs = self._recordings.setdefault(chunk.run_id, {})
        logs.setdefault(chunk.rank, RankLog()).add(chunk)

    def suspend(self, ranks: list[int]) -> None:
        for logs in self._recordings.values():
            for rank in logs.keys() & ranks:
                logs[rank].suspend()

    def trace(self) -> Trace | None:
        """The recording that began last, as far as it has come."""
        logs = next(reversed(self._recordings.values()), None)
        return merge([logs[rank] for rank in sorted(logs)]) if logs else None
