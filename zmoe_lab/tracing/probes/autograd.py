"""Measure the gradient that each backward pass produces, before the engine divides or reduces it.

The seed is the gradient that backward starts from at the user's loss. It is 1 in plain PyTorch, and an engine
may put the loss scale or 1 / accumulation steps there. It is divided out of what is recorded.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from zmoe_lab.device.observer import call_site
from zmoe_lab.tracing.assembly.chunk import StepRows
from zmoe_lab.tracing.probes.batches import Batch
from zmoe_lab.tracing.probes.loss_terms import LossTerms
from zmoe_lab.tracing.probes.sampling import (
    ROWS_PER_PASS,
    SampledValues,
    TracedShard,
    Watchlist,
    readable,
)

MAX_PASSES = 2048  # in one window, or a loop that never steps could use any amount of memory


@dataclass
class BackwardPass:
    micro: int = -1
    weight: float = np.nan  # its micro-batch's share of the objective
    averaged: bool = True  # the engine divides by the accumulation steps, so the step's loss is their mean
    loss: Tensor | float = np.nan
    seed: Tensor | float = np.nan  # the gradient that arrived at the user's loss
    seed_in_loss: bool = False  # the loop multiplied its loss by the seed itself, with a GradScaler
    factors: list[Tensor] = field(default_factory=list)  # what the engine's hooks then multiplied it by
    gradients: SampledValues = field(default_factory=SampledValues)
    batch: Batch = field(default_factory=Batch)
    terms: LossTerms | None = None
    site: str = ""
    bypassed: Callable[[], list[str]] = list  # the parameters that it reached without meeting `factors`
    cleared: bool = False  # the loop cleared its gradient before the step

    def factor(self) -> float:
        """A factor is NaN where its gradient was zero."""
        return next((x for x in map(float, self.factors) if np.isfinite(x)), 1.0)

    def scale(self) -> np.float64:
        """All that the engine multiplied the loss by."""
        return np.float64(float(self.seed) * self.factor())

    def user_loss(self) -> float:
        return float(self.loss) / (np.float64(float(self.seed)) if self.seed_in_loss else 1)


class AutogradProbe:
    def __init__(self, watchlist: Watchlist) -> None:
        self._watchlist = watchlist
        self._hooks: dict[str, tuple[int, RemovableHandle]] = {}  # by name: the `id` of the hooked tensor too
        self._seed_hook: RemovableHandle | None = None
        self._loss_id = 0
        self.listeners: list[Callable[[TracedShard, Tensor], object]] = []  # each is given every gradient
        # The pass under way. Between passes it collects the gradients of any other backward call.
        self.current = BackwardPass()
        self.passes: list[BackwardPass] = []
        self.in_use = np.zeros(len(watchlist), dtype=bool)  # which samples got a gradient in the last window
        self._too_many = False
        self.watch()

    def watch(self) -> None:
        """Hook every trainable parameter, after any hook of the user's that may change its gradient."""
        for shard in self._watchlist.shards:
            leaf = shard.leaf()
            if shard.name in self._hooks:
                hooked, hook = self._hooks[shard.name]
                if hooked == id(leaf) and next(reversed(hook.hooks_dict_ref() or {}), None) == hook.id:
                    continue
                hook.remove()
            if leaf is not None and leaf.requires_grad:
                listener = unserializable_hook(partial(self._on_gradient, shard))
                self._hooks[shard.name] = id(leaf), leaf.register_hook(listener)

    def begin(self, micro: int, loss: Tensor | None, weight: float, averaged: bool, batch: Batch) -> None:
        self.watch()
        self._unhook_loss()
        self.current = BackwardPass(micro, weight, averaged, batch=batch, site=call_site())
        if loss is not None and loss.requires_grad and loss.numel() == 1:
            self.current.loss, self.current.terms = readable(loss).clone(), LossTerms(loss)
            self._seed_hook, self._loss_id = loss.register_hook(self._on_seed), id(loss)

    def end(self) -> None:
        self._unhook_loss()
        if len(self.passes) < MAX_PASSES:
            self.passes.append(self.current)
        else:
            self._too_many = True
        self.current = BackwardPass()

    def _unhook_loss(self) -> None:
        if self._seed_hook is not None:
            self._seed_hook.remove()
        if self.current.terms is not None:
            self.current.terms.unhook()
        self._seed_hook = None

    def add_plain_backward(self, micro: int, seed: float, weight: float, batch: Batch) -> None:
        """Count a plain `loss.backward()` as a pass. We never saw its loss, so the caller gives `seed`."""
        if (one := self.current).gradients:
            one.micro, one.seed, one.weight, one.batch = micro, seed, weight, batch
            self.end()

    def add_factor(self, tensor: Tensor | None, before: Tensor, after: Tensor) -> None:
        """The engine scaled the gradient at this tensor. At the loss itself, the seed shows that already."""
        if self._seed_hook is not None and id(tensor) != self._loss_id and before.numel():
            largest = readable(before).abs().argmax()
            old, new = (readable(one).take(largest).double() for one in (before, after))
            self.current.factors.append(new / old)

    def discard_window(self) -> None:
        """Forget the passes since the last step, because the engine threw their gradients away."""
        self.passes = []

    def discard_loose(self) -> None:
        """Forget the gradients that arrived outside the engine's `backward`."""
        self.current = BackwardPass()

    def _on_seed(self, gradient: Tensor) -> None:
        if not self.current.seed_in_loss:
            self.current.seed = readable(gradient).clone()

    def _on_gradient(self, shard: TracedShard, gradient: Tensor | None) -> None:
        # One with no storage stands for a whole batch of gradients, as `is_grads_batched` makes them.
        if gradient is None or not (gradient.is_sparse or torch._C._has_storage(gradient)):
            return
        if type(gradient) is Tensor and gradient.numel() == shard.numel and not gradient.is_complex():
            self.current.gradients.add(self._watchlist.unsharded[shard.name], gradient)
        for listener in self.listeners:
            listener(shard, gradient)

    def finish(self, rows: StepRows | None) -> float:
        """Write the window's passes into `rows`, if given, and forget them. Returns the step's loss."""
        passes, self.passes = self.passes, []
        self.in_use[:] = False
        by_micro = defaultdict(list)
        for one in passes:
            by_micro[one.micro].append(one)
        for micro in sorted(by_micro) if rows is not None else ():
            self._write(micro, by_micro[micro], rows)  # type: ignore[arg-type]
        self._too_many = False
        counted = [one for one in passes if not one.cleared] or passes
        losses = [one.user_loss() / (len(counted) if one.averaged else 1) for one in counted]
        return float(sum(losses)) if losses else np.nan

    def _write(self, micro: int, own: list[BackwardPass], rows: StepRows) -> None:
        last = own[-1]
        values = np.asarray(sum(one.gradients.total(len(self._watchlist)) / one.scale() for one in own))
        used = values != 0
        self.in_use |= used & (not last.cleared)
        samples = np.flatnonzero(used & self._watchlist.in_use(used, ROWS_PER_PASS))
        self._watchlist.describe(rows, samples)
        rows.extend("gradients", micro=micro, sample=samples, value=values[samples])
        rows.add(
            "backwards", micro=micro, loss=sum(one.user_loss() for one in own),
            seed=np.nan if self._too_many else last.scale(), weight=0.0 if last.cleared else last.weight,
            averaged=last.averaged, cleared=last.cleared, batch=own[0].batch.fingerprint(), site=last.site,
            output_factor=last.factor(), bypassed="\n".join(last.bypassed()) if last.factor() != 1 else "",
        )  # fmt: skip
        if last.terms is not None:
            last.terms.write(rows, micro, own[0].batch.tokens())

    def remove(self) -> None:
        self._unhook_loss()
        for _, hook in self._hooks.values():
            hook.remove()
