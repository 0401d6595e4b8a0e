"""The life of a rank: join the others, then run what the parent sends."""

import gc
import importlib
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import types
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy
import torch
import torch.distributed as dist
from tqdm import tqdm

from zmoe_lab import device
from zmoe_lab.comm.world import FOR_EVER, LIBUV_TAKES_SOCKET, listen_on_loopback, patient_threads
from zmoe_lab.events import CollectiveStarted, Event
from zmoe_lab.ranks.blocking import waiting_in
from zmoe_lab.ranks.garbage import GarbageCollector
from zmoe_lab.ranks.journal import Journal
from zmoe_lab.ranks.messages import (
    PULSE_SECONDS,
    Call,
    Frame,
    HandedOver,
    Join,
    Pulse,
    Raised,
    Returned,
    Traced,
    Warned,
)
from zmoe_lab.ranks.pickling import dumps
from zmoe_lab.tracing.assembly import outbox
from zmoe_lab.tracing.errors import earlier_error
from zmoe_lab.tracing.live.stacks import collector_paused

_HERE = os.path.dirname(__file__)
_PACKAGE = os.path.dirname(_HERE)
_GO_BETWEENS = tuple(os.path.join(_PACKAGE, name, "") for name in ("ranks", "scripts", "tracing"))
_MODULE_CALL = ("_wrapped_call_impl", "_call_impl", "inner")


