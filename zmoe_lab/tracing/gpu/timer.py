"""Get the main thread's attention while the job runs code that the tracer has no hook in.

The profiler keeps every call in memory, and only the thread that started it can stop it. So a second thread
asks the interpreter for a "pending call", which runs on the main thread between two bytecodes. A signal
handler would do the same, but the signals are the job's.
"""

import ctypes
import threading
from collections.abc import Callable

INTERVAL_S = 0.02


class _PendingCall:
    """Python's C function for `bool(x)` returns just what a pending call must: 0, or -1 after an error.

    A ctypes callback would swallow the error, and with it the user's Ctrl-C.
    """

    listener: Callable[[], object] | None = None
    queued = False

    def __bool__(self) -> bool:
        self.queued = False
        if self.listener is not None:
            self.listener()
        return False


_call = _PendingCall()  # the interpreter holds no reference to it, so it must never be freed


class MainThreadTimer:
    """Calls `listener` on the main thread every so often, until it is cancelled. One runs at a time."""

    def __init__(self, listener: Callable[[], object]) -> None:
        _call.listener = listener
        self._cancelled = threading.Event()
        self._thread = threading.Thread(target=self._run, name="zmoe_lab timer", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        api = ctypes.pythonapi
        while not self._cancelled.wait(INTERVAL_S):
            if not _call.queued:
                _call.queued = True
                if api.Py_AddPendingCall(api.PyObject_IsTrue, ctypes.py_object(_call)):  # the queue is full
                    _call.queued = False

    def cancel(self) -> None:
        _call.listener = None
        self._cancelled.set()
        self._thread.join()
