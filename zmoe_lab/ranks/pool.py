"""`Ranks`, a set of rank processes, and `launch`, which uses one for a single call."""

import operator
import os
import socket
import textwrap
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from zmoe_lab.device import resolve
from zmoe_lab.ranks import cells
from zmoe_lab.ranks.job import Job
from zmoe_lab.ranks.live import LiveDashboard
from zmoe_lab.ranks.messages import Call, Join, Surroundings
from zmoe_lab.ranks.pickling import dump_call, dumps
from zmoe_lab.ranks.process import LOOPBACK, RankProcess, loopback_interface
from zmoe_lab.ranks.results import Recording, Run

if TYPE_CHECKING:
    from zmoe_lab.tracing import Trace

DEFAULT_TIMEOUT = 60.0
MAX_RANKS = 128
_INSIDE_A_RANK = "ZMOE_LAB_RANK_PID"


def launch(
    fn: Callable[..., object],
    *args: object,
    ranks: int,
    device: object = "auto",
    timeout: float | None = DEFAULT_TIMEOUT,
    live: bool = False,
) -> Run:
    """Run `fn(*args)` in `ranks` fresh processes in which `torch.distributed` is ready.

    `timeout` is how many seconds a rank may wait in one collective, not a limit on the run.
    `live` shows the dashboard in a notebook while the steps arrive. A failure raises `RankError`.
    """
    payload = dump_call(fn, args)
    with _Processes(ranks, device, timeout) as processes:
        return processes.call(payload, Recording(), live=live, keep_ranks=False)