def main(channel: int, journal: int, store_socket: int | None = None) -> None:
    for file in (channel, journal):
        os.set_inheritable(file, False)
    sys.stdout, sys.stderr = (
        open(number, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    )
    sys.modules["__main__"] = types.ModuleType("__main__")  # holds the variables of `%%ranks` cells
    tqdm.set_lock(threading.RLock())  # its default is a named semaphore, which a killed rank would leak
    # A fork copies the generators, and fresh processes would not share a seed.
    torch.default_generator.seed()
    numpy.random.seed()
    Worker(Connection(channel), Journal(journal), store_socket).serve()


class Worker:
    current: "Worker"  # a rank's process has exactly one

    def __init__(self, channel: Connection, journal: Journal, store_socket: int | None) -> None:
        self.channel = channel
        self.journal = journal
        self.store_socket = store_socket  # rank 0's, already listening on loopback
        self.sending = threading.Lock()
        self.pid = os.getpid()
        self.busy = False
        self.interruptible = False
        self.interrupt_pending = False
        self.uses_nccl = False

    def serve(self) -> None:
        Worker.current = self
        signal.signal(signal.SIGINT, self.on_interrupt)
        warnings.showwarning = self.on_warning
        threading.Thread(target=self.watch, args=(os.getppid(),), name="zmoe pulse", daemon=True).start()
        collector = GarbageCollector()
        with suppress(EOFError, OSError):
            while command := self.channel.recv():
                self.busy = True
                outcome = self.attempt(self.join if isinstance(command, Join) else self.call, command)
                self.busy = False
                for stream in (sys.stdout, sys.stderr):
                    with suppress(ValueError):  # the user closed it
                        stream.flush()
                self.send(outcome)
                del command, outcome
                collector.collect()  # the parent has its answer already
        vars(sys.modules["__main__"]).clear()
        gc.collect()  # so that files the user left open are written out

    def attempt(self, action: Callable[..., object], *args: object) -> Returned | Raised:
        try:
            self.interruptible, self.interrupt_pending = True, False
            try:
                value = action(*args)
            finally:
                self.interruptible = False
            return Returned(_dump_result(value), device.current().idle_us())
        except BaseException as error:
            return _describe(error)

    def join(self, command: Join) -> None:
        os.environ.clear()
        os.environ.update(command.environment)
        os.environ.pop("GLOO_SOCKET_IFNAME", None)  # a choice made for jobs that span hosts
        listen_on_loopback()
        command.surroundings.adopt()
        torch.set_num_threads(command.threads)
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        wanted = pickle.loads(command.device)
        self.uses_nccl = device.resolve(wanted) == "cuda"
        if command.for_script and self.uses_nccl:  # the script chooses its GPU, and must be the first to
            accelerator = device.watching(torch.device("cpu"))
        else:
            accelerator = device.select(wanted)
        accelerator.collective_hooks.subscribe(self.on_event)
        # The parent sees a hang first. gloo's own limit is for waits inside C++, such as DDP's.
        gloo_timeout = FOR_EVER if command.timeout is None else timedelta(seconds=command.timeout + 10)
        self.store = dist.TCPStore(
            os.environ["MASTER_ADDR"],
            int(os.environ["MASTER_PORT"]),
            size,
            is_master=rank == 0,
            timeout=max(gloo_timeout, timedelta(minutes=2)),  # starting is slow on a busy machine
            wait_for_workers=False,
            master_listen_fd=self.store_socket,
            use_libuv=LIBUV_TAKES_SOCKET,
        )
        if command.for_script:
            return
        with patient_threads():
            dist.init_process_group(
                accelerator.backend, store=self.store, rank=rank, world_size=size, timeout=gloo_timeout
            )
        vars(sys.modules["__main__"]).update(rank=rank, world_size=size, device=accelerator.device)
        outbox.set_sink(self.send_traced)

    def call(self, command: Call) -> object:
        command.surroundings.adopt()
        importlib.invalidate_caches()  # the user may have written a module since the last call
        device.current().resume_at(command.resume_us)
        function, args = pickle.loads(command.payload)
        if not command.ends_trace:
            return function(*args)
        try:
            value = function(*args)
        except BaseException as error:
            with suppress(Exception):  # the user's error is the one to report
                outbox.flush(error)
            raise
        outbox.flush()
        return value

    def send_traced(self, chunk: object) -> None:
        self.send_from_call(Traced(chunk))

    def return_at_once(self) -> NoReturn:
        """Answer for a call that cannot be made to return, and wait for the parent to end this process."""
        self.busy = False
        self.send(Returned(dumps(None), device.current().idle_us()))
        with suppress(EOFError, OSError):
            self.channel.recv()
        os._exit(0)

    def on_event(self, event: Event) -> None:
        if isinstance(event, CollectiveStarted):
            self.journal.record(event)

    def on_warning(self, message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any) -> None:
        """The parent shows a warning once, however many ranks give it."""
        text = warnings.formatwarning(message, category, filename, lineno)
        if os.getpid() == self.pid and not self.sending.locked():
            self.send_from_call(Warned(text))
        else:  # from a data loader's worker, or from a finalizer in the middle of a message
            sys.stderr.write(text)

    def on_interrupt(self, *_: object) -> None:
        if self.interruptible:
            raise KeyboardInterrupt
        self.interrupt_pending = True

    def send(self, message: object) -> None:
        with self.sending:
            self.channel.send(message)

    def send_from_call(self, message: object) -> None:
        """Hold an interrupt back meanwhile: half a message would garble all that follow."""
        if threading.current_thread() is not threading.main_thread():
            return self.send(message)
        before, self.interruptible = self.interruptible, False
        try:
            self.send(message)
        finally:
            self.interruptible = before
        if before and self.interrupt_pending:
            self.interrupt_pending = False
            raise KeyboardInterrupt

    def watch(self, server: int) -> None:
        """Tell the parent where the main thread is, and end this rank if its fork server was killed."""
        with suppress(OSError):
            while os.getppid() == server:
                time.sleep(PULSE_SECONDS)
                if self.journal.take_request_for_trace():
                    with suppress(Exception):
                        outbox.flush()
                    self.send(HandedOver())
                elif self.busy:
                    stack = _main_stack()
                    now = time.monotonic(), time.process_time()
                    self.send(Pulse(stack, waiting_in(stack, self.uses_nccl), self.journal.count, *now))
        os.killpg(self.pid, signal.SIGKILL)  # the whole group, so that data loader workers end too


def _main_stack() -> tuple[Frame, ...]:
    """The main thread's frames above this package's, outermost first."""
    stack = []
    with collector_paused():
        innermost = sys._current_frames()[threading.main_thread().ident or 0]
        for frame, line in traceback.walk_stack(innermost):
            if frame.f_code is Worker.attempt.__code__:
                break
            if not frame.f_code.co_filename.startswith(_HERE):
                stack.append((frame.f_code.co_filename, line or 0, frame.f_code.co_name))
    return tuple(reversed(stack))


def _dump_result(value: object) -> bytes:
    try:
        return dumps(value)
    except Exception as error:
        raise TypeError(
            f"The result, a {type(value).__name__}, cannot be sent back from the rank: {error}. Return "
            "numbers, tensors or a state dict; engines, process groups and open files stay on their rank."
        ) from None


def _describe(error: BaseException) -> Raised:
    when = time.monotonic()
    text = _readable_traceback(error)
    try:
        exception = dumps(error)
    except Exception:
        exception = None
    idle_us = device.current().idle_us()
    return Raised(type(error).__name__, str(error), text, when, exception, idle_us, earlier_error(error))


def _readable_traceback(error: BaseException) -> str:
    """Without the frames that only pass calls on. The innermost stays, in case the error arose there."""
    described = traceback.TracebackException.from_exception(error)
    frames = described.stack
    shown = [
        frame
        for frame in frames
        if not frame.filename.startswith(_GO_BETWEENS)
        and not (frame.filename == torch.nn.modules.module.__file__ and frame.name in _MODULE_CALL)
    ]
    frames[:] = shown if not shown or shown[-1] is frames[-1] else [*shown, frames[-1]]
    return "".join(described.format())
