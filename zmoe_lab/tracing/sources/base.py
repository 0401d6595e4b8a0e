"""What an adapter tells the recorder about an engine. All measuring is done elsewhere."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

from zmoe_lab.device import Accelerator
from zmoe_lab.tables.data import RunInfo
from zmoe_lab.tracing.probes.sampling import Piece

if TYPE_CHECKING:
    from zmoe_lab.tracing.recorder import Recorder


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


class Source(ABC):
    accelerator: Accelerator
    info: RunInfo
    pieces: list[Piece]
    step: int  # windows that the engine had finished when the recording began
    fresh: bool  # none of them was an update
    mid_window: bool  # some of this window's gradient came before the recording
    averages_ranks = True  # or else the user asked for their sum
    memory_is_cheap = True  # so it is read at every flush and gather, and not only between phases

    def __init__(self) -> None:
        self.undo: list[Callable[[], object]] = []

    @abstractmethod
    def attach(self, recorder: "Recorder") -> None:
        """Start calling `recorder`, and add to `undo` whatever ends that."""

    @abstractmethod
    def memory(self) -> dict[str, dict[str, int]]:
        """Bytes of model state, by place ("device", "host") and kind (the `memory` table's columns)."""

    def detach(self) -> None:
        while self.undo:
            self.undo.pop()()