class _Processes:
    """The mechanism under `launch` and `Ranks`: start, call, stop."""

    def __init__(self, size: int, device: object, timeout: float | None) -> None:
        if _INSIDE_A_RANK in os.environ:
            raise RuntimeError(
                "A rank tried to start ranks of its own. If `launch` or `Ranks` stands at the top level of a "
                'file that the ranks import, move it under `if __name__ == "__main__":`.'
            )
        if isinstance(size, bool) or not hasattr(size, "__index__") or not 1 <= size <= MAX_RANKS:
            raise ValueError(
                f"The number of ranks must be a whole number from 1 to {MAX_RANKS}, not {size!r}."
            )
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"`timeout` must be a positive number of seconds, or None, not {timeout!r}.")
        self.size = operator.index(size)
        self.device = device
        self.kind = resolve(device, self.size)  # refuses an unknown device before any process starts
        self.timeout = timeout if timeout is not None and timeout < 1e7 else None  # gloo has no infinity
        self.running: list[RankProcess] = []
        self.job: Job | None = None
        self._one_call = threading.Lock()
        weakref.finalize(self, _kill, self.running, os.getpid())

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        try:
            # Bound here, because a store that binds for itself listens on every interface.
            with socket.create_server((LOOPBACK, 0), backlog=self.size + 8) as store:
                for rank in range(self.size):
                    self.running.append(RankProcess(rank, store if rank == 0 else None))
                port = store.getsockname()[1]
            shared = {**os.environ, **self._environment(port)}
            threads = int(shared["OMP_NUM_THREADS"])
            for process in self.running:
                own = {"RANK": process.rank, "LOCAL_RANK": process.rank, _INSIDE_A_RANK: process.pid}
                environment = shared | {name: str(value) for name, value in own.items()}
                process.send(Join(environment, dumps(self.device), threads, self.timeout, Surroundings()))
            Job(self.running, None, Recording()).results(keep_ranks=False)
        except BaseException:
            _kill(self.running)
            raise

    def _environment(self, port: int) -> dict[str, str]:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        interface = loopback_interface()
        return {
            "WORLD_SIZE": str(self.size),
            "LOCAL_WORLD_SIZE": str(self.size),
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": str(port),
            "GLOO_SOCKET_IFNAME": interface,
            "NCCL_SOCKET_IFNAME": interface,
            "OMP_NUM_THREADS": str(max(1, cores // self.size)),
            "MPLBACKEND": "agg",  # a kernel's backend would draw into a cell that the rank does not have
        }

    def call(
        self, payload: bytes, recording: Recording, *, live: bool, keep_ranks: bool, ends_trace: bool = True
    ) -> Run:
        dashboard = LiveDashboard(recording) if live and cells.shell() else None
        with self._one_call:
            job = self.job = Job(self.running, self.timeout, recording, dashboard.tick if dashboard else None)
            try:
                command = Call(payload, Surroundings(), ends_trace)
                for process in self.running:
                    process.send(command)
                values = job.results(keep_ranks)
            except BaseException:
                if not (keep_ranks and job.ranks_are_usable):
                    _kill(self.running)
                raise
            finally:
                self.job = None
                if dashboard:
                    dashboard.draw()
        return Run(values, recording)

    def stop(self) -> None:
        try:
            for process in self.running:
                process.send(None)
            all(process.has_ended(within=2) for process in self.running)
        finally:
            _kill(self.running)


def _kill(processes: list[RankProcess], owner: int | None = None) -> None:
    if owner not in (None, os.getpid()):  # a fork of the parent is exiting, and the ranks are not its own
        return
    for process in processes:
        process.kill()
    while processes:
        processes.pop().close()


class Ranks:
    """Rank processes that stay, and keep their variables from one `%%ranks` cell to the next."""

    def __init__(self, n: int, device: object = "auto", timeout: float | None = DEFAULT_TIMEOUT) -> None:
        self._processes = _Processes(n, device, timeout)
        self._closed = False
        self._recording = Recording()
        self._processes.start()
        if ipython := cells.shell():
            # This lets go of the previous ranks, so running a set-up cell twice leaves no processes over.
            ipython.register_magic_function(lambda line, cell: self._magic(line, cell), "cell", "ranks")

    def run(self, fn: Callable[..., object], *args: object, live: bool = False) -> Run:
        """Run `fn(*args)` on every rank, as `launch` does."""
        return self._call(dump_call(fn, args), new_trace=True, live=live)

    def execute(self, source: str) -> None:
        """Run source code on every rank, among the variables that earlier cells left."""
        source = textwrap.dedent(source)
        self._call(dump_call(cells.run_cell, (source, cells.remember(source))))

    def __getitem__(self, name: str) -> list[Any]:
        """A variable's value on each rank."""
        return list(self._call(dump_call(cells.get_variable, (name,))))

    def __setitem__(self, name: str, value: object) -> None:
        """Give each rank a copy of `value` under this name."""
        self._call(dump_call(cells.set_variable, (name, value)))

    @property
    def trace(self) -> "Trace":
        """What `zl.trace` has recorded in the cells."""
        return self._recording.require()

    def interrupt(self) -> None:
        """From another thread, do to the running call what Ctrl-C does."""
        if job := self._processes.job:
            job.interrupted = True

    def restart(self) -> None:
        """Start again with fresh processes and no variables."""
        self._processes.stop()
        self._closed = False
        self._recording = Recording()
        self._processes.start()

    def close(self) -> None:
        self._closed = True
        self._processes.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self._processes.size

    def __repr__(self) -> str:
        state = "running" if self._processes.running else "stopped"
        return f"<Ranks: {len(self)} on {self._processes.kind}, {state}>"

    def _magic(self, line: str, cell: str) -> None:
        """Run the cell on the newest `Ranks`, or with `%%ranks name` on those in that variable."""
        name = line.partition("#")[0].strip()
        ranks = cells.shell().user_ns.get(name) if name else self
        if not isinstance(ranks, Ranks):
            from IPython.core.error import UsageError

            raise UsageError(f"{name!r} is not a variable that holds `zl.Ranks(n)`. Use a bare `%%ranks`.")
        ranks.execute("\n" + cell)  # the line of the magic counts, as it does in the editor

    def _call(self, payload: bytes, new_trace: bool = False, live: bool = False) -> Run:
        if self._closed:
            raise RuntimeError("These ranks were closed. Call `restart()`, or make new ones.")
        if not self._processes.running:
            self.restart()
        recording = Recording() if new_trace else self._recording
        try:
            return self._processes.call(payload, recording, live=live, keep_ranks=True, ends_trace=new_trace)
        except BaseException as error:
            if not self._processes.running:
                error.add_note(
                    "\nThe ranks had to be stopped. They start again on next use, with no variables."
                )
            raise
