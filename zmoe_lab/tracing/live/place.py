"""Follow where a rank is, so that its `endings` row can say so."""

import sys
import threading
import time
import traceback
from collections.abc import Callable

from zmoe_lab.device.observer import code_at
from zmoe_lab.events import CollectiveStarted, CollectiveTimed, Event, PhaseEnded, PhaseStarted
from zmoe_lab.tracing.assembly.chunk import Row
from zmoe_lab.tracing.live import stacks
from zmoe_lab.tracing.probes.timeline import TimelineProbe
from zmoe_lab.tracing.recorder import Recorder

Move = PhaseStarted | PhaseEnded | CollectiveStarted | CollectiveTimed


class PlaceTracker:
    """A rank moves when it starts or ends a phase or a collective. Any thread may ask where it is."""

    def __init__(self, recorder: Recorder) -> None:
        self.on_move: Callable[[Move], object] | None = None
        self._timeline: TimelineProbe = recorder.timeline
        self._thread = threading.get_ident()  # the one that trains
        self._moved_at = time.monotonic()
        self._site = ""
        self._unended: dict[int, CollectiveStarted] = {}
        self._record = self._timeline.record
        vars(self._timeline)["record"] = self._follow
        recorder.source.undo.append(lambda: vars(self._timeline).pop("record"))

    def _follow(self, event: Event) -> None:
        self._record(event)
        if not isinstance(event, Move):
            return
        self._moved_at = time.monotonic()
        if isinstance(event, CollectiveStarted):
            self._unended[event.id] = event
        elif isinstance(event, CollectiveTimed):
            self._unended.pop(event.id, None)
        elif isinstance(event, PhaseStarted) and event.phase != "backward":  # autograd has its own threads
            self._thread = threading.get_ident()
        elif event.phase == "step":
            self._unended = {}  # these were never waited for
        if self.on_move is not None:
            self.on_move(event)

    @property
    def waited_s(self) -> float:
        return time.monotonic() - self._moved_at

    def at_move(self, event: Move | None) -> Row:
        """The place of the calling thread, which has just moved."""
        # A thread of autograd's may have no frame of the user's, so the last one stands.
        self._site = stacks.user_site(traceback.walk_stack(sys._getframe())) or self._site
        return self._place(self._site, isinstance(event, CollectiveStarted))

    def now(self, error: BaseException | None = None) -> Row:
        """Where `error` was raised, or else where the training thread is."""
        if error is not None and error.__traceback__ is not None:
            stack: stacks.Stack = list(traceback.walk_tb(error.__traceback__))[::-1]
        else:
            stack = stacks.stack_of(self._thread)
        return self._place(stacks.user_site(stack), stacks.may_wait(stack))

    def _place(self, site: str, waiting: bool) -> Row:
        collective = ""
        if waiting and (unended := list(self._unended.values())):
            call = unended[-1]
            purpose = call.label or (call.group and f"{call.group} group")
            collective = f"{call.op} ({purpose})" if purpose else call.op
        return {
            "micro": self._timeline.micro, "phase": self._timeline.phase, "site": site, "code": code_at(site),
            "collective": collective, "waited_s": round(self.waited_s, 3),
        }  # fmt: skip
