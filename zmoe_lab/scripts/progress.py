"""What a rank tells about its script, besides the trace."""

from dataclasses import dataclass

from zmoe_lab.tables.data import RunInfo
from zmoe_lab.tracing.assembly.chunk import Chunk, Row, StepRows
from zmoe_lab.tracing.recording import DEFAULT_MAX_BYTES

_TRAINS_NOTHING = (
    "The script made no step with an engine or a torch.optim optimizer, so no training was checked. If it "
    "trains only when it is given some argument, put that after the script's name."
)


@dataclass
class Progress:
    rank: int  # as the launcher numbers the processes, whether or not the script joins them
    model: str = ""  # the class of the model that is traced
    site: str = ""  # the script's line at which it was found
    run_id: str = ""  # of that recording
    refusal: str = ""  # why training that was seen is not traced
    stopped: bool = False  # the script was ended after enough steps
    ended: bool = False  # the rank has sent all that it will
    ending: Row | None = None  # how it failed, if no recording was there to say so

    def why_untraced(self) -> str:
        if self.refusal:
            return f"The script's training was not traced, so it was not checked. {self.refusal}"
        return _TRAINS_NOTHING


def bare_chunk(info: RunInfo, ending: Row) -> Chunk:
    """All that there is to record of a rank that failed before its training began."""
    rows = StepRows()
    rows.add("endings", **{"micro": -1, "phase": "", **ending})
    return Chunk(info.ranks[0], 0, info, info.run_id, DEFAULT_MAX_BYTES, rows.pack(summary=True), b"")
