"""Keeping exceptions and Ctrl-C away from the places where they would abort the process.

torch asks a device guard for its type from C++ that must not throw, in forward as well as in backward.
Ours is Python, so two things could throw there: an exception from backward that is still pending, and a
signal handler. torch first looks the method up (`enter`) and then calls it (`leave`). From one to the
other, both are held back.
"""

import _signal  # type: ignore[import-not-found, unused-ignore]
import _thread
import ctypes
import dis
import itertools
import signal
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1
SIGNALS = [int(getattr(signal, name)) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]


class _GuardState(threading.local):
    inside = False
    error: BaseException | None = None
    resend: Iterable[None] = ()  # running through it sends the signals that were held back
    handlers: list[Any] | None = None  # as we left them; Jupyter sets its own before every cell


_state = _GuardState()
# Each step raises the pending exception, if there is one. Unlike a call, a step runs no signal handler.
_pending = itertools.starmap(ctypes.pythonapi.PyErr_Occurred, itertools.repeat(()))


def _hold_back(number: int) -> None:
    send: Any = _thread.interrupt_main
    _state.resend = itertools.chain(_state.resend, map(send, [number]))


@dataclass
class _DeferredHandler:
    """Wraps a signal handler. A signal between `enter` and `leave` is sent again afterwards."""

    handler: Callable[[int, Any], Any]

    def __call__(self, number: int, frame: Any) -> None:
        if _state.inside:
            _hold_back(number)
        else:
            self.handler(number, frame)


def _defer_handlers() -> None:
    if threading.current_thread() is threading.main_thread():  # only it runs signal handlers
        for number in SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler) and not isinstance(handler, _DeferredHandler):
                signal.signal(number, _DeferredHandler(handler))
    _state.handlers = [*map(_signal.getsignal, SIGNALS)]


def _uninterruptible(function: Callable[..., Any]) -> Callable[..., Any]:
    """Python runs signal handlers at calls, loops and a function's entry. This removes the last."""
    code = bytearray(function.__code__.co_code)
    entry = next(step for step in dis.get_instructions(function) if step.opname == "RESUME")
    code[entry.offset + 1] = 2  # as after `yield from`, where Python does not look for signals
    function.__code__ = function.__code__.replace(co_code=bytes(code))
    return function


@_uninterruptible
def enter(guard: object) -> Callable[[], Any]:
    try:
        for _ in _pending:
            break
    except BaseException as error:
        _state.error = error
    _state.inside = True
    try:
        if [*map(_signal.getsignal, SIGNALS)] != _state.handlers:  # `signal.getsignal` is far slower
            _defer_handlers()
    except BaseException:  # a new handler struck just before we could wrap it
        _hold_back(signal.SIGINT)
    return leave


@_uninterruptible
def leave() -> Any:
    """It makes no call, so the signals that it sends are handled only after it has returned."""
    resend, _state.resend, _state.inside = _state.resend, (), False
    _ = [*resend]
    return DEVICE_TYPE


def guarded_backward(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap autograd's entry so that it raises the exception that `enter` took away."""

    def backward(*args: Any, **kwargs: Any) -> Any:
        try:
            # autograd has a thread for the device only if it was registered before the first backward.
            with torch.autograd.set_multithreading_enabled(False):
                return run_backward(*args, **kwargs)
        except SystemError:  # Python raises this when a call fails and its exception has gone
            if _state.error is None:
                raise
        raise vars(_state).pop("error")

    return backward
