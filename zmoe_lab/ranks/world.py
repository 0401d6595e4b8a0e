"""The processes of one `torch.distributed` world: start them, call them, stop them."""

import operator
import os
import socket
import threading
import weakref
from typing import Self

from zmoe_lab.comm.world import LOOPBACK
from zmoe_lab.device import resolve
from zmoe_lab.ranks import cells, forkserver
from zmoe_lab.ranks.job import Job
from zmoe_lab.ranks.live import LiveDashboard
from zmoe_lab.ranks.messages import Call, Join, Surroundings
from zmoe_lab.ranks.pickling import dumps
from zmoe_lab.ranks.process import RankProcess
from zmoe_lab.ranks.results import Run, TraceCollector

MAX_RANKS = 128
_INSIDE_A_RANK = "ZMOE_LAB_RANK_PID"


class World:
    def __init__(self, size: int, device: object, timeout: float | None, for_script: bool = False) -> None:
        """With `for_script`, the ranks are left as torchrun leaves them: not yet in a process group."""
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
        self.for_script = for_script
        self._idle_us = 0.0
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
        self._idle_us = 0.0
        if cells.shell():  # a notebook goes on to show the run
            forkserver.start_beside(["zmoe_lab.views.widgets.dashboard"])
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
                device = dumps(self.device)
                process.send(
                    Join(environment, device, threads, self.timeout, Surroundings(), self.for_script)
                )
            Job(self.running, None, TraceCollector()).results(keep_ranks=False)
        except BaseException:
            self.kill()
            raise

    def _environment(self, port: int) -> dict[str, str]:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return {
            "WORLD_SIZE": str(self.size),
            "LOCAL_WORLD_SIZE": str(self.size),
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": str(port),
            "NCCL_SOCKET_IFNAME": "lo",  # NCCL runs on Linux alone
            "OMP_NUM_THREADS": str(max(1, cores // self.size)),
            "MPLBACKEND": "agg",  # a kernel's backend would draw into a cell that the rank does not have
        }

    def call(
        self,
        payload: bytes,
        traces: TraceCollector,
        *,
        live: bool,
        keep_ranks: bool,
        ends_trace: bool = True,
        in_rank_order: bool = False,
    ) -> Run:
        dashboard = LiveDashboard(traces) if live and cells.shell() else None
        with self._one_call:
            on_tick = dashboard.tick if dashboard else None
            job = self.job = Job(self.running, self.timeout, traces, on_tick, may_sleep=not self.for_script)
            job.console.waits_for_order = in_rank_order
            try:
                command = Call(payload, Surroundings(), ends_trace, self._idle_us)
                for process in self.running:
                    process.send(command)
                values = job.results(keep_ranks)
            except BaseException:
                if not (keep_ranks and job.ranks_are_usable):
                    self.kill()
                raise
            finally:
                self.job, self._idle_us = None, job.idle_us
                if dashboard:
                    dashboard.finish()
        return Run(values, traces)

    def stop(self) -> None:
        try:
            for process in self.running:
                process.send(None)
            all(process.has_ended(within=2) for process in self.running)
        finally:
            self.kill()

    def kill(self) -> None:
        _kill(self.running, os.getpid())


def _kill(processes: list[RankProcess], owner: int) -> None:
    if owner != os.getpid():  # a fork of the parent is exiting, and the ranks are not its own
        return
    for process in processes:
        process.kill()
    while processes:
        processes.pop().close()
