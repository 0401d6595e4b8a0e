"""Watch over one call on all ranks, until each has answered or something has gone wrong."""

import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from typing import Any

from zmoe_lab.ranks import failures
from zmoe_lab.ranks.messages import HandedOver, Pulse, Raised, Returned, Traced, Warned
from zmoe_lab.ranks.output import Console
from zmoe_lab.ranks.process import RankProcess
from zmoe_lab.ranks.results import RankError, TraceCollector
from zmoe_lab.ranks.state import RankState

DEADLOCK_SECONDS = 5.0  # when no rank at all can move, there is no point in waiting for the timeout
SETTLE_SECONDS = 1.5  # after a failure, for the others to finish, or to get to where they block
STAY_SECONDS = 0.5  # a rank that stays on one line for this long may be blocked


class Job:
    def __init__(
        self,
        processes: list[RankProcess],
        timeout: float | None,
        traces: TraceCollector,
        on_tick: Callable[[], None] | None = None,
        may_sleep: bool = True,  # whether all ranks may sleep on lines of their own for longer than `timeout`
    ) -> None:
        self.states = [RankState(process) for process in processes]
        self.timeout = timeout
        self.traces = traces
        self.on_tick = on_tick
        self.may_sleep = may_sleep
        self.console = Console(len(processes))
        self.interrupted = False
        self._compared_at = 0.0
        self._children = 0.0, 0.0  # when their CPU time was last read, and what it was
        self._children_worked_at = time.monotonic()

    def results(self, keep_ranks: bool) -> list[Any]:
        """Each rank's value. With `keep_ranks`, a failure or interrupt tries to leave the ranks usable."""
        with self._deferred_interrupt():
            try:
                self._poll_until(lambda: self.interrupted or self._all_stopped() or self._in_trouble())
                error = failures.interruption(self.states) if self.interrupted else self._find_error()
                if error is not None and keep_ranks:
                    self._interrupt_ranks()
                if error is not None and not (keep_ranks and self.ranks_are_usable):
                    self._collect_traces()
            finally:
                for state in self.states:
                    self._read_output(state)
                self.console.finish()
        if error is not None:
            raise error
        return [pickle.loads(s.outcome.payload) for s in self.states if isinstance(s.outcome, Returned)]

    @property
    def ranks_are_usable(self) -> bool:
        """Every rank is idle, and none has left a collective half done."""
        if any(state.outcome is None or state.process.ended for state in self.states):
            return False
        return not any(map(failures.lost_its_peers, self.states)) and failures.in_sync(self.states)

    @property
    def idle_us(self) -> float:
        """When the last of the ranks has nothing left to do, on the modelled clock."""
        return max((state.outcome.idle_us for state in self.states if state.outcome), default=0.0)

    def _all_stopped(self) -> bool:
        return not any(state.running for state in self.states)

    def _failed(self) -> bool:
        return any(state.died or isinstance(state.outcome, Raised) for state in self.states)

    def _in_trouble(self) -> bool:
        running = [state for state in self.states if state.running]
        if self.timeout is None:
            return self._failed()
        self._compare_journals(running)
        return (
            self._failed()
            or any(max(state.waited, state.stopped_for) >= self.timeout for state in running)
            or all(state.asleep and state.waited >= DEADLOCK_SECONDS for state in running)
            or (not self.may_sleep and self._slept_for(running) >= self.timeout)
        )

    def _slept_for(self, running: list[RankState]) -> float:
        """For how long all ranks have slept. One that waits for a compiler or a data loader does not."""
        if not running or not all(state.idle and state.stayed >= STAY_SECONDS for state in running):
            return 0.0
        now, (read_at, before) = time.monotonic(), self._children
        if now - read_at >= STAY_SECONDS:
            used = sum(state.process.cpu_time_of_children() for state in running)
            self._children = now, used
            if used - before > 0.1 * min(now - read_at, 1.0):
                self._children_worked_at = now
        return min(now - self._children_worked_at, *(state.stayed for state in running))

    def _compare_journals(self, running: list[RankState]) -> None:
        """NCCL only enqueues a collective, so the host may block on any later line that needs the GPU."""
        staying = [state for state in running if state.stayed >= STAY_SECONDS]
        if staying and time.monotonic() - self._compared_at >= STAY_SECONDS:
            self._compared_at, ahead = time.monotonic(), failures.ahead(self.states)
            for state in staying:
                state.unanswered = state.rank in ahead

    def _settled(self) -> bool:
        return all(state.waited > 0 for state in self.states if state.running)

    def _find_error(self) -> RankError | None:
        if self._failed():
            self._poll_until(self._settled, SETTLE_SECONDS)
        elif self._all_stopped():
            return None
        error = failures.explain(self.states)
        error._recording = self.traces
        self.traces.note_stopped([state.rank for state in self.states if state.stopped_for])
        return error

    def _interrupt_ranks(self) -> None:
        """Interrupt the ranks that still run, if possible all before the same collective."""
        if self._all_stopped() or any(state.died or state.stopped_for for state in self.states):
            return
        journals = [state.process.journal for state in self.states]
        if all(state.running for state in self.states) and any(journal.count for journal in journals):
            last_call = max(journal.count for journal in journals) + 2
            for journal in journals:
                journal.stop_after(last_call)
            self._poll_until(self._all_stopped, SETTLE_SECONDS)
            for journal in journals:
                journal.stop_after(0)
        for state in self.states:
            if state.running:
                state.process.interrupt()
        self._poll_until(lambda: all(s.waited > 0.5 for s in self.states if s.running), SETTLE_SECONDS)

    def _collect_traces(self) -> None:
        """Ask the ranks for their unfinished step. It is the one that the user will want to see."""
        for state in self.states:
            state.process.journal.request_trace()
        able = [state for state in self.states if not state.stopped_for]
        self._poll_until(lambda: all(s.handed_over or s.process.ended for s in able), SETTLE_SECONDS)
        self.traces.note_lost({state.rank: failures.users_line(state.stack) for state in self.states})

    def _poll_until(self, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            sources: dict[Any, RankState] = {}
            for state in self.states:
                process = state.process
                sources.update({pipe: state for pipe in process.outputs if not pipe.ended})
                if not state.hung_up:
                    sources[process.channel] = state
                if not process.ended:
                    sources[process.status] = state
            for rank in sorted({sources[source].rank for source in wait(list(sources), 0.1)}):
                self._read(self.states[rank])
            for state in self.states:
                state.look_for_stop()
            first_running = next((state.rank for state in self.states if state.running), len(self.states))
            # What a finished rank printed may have come after its answer was read.
            for state in self.states[:first_running]:
                self._read_output(state)
            self.console.refresh(first_running)
            if self.on_tick:
                self.on_tick()

    def _read(self, state: RankState) -> None:
        state.process.has_ended()  # first, so that all it said before it died is read below
        self._read_output(state)
        while not state.hung_up and state.process.channel.poll():
            try:
                message = state.process.channel.recv()
            except (EOFError, OSError):
                state.hung_up = True
                return
            if isinstance(message, Pulse):
                state.note(message)
            elif isinstance(message, Traced):
                self.traces.add(message.chunk)
            elif isinstance(message, Warned):
                self.console.warn(state.rank, message.text)
            elif isinstance(message, HandedOver):
                state.handed_over = True
            else:
                state.outcome = message
            if not state.process.ended:
                return  # a talkative rank must not starve the others

    def _read_output(self, state: RankState) -> None:
        for pipe in state.process.outputs:
            if text := pipe.read():
                self.console.write(state.rank, pipe.name, text)
                if pipe.name == "stderr":
                    state.last_words = (state.last_words + text)[-2000:]

    @contextmanager
    def _deferred_interrupt(self) -> Iterator[None]:
        """Act on Ctrl-C only between messages. Half a message would force a restart of the ranks."""
        in_main = threading.current_thread() is threading.main_thread()
        previous = signal.getsignal(signal.SIGINT)
        if not in_main or not callable(previous):
            yield
            return

        def note_interrupt(*_: object) -> None:
            if self.interrupted:  # a second Ctrl-C acts at once
                raise KeyboardInterrupt
            self.interrupted = True

        signal.signal(signal.SIGINT, note_interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)
