"""What a `GradScaler` has done to the loss and the gradients of the window under way."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from zmoe_lab.tracing.probes.loss_terms import LOSS_SCALE
from zmoe_lab.tracing.probes.sampling import readable
from zmoe_lab.tracing.sources.patching import Patches

# Is given a function that makes the scaler's call, and must return its result.
Around = Callable[[Callable[[], Any]], Any]


def innermost(optimizer: Any) -> Any:
    """The optimizer inside Accelerate's or Lightning's wrapper, which is the one that steps."""
    while type(optimizer).__module__.partition(".")[0] in ("accelerate", "lightning", "pytorch_lightning"):
        optimizer = optimizer.optimizer
    return optimizer


def _family(kind: Any) -> Iterator[type]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


class ScalerWatcher:
    """Watches every GradScaler, since `trace` is not told which one the loop uses."""

    def __init__(self, optimizer: Any, patches: Patches, around_unscale: Around, around_step: Around) -> None:
        self._optimizer, self._around_unscale, self._around_step = optimizer, around_unscale, around_step
        self._pending: Tensor | None = None  # what the coming loss was multiplied by
        self.begin_window()
        methods = {"scale": self._on_scale, "unscale_": self._on_unscale, "step": self._on_step}
        for kind in set(_family(torch.amp.GradScaler)):
            for name in methods.keys() & vars(kind).keys():
                patches.wrap(kind, name, methods[name])

    def begin_window(self) -> None:
        self._scale: Tensor | None = None
        self.unscaled = False  # the scale has been taken out of the gradients

    def scale(self) -> float:
        """The window's loss scale. On a GPU, reading it makes the host wait."""
        return 1.0 if self._scale is None else float(self._scale)

    def seed_of(self, loss: Tensor | None) -> Tensor | float:
        """The scale in a loss that is about to go backward."""
        # Several losses may be scaled before the first of them goes backward, so each carries its own.
        node: Any = None if loss is None else loss.grad_fn
        scale = self._pending if node is None else node.metadata.get(LOSS_SCALE, self._pending)
        self._pending = None
        if scale is None:
            return 1.0
        self._scale, self.unscaled = scale, False
        return scale

    def _is_ours(self, scaler: Any, optimizer: Any) -> bool:
        return scaler.is_enabled() and scaler._scale is not None and innermost(optimizer) is self._optimizer

    def _on_scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        result = scale(scaler, outputs)
        if result is not outputs and scaler._scale is not None:
            self._pending = readable(scaler._scale).clone()
            for scaled in result if isinstance(result, list | tuple) else [result]:
                if getattr(scaled, "grad_fn", None) is not None:
                    scaled.grad_fn.metadata[LOSS_SCALE] = self._pending
        return result

    def _on_unscale(self, unscale: Callable[..., Any], scaler: Any, optimizer: Any) -> Any:
        if not self._is_ours(scaler, optimizer):
            return unscale(scaler, optimizer)
        result = self._around_unscale(lambda: unscale(scaler, optimizer))
        self._scale, self.unscaled = readable(scaler._scale).clone(), True
        return result

    def _on_step(
        self, step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_ours(scaler, optimizer):
            return step(scaler, optimizer, *args, **kwargs)
        self._scale = readable(scaler._scale).clone()
        return self._around_step(lambda: step(scaler, optimizer, *args, **kwargs))
