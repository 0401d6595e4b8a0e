"""What a rank tells about its script, besides the trace."""

from dataclasses import dataclass

from zmoe_lab.tables.data import RunInfo
from zmoe_lab.tracing.assembly.chunk import Chunk, Row, StepRows
from zmoe_lab.tracing.recording import DEFAULT_MAX_BYTES

_TRAINS_NOTHING = (
    "The script made no step with an engine or a torch.optim optimizer, so no training was checked."
)
_NO_BACKWARD = "If it trains only when it is given some argument, put that after the script's name."
_NO_UPDATE = "It ran backward, but `optimizer.step()` never followed."
_BY_HAND = (
    "It ran backward and changed the weights by hand, which cannot be traced. To have it checked, let an "
    "optimizer make the update: `torch.optim.SGD` does what `p.data.add_(p.grad, alpha=-lr)` does."
)


@dataclass
class Progress:
    rank: int  # as the launcher numbers the processes, whether or not the script joins them
    model: str = ""  # the class of the model that is traced
    site: str = ""  # the script's line at which it was found
    run_id: str = ""  # of that recording
    refusal: str = ""  # why training that was seen is not traced
    ran_backward: bool = False  # with no step after it
    by_hand: bool = False  # the weights changed between backward passes, and there is no optimizer
    stopped: bool = False  # the script was ended after enough steps
    ended: bool = False  # the rank has sent all that it will
    ending: Row | None = None  # how it failed, if no recording was there to say so

    def why_untraced(self) -> str:
        if self.refusal:
            return f"The script's training was not traced, so it was not checked. {self.refusal}"
        why = _BY_HAND if self.by_hand else _NO_UPDATE if self.ran_backward else _NO_BACKWARD
        stopped = " The script was then stopped; --steps lets it go further." * self.stopped
        return f"{_TRAINS_NOTHING} {why}{stopped}"


def bare_chunk(info: RunInfo, ending: Row) -> Chunk:
    """All that there is to record of a rank that failed before its training began."""
    rows = StepRows()
    rows.add("endings", **{"micro": -1, "phase": "", **ending})
    return Chunk(info.ranks[0], 0, info, info.run_id, DEFAULT_MAX_BYTES, rows.pack(summary=True), b"")
