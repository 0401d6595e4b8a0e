"""Measure what the loop itself does to `.grad` between its backward passes, and after the last of them.

There are many ways to clear or change a gradient, so no call is watched for. Its values are compared instead,
when the step has ended and reading them no longer holds the device up.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from zmoe_lab.tracing.probes.autograd import MAX_PASSES, BackwardPass
from zmoe_lab.tracing.probes.sampling import SampledValues, TracedShard
from zmoe_lab.tracing.recorder import Recorder

_WITNESSES = 8  # parameters whose gradient shows whether all were cleared


def tensors_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


@dataclass
class _Fate:
    """What became of the gradient after one backward pass."""

    backward: BackwardPass
    witnesses: list[TracedShard]
    left: SampledValues  # their gradient as backward ended
    found: SampledValues | None = None  # and as the next pass or the update began
    spent: bool = False  # another optimizer stepped after it, so it may have been meant for that one


class Window:
    def __init__(self, recorder: Recorder, optimizer: Optimizer) -> None:
        self._recorder, self._watchlist, self._optimizer = recorder, recorder.watchlist, optimizer
        self.by_param = {id(shard.param): shard for shard in self._watchlist.shards}
        self._first = True  # no backward pass has been seen yet
        self._inherited = SampledValues()  # the gradient that the first one found
        self._fates: list[_Fate] = []
        self._left = SampledValues()  # every gradient, as the last pass left it

    def stepped(self) -> list[TracedShard]:
        """The model's parameters that the optimizer holds."""
        return [self.by_param[id(one)] for one in tensors_of(self._optimizer) if id(one) in self.by_param]

    def read(self, shards: Iterable[TracedShard] | None = None) -> SampledValues:
        """The gradients as they are now, by default all of them."""
        values = SampledValues()
        for shard in self._watchlist.shards if shards is None else shards:
            values.add(self._watchlist.owned[shard.name], shard.param.grad)
        return values

    def is_unchanged(self, earlier: SampledValues | None) -> bool:
        size = len(self._watchlist)
        return earlier is not None and np.array_equal(earlier.column(size), self.read().column(size), True)

    def look(self) -> None:
        """Call before a backward pass, and before the update."""
        if self._first:
            self._first, self._inherited = False, self.read()
        elif self._fates:
            self._fates[-1].found = self.read(self._fates[-1].witnesses)

    def add(self, backward: BackwardPass) -> None:
        """A backward pass has ended."""
        self._left = self.read()
        having = [one for one in self.stepped() if one.param.grad is not None and one.stop > one.start]
        witnesses = having[:: -max(1, len(having) // _WITNESSES)]
        if len(self._fates) < MAX_PASSES:
            self._fates.append(_Fate(backward, witnesses, self.read(witnesses)))

    def mark_spent(self) -> None:
        for fate in self._fates:
            fate.spent = True

    def close(self, loss_scale: float, read_scaled: bool, reduced_by_framework: bool) -> None:
        """Settle which passes count, and whether the loop changed their sum.

        `read_scaled` says that the gradient still had the loss scale in it when it was read for the update.
        """
        recorder, size = self._recorder, len(self._watchlist)
        fates, self._fates = self._fates, []
        cleared = False
        for fate in reversed(fates):
            if fate.found is not None and fate.left.total(size).any() and not fate.found.total(size).any():
                cleared = True
            fate.backward.cleared = cleared
        others = {id(fate.backward) for fate in fates if fate.spent and fate.backward.cleared}
        recorder.autograd.passes = [one for one in recorder.autograd.passes if id(one) not in others]
        if self._inherited.total(size).any() and not cleared:  # the recording began in mid-window
            recorder.saw_all_passes = False
        self._inherited = SampledValues()
        if fates and not fates[-1].backward.cleared:
            self._compare(1.0 if read_scaled else 1 / loss_scale, loss_scale, reduced_by_framework)

    def _compare(self, unscaled_by: float, loss_scale: float, reduced_by_framework: bool) -> None:
        recorder = self._recorder
        left, read = self._left.column(len(self._watchlist)), recorder.optimizer.reduced_values()
        changed = np.abs(read - left * unscaled_by) > 1e-6 * np.abs(read) + 1e-37
        if changed.any() and reduced_by_framework:
            recorder.optimizer.accumulated = left / loss_scale
        for shard in self._watchlist.shards:
            # Such a hook changes the gradient during backward, between our two readings of it.
            if shard.param._post_accumulate_grad_hooks and reduced_by_framework:
                self._edited(shard, "gradient")
            elif not reduced_by_framework and changed[self._watchlist.owned[shard.name].samples].any():
                self._edited(shard, "reduction")

    def _edited(self, shard: TracedShard, what: str) -> None:
        self._recorder.timeline.rows.add("edits", phase="", parameter=shard.name, what=what)
