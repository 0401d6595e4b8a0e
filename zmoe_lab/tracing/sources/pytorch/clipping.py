"""What the loop's `clip_grad_norm_` claims: its norm and its limit.

Only one call on all of the optimizer's gradients, by their 2-norm, can be judged. Any other clipping counts
as a change of the loop's own, which `window` measures.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad

from zmoe_lab.tracing.probes.sampling import SampledValues, TracedShard, readable
from zmoe_lab.tracing.recorder import Recorder
from zmoe_lab.tracing.sources.patching import Patches
from zmoe_lab.tracing.sources.pytorch.window import Window


@dataclass
class _Clip:
    limit: float  # 0 if it only measures the norm
    norm: Tensor | float
    left: SampledValues | None = None  # the gradients after it


class ClipWatcher:
    def __init__(
        self, recorder: Recorder, patches: Patches, window: Window, read: Callable[[list[TracedShard]], None]
    ) -> None:
        """`read` is given the gradients' parameters, just before a clip that can be judged."""
        self._recorder, self._window, self._read = recorder, window, read
        self._guarded = partial(patches.guarded, "updates")
        self._norm_type = 2.0
        self.begin_window()
        # A script may have imported `clip_grad_norm_` already, so watch the two functions that it calls.
        for module, prefix in ((clip_grad, "_"), (torch.nn.utils, "")):
            patches.before(module, f"{prefix}get_total_norm", "updates", self._before_norm)
            patches.wrap(module, f"{prefix}clip_grads_with_norm_", self._around_clip)

    def begin_window(self) -> None:
        self._clip: _Clip | None = None
        self.early_limit = 0.0  # of a clip that had no gradients yet, or not all of them
        self._settled = False

    def before_backward(self) -> None:
        if self._clip is not None:
            self.early_limit, self._clip = self._clip.limit, None

    def settle(self) -> tuple[float, float] | None:
        """The norm and the limit, as the update begins. None if there is no clip to judge."""
        self._forget_if_stale()
        self._settled = True
        with self._recorder.reading():
            return None if self._clip is None else (float(self._clip.norm), self._clip.limit)

    def around_unscale(self, unscale: Callable[[], Any]) -> Any:
        """A GradScaler that unscales after the clip does not make it stale."""
        if self._settled or self._clip is None:
            return unscale()
        self._guarded(self._forget_if_stale)()
        result = unscale()
        self._guarded(self._note_result)()
        return result

    def _before_norm(self, tensors: object, norm_type: float = 2.0, *_: object, **__: object) -> None:
        self._norm_type = float(norm_type)

    def _around_clip(
        self,
        clip: Callable[..., Any],
        parameters: Any,
        max_norm: float,
        total_norm: Tensor,
        foreach: Any = None,
    ) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        ours = not self._settled and any(id(param) in self._window.by_param for param in parameters)
        if not parameters and not math.isinf(max_norm):  # a generator that was used up
            self.early_limit = float(max_norm)
        # A call with no limit only measures the norm, so an earlier clip still stands.
        if not ours or (math.isinf(max_norm) and self._clip is not None and self._clip.limit):
            return clip(parameters, max_norm, total_norm, foreach)
        self._guarded(self._before_clip)(parameters, float(max_norm), total_norm)
        result = clip(parameters, max_norm, total_norm, foreach)
        self._guarded(self._note_result)()
        return result

    def _before_clip(self, parameters: list[Tensor], limit: float, norm: Tensor) -> None:
        by_param = self._window.by_param
        clipped = {id(param): None for param in parameters if param.grad is not None}
        stepped = {id(shard.param) for shard in self._window.stepped() if shard.param.grad is not None}
        self._clip = None
        if self._norm_type == 2 and stepped <= clipped.keys() <= by_param.keys():
            self._read([by_param[key] for key in clipped])
            # A DTensor's norm is summed over the ranks only when it is used, which needs a collective.
            partial_sum = any(one.is_partial() for one in getattr(norm, "placements", ()))
            claimed = math.nan if partial_sum else readable(norm).clone()
            self._clip = _Clip(0.0 if math.isinf(limit) else limit, claimed)
        self._norm_type = 2.0

    def _note_result(self) -> None:
        if self._clip is not None:
            with self._recorder.reading():
                self._clip.left = self._window.read()

    def _forget_if_stale(self) -> None:
        """If the loop has changed the gradients since it clipped them, the clip explains nothing."""
        with self._recorder.reading():
            if self._clip is not None and not self._window.is_unchanged(self._clip.left):
                self._clip = None
