"""The parent's handle on one rank process."""

import codecs
import os
import signal
import socket
import tempfile
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait

import psutil

from zmoe_lab.ranks import forkserver, journal


class OutputPipe:
    """A rank's stdout or stderr. It is a real pipe, so what C code prints as it crashes arrives too."""

    def __init__(self, name: str, file: int) -> None:
        os.set_blocking(file, False)
        self.name = name
        self.ended = False
        self._file = file
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def fileno(self) -> int:
        return self._file

    def read(self) -> str:
        try:
            data = os.read(self._file, 1 << 20)  # more than a pipe holds
        except BlockingIOError:
            return ""
        self.ended = not data
        return self._decoder.decode(data)


class RankProcess:
    def __init__(self, rank: int, store: socket.socket | None) -> None:
        self.rank = rank
        self.ended = False
        self.exit_code: int | None = None  # stays None if the fork server was killed first
        with ExitStack() as ours:
            with ExitStack() as theirs:
                self.status, status = socket.socketpair()
                ours.enter_context(self.status)
                theirs.enter_context(status)
                self.channel: Connection
                self.channel, channel = Pipe()
                ours.enter_context(self.channel)
                files = [theirs.enter_context(channel).fileno()]
                self.outputs = []
                for name in ("stdout", "stderr"):
                    read, write = os.pipe()
                    ours.callback(os.close, read)
                    theirs.callback(os.close, write)
                    self.outputs.append(OutputPipe(name, read))
                    files.append(write)
                shared = theirs.enter_context(tempfile.TemporaryFile())  # has no name, so none is left
                shared.truncate(journal.SIZE)
                self.journal = journal.Journal(shared.fileno())
                ours.callback(self.journal.close)
                files.append(shared.fileno())
                forkserver.request_fork(status, [*files, store.fileno()] if store else files)
            pid = self._read_status()
            if pid is None:
                raise OSError("The process that forks the ranks ended. `zmoe-lab doctor` may say why.")
            self.pid = pid
            self._resources = ours.pop_all()

    def send(self, message: object) -> None:
        with suppress(OSError):  # the rank has died, which its status socket reports
            self.channel.send(message)

    def interrupt(self) -> None:
        if not self.has_ended():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGINT)

    def has_ended(self, within: float = 0.0) -> bool:
        if not self.ended and wait([self.status], within):
            self.ended, self.exit_code = True, self._read_status()
            if self.exit_code is None:
                forkserver.kill_group(self.pid)
        return self.ended

    def is_stopped(self) -> bool:
        """Whether a signal such as SIGSTOP, or a debugger, keeps the process from running."""
        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def cpu_time_of_children(self) -> float:
        """Seconds that the processes which the rank has started, and theirs, have used so far."""
        total = 0.0
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            total += sum(process.cpu_times()[2:4])  # those that have ended
            for child in process.children(recursive=True):
                with suppress(psutil.Error):
                    total += sum(child.cpu_times()[:4])
        return total

    def kill(self) -> None:
        if not self.has_ended():
            forkserver.kill_group(self.pid)

    def close(self) -> None:
        self.kill()
        self.has_ended(within=10)
        self._resources.close()

    def _read_status(self) -> int | None:
        with suppress(OSError):
            if data := self.status.recv(forkserver.NUMBER.size, socket.MSG_WAITALL):
                return int(forkserver.NUMBER.unpack(data)[0])
        return None
