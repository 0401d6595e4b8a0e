"""Let recordings be saved before SIGTERM ends the process, as it does under torchrun, Slurm and `timeout`.

Python runs a signal handler in the main thread, and not while that is blocked in a collective. So a second
thread hears of the signal through `signal.set_wakeup_fd`, and sees to it that the process still ends.
"""

import atexit
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

UNWIND_S = 10  # for `finally` blocks to run
SAVE_S = 8  # more for a save under way, and again for the rescue: torchrun and Slurm kill after 30 s
_QUIT, _FROM_HANDLER = 0, 255  # bytes on the pipe that are no signal's number


class Terminated(SystemExit):
    """SIGTERM as an exception, so that `with` and `finally` blocks run."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)

    def __str__(self) -> str:
        return "the process got SIGTERM"


@dataclass(eq=False)
class Rescue:
    """`save` is called from another thread, just before the process ends."""

    save: Callable[[Terminated], object]
    unwind: bool  # first raise `Terminated` in the main thread, since the user's own code does the saving


_rescues: list[Rescue] = []
_trap: "_Trap | None" = None


def protect(rescue: Rescue) -> None:
    _rescues.append(rescue)
    _install()


def release(rescue: Rescue) -> None:
    with suppress(ValueError):  # a forked process starts with none
        _rescues.remove(rescue)
    _uninstall_if_idle()


def origin(error: BaseException | None) -> BaseException | None:
    """`error`, unless it came from cleaning up after SIGTERM, which can strike between any two lines."""
    cause = error
    while cause is not None and not isinstance(cause, Terminated):
        cause = cause.__context__
    return cause or error


@contextmanager
def postponed(unwind: bool) -> Iterator[None]:
    """SIGTERM waits for this block. When one rank fails, torchrun sends it just as the others are saving."""
    trap = _install()
    if trap is None:
        yield
        return
    trap.postponing += 1
    try:
        yield
    finally:
        trap.postponing -= 1
        if trap.received and not trap.unwinding and not trap.postponing:
            trap.unwind() if unwind else trap.end()
        _uninstall_if_idle()


class _Trap:
    def __init__(self) -> None:
        self.received = self.unwinding = False
        self.postponing = 0
        self._ending = threading.Lock()  # once taken, it is held until the process is gone
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.writer, False)
        self.earlier_fd = signal.set_wakeup_fd(self.writer, warn_on_full_buffer=False)
        self.thread = threading.Thread(target=self._listen, name="zmoe sigterm", daemon=True)
        self.thread.start()

    def on_signal(self) -> None:
        """In the main thread, between any two of its instructions."""
        if self.received:
            return
        self.received = True
        os.write(self.writer, bytes([_FROM_HANDLER]))  # asyncio may have taken the wakeup fd since
        if self.postponing:
            return
        if any(rescue.unwind for rescue in _rescues) and not self._ending.locked():
            self.unwind()
        time.sleep(UNWIND_S + 2 * SAVE_S)  # training must not go on while the other thread saves
        _die()

    def unwind(self) -> NoReturn:
        self.unwinding = True
        atexit.register(_flush_and_end, self)
        raise Terminated

    def _listen(self) -> None:
        while (number := os.read(self.reader, 1)[0]) != _QUIT:
            if number != _FROM_HANDLER and self.earlier_fd >= 0:
                with suppress(OSError):
                    os.write(self.earlier_fd, bytes([number]))
            if number in (signal.SIGTERM, _FROM_HANDLER) and _is_ours():
                if any(rescue.unwind for rescue in _rescues) or self.postponing or self.unwinding:
                    time.sleep(UNWIND_S)
                    time.sleep(SAVE_S if self.postponing else 0)
                self.end()

    def end(self) -> NoReturn:
        """Rescue what is still recording. That may block on a lock or a hung GPU, so it has a time limit."""
        self._ending.acquire()
        try:
            savers = [threading.Thread(target=one.save, args=[Terminated()], daemon=True) for one in _rescues]
            for saver in savers:
                saver.start()
            deadline = time.monotonic() + SAVE_S
            for saver in savers:
                saver.join(deadline - time.monotonic())
        finally:
            _die()


def _handle(number: int, frame: Any) -> None:
    if not _is_ours():  # Lightning's handler, set after ours, calls the one that it replaced
        return
    if _trap is None:  # someone who had replaced this handler put it back after the recording
        _die()
    _trap.on_signal()


def _is_ours() -> bool:
    handler = signal.getsignal(signal.SIGTERM)
    return getattr(handler, "handler", handler) is _handle  # `lab` wraps handlers


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()  # no other may set a handler


def _install() -> _Trap | None:
    """Only the default action is replaced. With a handler of their own, users decide how their job ends."""
    global _trap
    if not _in_main_thread() or not hasattr(os, "fork"):
        return None
    if _trap is None and (signal.getsignal(signal.SIGTERM) == signal.SIG_DFL or _is_ours()):
        _trap = _Trap()
        signal.signal(signal.SIGTERM, _handle)
    return _trap


def _uninstall_if_idle() -> None:
    trap = _trap
    if trap is not None and _in_main_thread() and not (_rescues or trap.postponing or trap.received):
        unshared = _restore(trap)
        os.write(trap.writer, bytes([_QUIT]))
        trap.thread.join()
        if unshared:  # whoever took the wakeup fd from us may put ours back, so then it must stay open
            os.close(trap.reader)
            os.close(trap.writer)


def _restore(trap: _Trap) -> bool:
    """Undo what nobody has replaced since. Returns whether the wakeup fd was still ours."""
    global _trap
    if _is_ours():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _trap = None
    current = signal.set_wakeup_fd(-1)
    with suppress(OSError, ValueError):  # its owner has closed it
        signal.set_wakeup_fd(trap.earlier_fd if current == trap.writer else current)
    return current == trap.writer


def _flush_and_end(trap: _Trap) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    if trap is _trap:  # not in a process that was forked since
        trap.end()


def _die() -> NoReturn:
    """End as SIGTERM would have. Unlike `signal.signal`, the C function works in any thread."""
    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), None)
    os.kill(os.getpid(), signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # a container's first process is immune to the default action


# A forked process shares the pipe, so a SIGTERM for it would end its parent. It must get none until it has
# dropped the handler.
_forking = threading.local()


def _before_fork() -> None:
    _forking.mask = _trap and signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    if (mask := vars(_forking).pop("mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _after_fork_in_child() -> None:
    _rescues.clear()
    if _trap is not None:
        _restore(_trap)
    _after_fork()


if hasattr(os, "fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
