"""Count the steps of a script that has no optimizer, and changes its weights by hand."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from zmoe_lab.tracing.probes.wrapping import wrap

_WITNESSES = 4  # parameters whose values show whether the model has changed


class HandUpdates:
    """Until it is stopped, `listener` is called before each backward pass.

    Counting those passes would not do: a script may make many, to score its weights, and train afterwards.
    """

    def __init__(self, listener: Callable[[], object]) -> None:
        self._listener = listener
        self._seen: weakref.WeakKeyDictionary[nn.Module, tuple[str, int]] = weakref.WeakKeyDictionary()
        self._most = 0
        self._undo: list[Callable[[], object]] = []
        wrap(torch.autograd, "backward", self._around_backward, self._undo)

    def stop(self) -> None:
        while self._undo:
            self._undo.pop()()

    def count(self, model: nn.Module | None) -> int:
        """Look at `model`, and return the most times that any model has been found changed."""
        if model is not None:
            with suppress(Exception):  # whatever keeps us from reading its weights, the script goes on
                now = _fingerprint(model)
                before, updates = self._seen.get(model, (now, 0))
                self._seen[model] = now, updates + (now != before)
                self._most = max(self._most, self._seen[model][1])
        return self._most

    def _around_backward(self, backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A reentrant checkpoint calls backward from inside backward.
        if not torch.compiler.is_compiling() and torch._C._current_graph_task_id() < 0:
            self._listener()
        return backward(*args, **kwargs)


def _fingerprint(model: nn.Module) -> str:
    """It goes by values, since a write through `.data` leaves a tensor's version as it was."""
    trained = [one.detach() for one in nn.Module.parameters(model) if one.requires_grad][-_WITNESSES:]
    local = (getattr(one, "_local_tensor", one) for one in trained)  # a DTensor's norm needs a collective
    return repr([float(one.norm()) for one in local])  # as text, NaN equals NaN
