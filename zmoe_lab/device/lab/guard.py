"""Keeping exceptions and Ctrl-C away from the places where they would abort the process.

torch asks a device guard for its type from C++ destructors, which must not throw. Ours is Python, so
two things could throw there: an exception from backward that is still pending, and a signal handler.
"""

import ctypes
import dis
import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch

DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1

# Each step raises the pending exception, if there is one. Unlike a call, a step runs no signal handler.
_pending = itertools.starmap(ctypes.pythonapi.PyErr_Occurred, itertools.repeat(()))
_kept = threading.local()


def _uninterruptible(function: Callable[..., Any]) -> Callable[..., Any]:
    """Python runs signal handlers at calls, loops and a function's entry. This removes the last."""
    code = bytearray(function.__code__.co_code)
    entry = next(step for step in dis.get_instructions(function) if step.opname == "RESUME")
    code[entry.offset + 1] = 2  # as after `yield from`, where Python does not look for signals
    function.__code__ = function.__code__.replace(co_code=bytes(code))
    return function


@_uninterruptible
def device_type(guard: object) -> Any:
    """The guard's one method. It must make no call and repeat no loop."""
    try:
        for _ in _pending:
            break
    except BaseException as error:
        _kept.error = error
    return DEVICE_TYPE


def guarded_backward(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap autograd's entry so that it raises what `device_type` kept."""

    def backward(*args: Any, **kwargs: Any) -> Any:
        try:
            # autograd has a thread for the device only if it was registered before the first backward.
            with torch.autograd.set_multithreading_enabled(False):
                return run_backward(*args, **kwargs)
        except SystemError:  # what is left when the exception was taken away
            if not vars(_kept):
                raise
        raise vars(_kept).pop("error")

    return backward
