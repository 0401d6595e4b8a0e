"""A process that has imported torch once, and forks a rank in milliseconds.

The one in `multiprocessing` does not fit a notebook: it leaves a folder behind when the kernel is killed,
runs the user's script again in every child, and is shared with whatever else the user starts.
"""

import atexit
import gc
import os
import signal
import socket
import struct
import sys
import threading
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import wait
from typing import NoReturn

from zmoe_lab import device, head_start

# What a first training step imports. `torch.optim` pulls in `torch._dynamo`, which takes seconds.
PRELOAD = (
    "torch._dynamo",
    "tqdm.auto",
    "zmoe_lab.ranks.worker",
    "zmoe_lab.engine",
    "zmoe_lab.models",
    "zmoe_lab.tracing.sources.native",
)
NUMBER = struct.Struct("q")  # a rank's pid, and later its exit code, on its status socket
_BOOT = head_start.BOOT

_lock = threading.Lock()
_server: head_start.Server | None = None


def _running_server() -> socket.socket:
    """Start this process's server unless it runs. It loads in the background."""
    global _server
    if not hasattr(os, "fork"):
        raise OSError("Local ranks need fork(), which Windows lacks. Run zmoe_lab inside WSL 2.")
    with _lock:
        if _server is None and head_start.unclaimed:
            _server = head_start.unclaimed.pop()
        # The server never writes, so its socket is readable only once it has died.
        if _server is not None and wait([_server[1]], 0):
            _stop_server()
            _server = None
        _server = _server or head_start.start_server(_BOOT)
        return _server[1]


@atexit.register
def _stop_server() -> None:
    if _server is not None:
        head_start.stop_server(_server, patience_s=2)


def start_beside(modules: Sequence[str]) -> None:
    """Import `modules` here while the server imports its own, when this process would only be waiting."""
    _running_server()
    for name in modules:
        import_module(name)


def request_fork(status: socket.socket, files: Sequence[int]) -> None:
    """Ask for a rank that owns `files`. Its pid, and in the end its exit code, arrive on `status`."""
    socket.send_fds(_running_server(), [b"f"], [status.fileno(), *files])


def kill_group(pid: int) -> None:
    """End a rank and whatever it started, such as data loader workers."""
    with suppress(ProcessLookupError, PermissionError):  # macOS says the latter of a zombie
        os.killpg(pid, signal.SIGKILL)


def serve() -> NoReturn:
    """Fork on request until the parent is gone, and then leave no rank behind."""
    parent = os.getppid()
    requests = socket.socket(fileno=int(sys.argv[2]))
    _preload()

    wake_read, wake_write = socket.socketpair()
    wake_write.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake_write.fileno())
    children: dict[int, socket.socket] = {}
    try:
        # The pid matters too: a fork of the parent keeps the socket open after the parent has died.
        while os.getppid() == parent:
            ready = wait([requests, wake_read], 1.0)
            if wake_read in ready:
                wake_read.recv(4096)
                _report_exits(children)
            if requests in ready:
                request, files, _, _ = socket.recv_fds(requests, 1, 8)
                if not request:
                    break
                status = socket.socket(fileno=files[0])
                pid = _fork(files[1:], [requests, wake_read, wake_write, status, *children.values()])
                children[pid] = status
                if not _tell(status, pid):  # the parent was interrupted while it waited
                    kill_group(pid)
    except BaseException:
        traceback.print_exc()
    for pid in children:
        kill_group(pid)
        os.waitpid(pid, 0)
    os._exit(0)


def _preload() -> None:
    chosen = "TORCHINDUCTOR_CACHE_DIR" in os.environ
    for name in PRELOAD:
        with suppress(Exception):  # the rank that needs it will raise, where the user can see it
            import_module(name)
    with suppress(Exception):
        device.warm_up()
    if not chosen:
        with suppress(KeyError, OSError):  # importing dynamo made this empty folder; it makes it again on use
            os.rmdir(os.environ["TORCHINDUCTOR_CACHE_DIR"])
    gc.freeze()  # or a rank's first collection would copy every page that holds an object
    gc.enable()


def _fork(files: list[int], inherited: list[socket.socket]) -> int:
    with warnings.catch_warnings(action="ignore"):  # of idle library threads, which hold no lock
        pid = os.fork()
    if pid:
        with suppress(OSError):
            os.setpgid(pid, pid)  # both sides do it, so that it holds before either goes on
        for file in files:
            os.close(file)
        return pid
    try:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for other in inherited:
            other.close()
        channel, stdout, stderr, *rest = files
        for file, number in ((stdout, 1), (stderr, 2)):
            os.dup2(file, number)
            os.close(file)
        from zmoe_lab.ranks import worker  # not at the top: the parent imports this file and needs no pandas

        worker.main(channel, *rest)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _report_exits(children: dict[int, socket.socket]) -> None:
    for pid in list(children):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            kill_group(pid)
            with children.pop(pid) as parent:
                _tell(parent, os.waitstatus_to_exitcode(status))


def _tell(status: socket.socket, number: int) -> bool:
    try:
        status.sendall(NUMBER.pack(number))
    except OSError:
        return False
    return True
