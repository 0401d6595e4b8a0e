"""Stage 3: a rank keeps only its chunk of the weights, and gathers the rest while a module needs them.

Gradients go exactly as at stage 2. This file only connects the following ones to `ShardedModel`:

forward.py      hooks that unshard a module's parameters before its call, and reshard them after it
coordinator.py  decides what to gather, prefetch, keep and free
gatherer.py     carries that out, with the all-gather itself
backward.py     unshards and reshards during backward, by going through the recorded calls in reverse
placeholder.py  what a parameter is in the meantime; `views.py` protects views of it
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext

from zmoe_lab.zero.consistency.backward import GraphInfo
from zmoe_lab.zero.core.reducer import BackwardPlan
from zmoe_lab.zero.core.shard import Shard
from zmoe_lab.zero.model import ShardedModel
from zmoe_lab.zero.stage3.backward import BackwardGathers
from zmoe_lab.zero.stage3.forward import ForwardHooks


class Stage3Model(ShardedModel):
    def _install(self, shards: Iterable[Shard]) -> Iterator[Shard]:
        self._forward = ForwardHooks(self)
        self.coordinator = self._forward.coordinator
        for shard in shards:
            if not shard.persistent:
                self.coordinator.add(shard)
            yield shard
        self.handles += self._forward.register(self.module)

    @contextmanager
    def forward_pass(self, inputs: object) -> Iterator[None]:
        try:
            with super().forward_pass(inputs):
                yield
        finally:
            self._forward.end_open_calls()

    @contextmanager
    def _plan_backward(self, graph: GraphInfo, reduces: bool) -> Iterator[BackwardPlan]:
        order = self._forward.order
        with self.planner.plan(graph, reduces, order.summary(graph)) as plan:
            gathers = BackwardGathers(order.for_backward(graph, self.planner.graphs), graph, self.coordinator)
            with closing(gathers), self._forward.recomputing(gathers.recomputed):
                # The plan allows waiting only if the graphs match, and a checkpoint hides part of them.
                gathers.checks_ranks = bool(graph.checkpoints) or not plan.may_wait
                yield plan
                gathers.finish()

    def _to_gather(self, updated: Sequence[Shard]) -> Sequence[Shard]:
        """The persistent ones and those in use. The rest wait for their next use, so old copies must go."""
        self.coordinator.reshard_unused(kept_too=True)
        in_use = [shard for shard in updated if self.coordinator.is_in_use(shard)]
        for shard in in_use:
            shard.unsharded[shard.index].copy_(shard.sharded)
        return [*(shard for shard in updated if shard.persistent), *in_use]

    def start_window(self) -> None:
        super().start_window()
        self._forward.order.clear()

    def unsharded(self, shards: Sequence[Shard]) -> AbstractContextManager[None]:
        sharded = [shard for shard in dict.fromkeys(shards) if not shard.persistent]
        return self._forward.user_call(sharded) if sharded else nullcontext()

    def keep_unsharded(self, shard: Shard) -> None:
        if not shard.persistent:
            self.coordinator.unshard([shard])

    def gathered_bytes(self) -> int:
        return self.coordinator.gatherer.live_bytes
