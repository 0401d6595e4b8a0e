"""Read from a call stack which line of the user's a rank is on, and whether it waits for a collective."""

import gc
import linecache
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType

Stack = Iterable[tuple[FrameType, int]]  # frames and their line numbers, innermost first

_TRACING = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(_TRACING)) + os.sep
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_FRAMEWORKS = ("torch", "deepspeed", "typing_extensions")
_COLLECTIVE_CODE = re.compile(r"[/\\](distributed_c10d\.py|zmoe_lab[/\\](comm[/\\]|device[/\\]collectives))")
_pausing = threading.Lock()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Make another thread's frames safe to read.

    Python 3.11 may collect garbage in the middle of `frame.f_back`. Freeing a tensor releases the GIL, the
    other thread returns from that frame, and `f_back` reads freed memory.
    """
    with _pausing:  # or else one thread could restore the thresholds that another had set to zero
        thresholds = gc.get_threshold()
        gc.set_threshold(0)  # not `gc.disable`: that switch is the user's, who may flip it meanwhile
        try:
            yield
        finally:
            gc.set_threshold(*thresholds)


def stack_of(thread: int) -> Stack:
    with collector_paused():
        innermost = sys._current_frames().get(thread)
        return list(traceback.walk_stack(innermost)) if innermost else []


@cache
def _owner(path: str, module: str) -> str:
    if path.startswith(_PACKAGE) or module.partition(".")[0] in _FRAMEWORKS:
        return "framework"
    if "site-packages" in path or "dist-packages" in path:
        return "library"
    return "framework" if path.startswith(_PYTHON) else "user"


def user_site(stack: Stack) -> str:
    """`path:line` of the user's innermost frame. If all the code is installed, that of a library's."""
    fallback = ""
    for frame, line in stack:
        path = frame.f_code.co_filename
        owner = _owner(path, str(frame.f_globals.get("__name__")))
        if owner == "user":
            return f"{path}:{line}"
        if owner == "library" and not fallback:
            fallback = f"{path}:{line}"
    return fallback


def may_wait(stack: Stack) -> bool:
    """Whether this is a place where a rank blocks until a collective ends."""
    frames = [(frame.f_code, line) for frame, line in stack]
    if any(_COLLECTIVE_CODE.search(code.co_filename) for code, _ in frames):
        return True
    for code, line in frames:
        if not code.co_filename.startswith(_TRACING) and code.co_name != "__call__":  # not a signal handler
            # DDP waits for its buckets in C++ at the end of backward, and so does a handle's `wait`.
            text = linecache.getline(code.co_filename, line or 0)
            return code.co_name == "_engine_run_backward" or ".wait(" in text
    return False
