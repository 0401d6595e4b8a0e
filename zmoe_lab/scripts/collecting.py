"""Make one trace of what the ranks of a script send, however far each of them came."""

from dataclasses import replace
from typing import Any

from zmoe_lab.device.observer import code_at
from zmoe_lab.ranks.results import RankError, TraceCollector
from zmoe_lab.scripts.progress import Progress, bare_chunk
from zmoe_lab.tables.data import RunInfo
from zmoe_lab.tracing import Trace
from zmoe_lab.tracing.assembly.builder import RankLog, merge
from zmoe_lab.tracing.assembly.chunk import Row, StepRows


class ScriptCollector(TraceCollector):
    def __init__(self, info: RunInfo) -> None:
        """`info` describes the run for as long as no recording does."""
        super().__init__()
        self.info = info
        self.progress = {rank: Progress(rank) for rank in range(info.world_size or 1)}
        self._verdict = ""
        self._logs: dict[int, RankLog] = {}  # each rank's latest recording
        self._last_seen: dict[int, str] = {}
        self._suspended: list[int] = []

    def add(self, chunk: Any) -> None:
        self._trace = None
        if isinstance(chunk, Progress):
            if chunk.run_id != self.progress[chunk.rank].run_id:
                self._logs.pop(chunk.rank, None)
            self.progress[chunk.rank] = chunk
        elif chunk.run_id == self.progress[chunk.rank].run_id:
            self._logs.setdefault(chunk.rank, RankLog()).add(chunk)
            self.chunks += 1

    def note_stopped(self, ranks: list[int]) -> None:
        self._suspended, self._trace = ranks, None

    def note_lost(self, last_seen: dict[int, str]) -> None:
        self._last_seen, self._trace = last_seen, None

    def note_failure(self, error: RankError) -> None:
        """Only the parent knows of a hang or a death, and the trace should say so too."""
        if not error.traceback:
            self._verdict, self._trace = "RankError: " + " ".join(str(error).split("\n\n")[0].split()), None

    def so_far(self) -> Trace | None:
        if self._trace is None and (self._logs or self._last_seen):
            info = self._logs[min(self._logs)].info if self._logs else self.info
            logs = [self._log_of(rank, info) for rank in range(info.world_size or 1)]
            self._trace = merge([log for log in logs if log is not None])
            if info.world_size != len(self.progress):
                self._trace.info.notes.append(
                    f"The script trained without joining a process group, so its {len(self.progress)} ranks "
                    "ran as separate copies. This is the trace of the first. One rank is enough for it."
                )
            if self._verdict:
                endings = self._trace.endings
                endings.loc[~endings["how"].isin(["stopped", "raised"]), "error"] = self._verdict
        return self._trace

    def _log_of(self, rank: int, info: RunInfo) -> RankLog | None:
        """The rank's recording. After a failure it has an ending, even if the rank could not send one."""
        log = self._logs.get(rank)
        if not self._last_seen or (log and self.progress[rank].ended):
            return log
        if log:
            log, rows = log.copy(), StepRows()
            rows.add("endings", micro=-1, phase="", **self._ending_of(rank))
            log.end(rows)
        else:
            log = RankLog()
            log.add(bare_chunk(replace(info, ranks=[rank]), self._ending_of(rank)))
        return log

    def _ending_of(self, rank: int) -> Row:
        progress, site = self.progress[rank], self._last_seen[rank]
        if progress.ended:
            return progress.ending or {"how": "stopped"}
        how = "suspended" if rank in self._suspended else "killed"
        return {"how": how, "site": site, "code": code_at(site)}

    def why_unchecked(self) -> str:
        """Why no step was traced. Empty if some was."""
        trace = self.so_far()
        if trace is not None and len(trace.steps):
            return ""
        return max(self.progress.values(), key=lambda one: bool(one.refusal)).why_untraced()

    def require(self) -> Trace:
        if (trace := self.so_far()) is None:
            raise LookupError(self.why_unchecked())
        return trace
