"""The two ways to use ranks: `launch` for one call, and `Ranks` for many."""

import textwrap
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from zmoe_lab.ranks import cells
from zmoe_lab.ranks.pickling import dump_call
from zmoe_lab.ranks.results import RankError, Run, TraceCollector
from zmoe_lab.ranks.world import World

if TYPE_CHECKING:
    from zmoe_lab.tracing import Trace

DEFAULT_TIMEOUT = 60.0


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
    with World(ranks, device, timeout) as world:
        return world.call(payload, TraceCollector(), live=live, keep_ranks=False)


class Ranks:
    """Rank processes that stay, and keep their variables from one `%%ranks` cell to the next."""

    def __init__(self, n: int, device: object = "auto", timeout: float | None = DEFAULT_TIMEOUT) -> None:
        self._world = World(n, device, timeout)
        self._closed = self._lost_variables = False
        self._recording = TraceCollector()
        self._world.start()
        if ipython := cells.shell():
            # This drops the magic's hold on earlier ranks, so rerunning a set-up cell leaks no processes.
            ipython.register_magic_function(lambda line, cell: self._magic(line, cell), "cell", "ranks")

    def run(self, fn: Callable[..., object], *args: object, live: bool = False) -> Run:
        """Run `fn(*args)` on every rank, as `launch` does."""
        return self._call(dump_call(fn, args), new_trace=True, live=live)

    def execute(self, source: str) -> None:
        """Run source code on every rank, among the variables that earlier cells left."""
        self._execute(source, None)

    def _execute(self, source: str, name: str | None) -> None:
        source = textwrap.dedent(source)
        self._call(dump_call(cells.run_cell, (source, cells.remember(source, name))), in_rank_order=True)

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
        if job := self._world.job:
            job.interrupted = True

    def restart(self) -> None:
        """Start again with fresh processes and no variables."""
        self._world.stop()
        self._closed = self._lost_variables = False
        self._recording = TraceCollector()
        self._world.start()

    def close(self) -> None:
        self._closed = True
        self._world.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self._world.size

    def __repr__(self) -> str:
        state = "running" if self._world.running else "stopped"
        return f"<Ranks: {len(self)} on {self._world.kind}, {state}>"

    def _magic(self, line: str, cell: str) -> None:
        """Run the cell on the newest `Ranks`, or with `%%ranks name` on those in that variable."""
        name = line.partition("#")[0].strip()
        ranks = cells.shell().user_ns.get(name) if name else self
        if not isinstance(ranks, Ranks):
            from IPython.core.error import UsageError

            raise UsageError(f"{name!r} is not a variable that holds `zl.Ranks(n)`. Use a bare `%%ranks`.")
        ranks._execute("\n" + cell, cells.running_cell())  # the magic's line counts, as in the editor

    def _call(
        self, payload: bytes, new_trace: bool = False, live: bool = False, in_rank_order: bool = False
    ) -> Run:
        if self._closed:
            raise RuntimeError("These ranks were closed. Call `restart()`, or make new ones.")
        if dead := [process.rank for process in self._world.running if process.has_ended()]:
            warnings.warn(
                f"Rank {dead[0]} died while idle, so all start again with no variables.", stacklevel=3
            )
            self._world.kill()
        for process in self._world.running:
            if process.is_stopped():  # it would not read the call, and a large one would block this process
                raise RankError(
                    f"rank {process.rank} is stopped, by a signal such as SIGSTOP or by a debugger. Let it "
                    f"go on with `kill -CONT {process.pid}`, or call `restart()`.",
                    process.rank,
                )
        if not self._world.running:
            self.restart()
            self._lost_variables = True
        traces = TraceCollector() if new_trace else self._recording
        try:
            return self._world.call(
                payload, traces, live=live, keep_ranks=True, ends_trace=new_trace, in_rank_order=in_rank_order
            )
        except BaseException as error:
            if not self._world.running:
                error.add_note(
                    "\nThe ranks had to be stopped. They start again on next use, with no variables."
                )
            elif self._lost_variables and isinstance(getattr(error, "exception", None), NameError):
                error.add_note(
                    "\nThe ranks were started again after they had to be stopped, and lost their variables. "
                    "Run the earlier `%%ranks` cells again."
                )
            raise
