"""See the outermost module calls that a script makes, just before they begin.

A forward pre-hook would come too late. By then torch has looked up the module's `forward` and its hooks, so a
recording that began there would miss the very call that it began for.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from zmoe_lab.tracing.probes.wrapping import wrap


class OutermostCalls:
    """While it is on, `listener` is given each module that is about to be called with gradients enabled."""

    def __init__(self, listener: Callable[[nn.Module], object]) -> None:
        self._listener = listener
        self._pid = os.getpid()
        self._undo: list[Callable[[], object]] = []
        self._on = False

    def start(self) -> None:
        self._on = True
        if not self._undo:
            wrap(nn.Module, "__call__", self._around, self._undo)

    def stop(self) -> None:
        self._on = False
        self._unwrap()

    def _unwrap(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _around(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A data loader's workers and threads may call modules too, as transforms.
        if torch.compiler.is_compiling() or os.getpid() != self._pid or not _in_main_thread():
            return call(module, *args, **kwargs)
        if torch.is_grad_enabled() and torch._C._current_graph_task_id() < 0:
            self._listener(module)
        self._unwrap()  # the calls inside it are of no interest, and the compiler should not see this one
        try:
            return call(module, *args, **kwargs)
        finally:
            if self._on:
                self.start()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
