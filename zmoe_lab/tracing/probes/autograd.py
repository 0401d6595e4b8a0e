"""Measure the gradient that each backward pass produces, before the engine divides or reduces it.

The seed is the gradient that backward starts from at the user's loss. It is 1 in plain PyTorch, and an engine
may put the loss scale or 1 / accumulation steps there. It is divided out of what is recorded.
"""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from zmoe_lab.tracing.assembly.chunk import StepRows
from zmoe_lab.tracing.probes.sampling import SampledValues, TracedShard, Watchlist, readable


@dataclass
class _Pass:
    """One backward pass."""

    micro: int = -1
    weight: float = np.nan  # its micro-batch's share of the objective
    loss: Tensor | float = np.nan
    seed: Tensor | float = np.nan  # the gradient that arrived at the user's loss
    factors: list[Tensor] = field(default_factory=list)  # what the engine's hooks then multiplied it by
    gradients: SampledValues = field(default_factory=SampledValues)

    def scale(self) -> np.float64:
        """All that the engine multiplied the loss by. A factor is NaN where its gradient was zero."""
        factor = next((x for x in map(float, self.factors) if np.isfinite(x)), 1.0)
        return np.float64(float(self.seed) * factor)


class AutogradProbe:
    def __init__(self, watchlist: Watchlist) -> None:
        self._watchlist = watchlist
        self._hooks: dict[str, RemovableHandle] = {}
        self._seed_hook: RemovableHandle | None = None
        self._loss_id = 0
        # The pass under way. Between passes it collects the gradients of any other backward call.
        self._open = _Pass()
        self._passes: list[_Pass] = []
        self.watch()

    def watch(self) -> None:
        """Hook every trainable parameter, after any hook of the user's that may change its gradient."""
        for shard in self._watchlist.shards:
            hook = self._hooks.get(shard.name)
            if hook is not None and next(reversed(hook.hooks_dict_ref() or {}), None) == hook.id:
                continue
            if hook is not None:
                hook.remove()
            if shard.param.requires_grad:
                self._hooks[shard.name] = shard.param.register_hook(partial(self._on_gradient, shard))

    def begin(self, micro: int, loss: Tensor | None, weight: float) -> None:
        self.watch()
        self._open = _Pass(micro, weight)
        if loss is not None and loss.requires_grad and loss.numel() == 1:
            self._open.loss = readable(loss).clone()
            self._seed_hook, self._loss_id = loss.register_hook(self._on_seed), id(loss)

    def end(self) -> None:
        if self._seed_hook is not None:
            self._seed_hook.remove()
        self._passes.append(self._open)
        self._open, self._seed_hook = _Pass(), None

    def add_plain_backward(self, micro: int, seed: float, weight: float) -> None:
        """Count a plain `loss.backward()` as a pass. We never saw its loss, so the caller gives `seed`."""
        if self._open.gradients:
            self._open.micro, self._open.seed, self._open.weight = micro, seed, weight
            self.end()

    def add_factor(self, tensor: Tensor | None, before: Tensor, after: Tensor) -> None:
        """The engine scaled the gradient at this tensor. At the loss itself, the seed shows that already."""
        if self._seed_hook is not None and id(tensor) != self._loss_id and before.numel():
            largest = readable(before).abs().argmax()
            old, new = (readable(one).take(largest).double() for one in (before, after))
            self._open.factors.append(new / old)

    def discard_window(self) -> None:
        """Forget the passes since the last step, because the engine threw their gradients away."""
        self._passes = []

    def discard_loose(self) -> None:
        """Forget the gradients that arrived outside the engine's `backward`."""
        self._open = _Pass()

    def _on_seed(self, gradient: Tensor) -> None:
        self._open.seed = readable(gradient).clone()

    def _on_gradient(self, shard: TracedShard, gradient: Tensor | None) -> None:
        if gradient is not None and gradient.numel() == shard.numel:
            self._open.gradients.add(self._watchlist.unsharded[shard.name], gradient)

    def finish(self, rows: StepRows | None) -> float:
        """Write the window's passes into `rows`, if given, and forget them. Returns their mean loss."""
        passes, self._passes = self._passes, []
        losses = [float(one.loss) for one in passes]
        if rows is not None:
            self._write(passes, rows)
        return float(np.mean(losses)) if losses else np.nan

    def _write(self, passes: list[_Pass], rows: StepRows) -> None:
        for micro in sorted({one.micro for one in passes}):
            own = [one for one in passes if one.micro == micro]
            values = sum(one.gradients.total(len(self._watchlist)) / one.scale() for one in own)
            samples = np.flatnonzero(values)
            rows.extend("gradients", micro=micro, sample=samples, value=np.asarray(values)[samples])
            loss = sum(float(one.loss) for one in own)
            rows.add("backwards", micro=micro, loss=loss, seed=own[-1].scale(), weight=own[-1].weight)

    def remove(self) -> None:
        for hook in (*self._hooks.values(), self._seed_hook):
            if hook is not None:
                hook.remove()
