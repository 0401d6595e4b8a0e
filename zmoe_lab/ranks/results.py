"""What a call on the ranks gives back, when it works and when it does not."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from zmoe_lab.markup import escape_undecodable
from zmoe_lab.ranks import cells

if TYPE_CHECKING:
    from zmoe_lab.tracing import Trace, TraceBuilder


class TraceCollector:
    """Collects the chunks of trace that the ranks send, and merges them into a `Trace` when asked."""

    def __init__(self) -> None:
        self._builder: TraceBuilder | None = None
        self._trace: Trace | None = None
        self.chunks = 0

    def add(self, chunk: Any) -> None:
        if self._builder is None:
            from zmoe_lab.tracing import TraceBuilder  # a launch that traces nothing needs no pandas

            self._builder = TraceBuilder()
        self._builder.add(chunk)
        self._trace = None
        self.chunks += 1

    def note_stopped(self, ranks: list[int]) -> None:
        """A stopped process cannot write down how its recording ended, so the parent does."""
        if self._builder is not None and ranks:
            self._builder.suspend(ranks)
            self._trace = None

    def note_lost(self, last_seen: dict[int, str]) -> None:
        """The call has failed, and no more will come. This is the user's line that each rank was last on."""

    def so_far(self) -> "Trace | None":
        if self._trace is None and self._builder is not None:
            self._trace = self._builder.trace()
            if self._trace is not None and cells.shell():
                _label_cells(self._trace)
        return self._trace

    def require(self) -> "Trace":
        trace = self.so_far()
        if trace is None:
            raise LookupError(
                "Nothing was traced. In the code that the ranks run, put the training loop inside "
                "`with zl.trace(engine):`."
            )
        return trace


Recording = TraceCollector  # its name in stored pickles of a `Run`


def _label_cells(trace: "Trace") -> None:
    """Only the kernel knows which cell a rank's `file:line` stands for."""
    for name, table in trace.tables.items():
        if "site" in table:
            labels = {site: cells.label_site(site) for site in table["site"].unique()}
            trace.tables[name] = table.assign(site=table["site"].replace(labels))


class Run(Sequence[Any]):
    """`run[r]` is what rank r returned."""

    def __init__(self, values: list[Any], traces: TraceCollector) -> None:
        self._values = values
        self._recording = traces

    @property
    def trace(self) -> "Trace":
        """What `zl.trace` recorded, with all ranks merged."""
        return self._recording.require()

    def __getitem__(self, rank: Any) -> Any:
        return self._values[rank]

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Run({self._values!r})"


class RankError(RuntimeError):
    """A rank raised, died or hung.

    `rank` is where the trouble began. If it raised, `traceback` is its traceback as text, and
    `exception` is the exception itself where that can be pickled.
    """

    def __init__(
        self, message: str, rank: int = 0, traceback: str = "", exception: BaseException | None = None
    ) -> None:
        super().__init__(escape_undecodable(message))
        self.rank = rank
        self.traceback = escape_undecodable(traceback)
        self.exception = exception
        self._recording = TraceCollector()

    @property
    def trace(self) -> "Trace | None":
        """The steps that were traced before the failure."""
        return self._recording.so_far()

    def _render_traceback_(self) -> list[str]:
        return without_frames(self)


def without_frames(error: BaseException) -> list[str]:
    """A traceback for IPython. The parent's frames say nothing of what happened in a rank."""
    headline = f"\x1b[31m{type(error).__name__}\x1b[0m: {error}"
    return "\n".join([headline, *getattr(error, "__notes__", [])]).split("\n")
