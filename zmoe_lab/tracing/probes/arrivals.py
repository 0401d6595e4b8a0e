"""Which trainable parameters get a gradient at all, and for the others, whether their modules run.

A parameter is looked at closely only until it has had a gradient, which mostly takes one step.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from zmoe_lab.tracing.assembly.chunk import StepRows
from zmoe_lab.tracing.probes.sampling import TracedShard, Watchlist, readable


def modules_of(model: nn.Module, shards: Sequence[TracedShard]) -> dict[str, list[nn.Module]]:
    """By each parameter's name, the modules that hold it. A tied one has several."""
    names = {id(tensor): shard.name for shard in shards for tensor in (shard.param, shard.leaf())}
    found = defaultdict(list)
    for module in model.modules():
        for param in module.parameters(recurse=False):
            if id(param) in names:
                found[names[id(param)]].append(module)
    return found


class ArrivalProbe:
    """All its counts run from the start of the recording."""

    def __init__(self, watchlist: Watchlist, modules: dict[str, list[nn.Module]]) -> None:
        self._watchlist, self._modules = watchlist, modules
        self._gradients: Counter[str] = Counter()
        self._nonzero: set[str] = set()
        self._tests: dict[str, Tensor] = {}  # whether a gradient of this window was not zero, on the device
        self._called: dict[str, str] = {}
        self._waiting: dict[int, list[str]] = {}  # by module: its parameters that have had no gradient
        self.optimizers: dict[str, str] = {}  # a source that knows fills in the table's column `optimizer`

    def on_gradient(self, shard: TracedShard, gradient: Tensor) -> None:
        self._gradients[shard.name] += 1
        if shard.name not in self._nonzero:
            found = readable(gradient._values() if gradient.is_sparse else gradient).any()
            self._tests[shard.name] = found | self._tests.get(shard.name, False)

    def wants_calls(self) -> bool:
        """Call before a forward pass. Returns whether any parameter is still without a gradient."""
        self._waiting = defaultdict(list)
        for shard in self._watchlist.shards:
            if shard.param.requires_grad and shard.name not in self._nonzero:
                for module in self._modules[shard.name]:
                    self._waiting[id(module)].append(shard.name)
        return bool(self._waiting)

    def on_call(self, module: nn.Module, output: object) -> None:
        for name in self._waiting.get(id(module), ()):
            idle = isinstance(output, Tensor) and not output.numel()  # an expert that is given no tokens
            if not idle and self._called.get(name) != "with grad":
                self._called[name] = "with grad" if torch.is_grad_enabled() else "without grad"

    def finish(self, rows: StepRows) -> None:
        self._nonzero |= {name for name, found in self._tests.items() if found}
        self._tests = {}
        names = [one.name for one in self._watchlist.shards if one.param.requires_grad and one.numel]
        if names:
            rows.extend(
                "arrivals",
                sample=np.array([self._watchlist.unsharded[name].samples[0] for name in names]),
                gradients=np.array([self._gradients[name] for name in names]),
                nonzero=np.array([name in self._nonzero for name in names]),
                called=np.array([self._called.get(name, "") for name in names], dtype=object),
                optimizer=np.array([self.optimizers.get(name, "") for name in names], dtype=object),
            )
