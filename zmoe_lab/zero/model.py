"""A model under ZeRO: its shards, and how a step reduces their gradients and updates them.

This class serves stages 0 to 2. `stage3/model.py` adds the gathering of weights to it.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from zmoe_lab.comm import groups
from zmoe_lab.device import Accelerator
from zmoe_lab.events import Hooks, WeightsEdited
from zmoe_lab.zero.consistency.backward import BackwardPlanner, GraphInfo, inspect_graph
from zmoe_lab.zero.consistency.changes import Changes
from zmoe_lab.zero.consistency.steady import SteadyState
from zmoe_lab.zero.core.all_gather import WeightGathers
from zmoe_lab.zero.core.buckets import BucketRule
from zmoe_lab.zero.core.norm import NormShare, local_shares
from zmoe_lab.zero.core.reducer import BackwardPlan, Reducer
from zmoe_lab.zero.core.shard import Shard
from zmoe_lab.zero.core.update import Updater, copy_to_working_weights
from zmoe_lab.zero.settings import Dtypes, ZeroSettings

owners: WeakValueDictionary[int, "ShardedModel"] = WeakValueDictionary()  # by the parameter's id
# The model whose engine is running backward, and what its gradients are divided by.
_in_backward: dict["ShardedModel", Callable[[Shard], float]] = {}


class ShardedModel:
    def __init__(
        self, module: nn.Module, shards: Iterable[Shard], optimizer: torch.optim.Optimizer | None,
        settings: ZeroSettings, dtypes: Dtypes, bucket_rule: BucketRule, accelerator: Accelerator,
        listeners: Hooks,
    ) -> None:  # fmt: skip
        self.module, self.settings = module, settings
        self.accelerator, self.listeners = accelerator, listeners
        self.handles: list[RemovableHandle] = []  # of all our hooks on the module
        self.shards = {shard.name: shard for shard in self._install(shards)}
        self.shard_of = {id(shard.param): shard for shard in self.shards.values()}
        owners.update(dict.fromkeys(self.shard_of, self))

        self.reducer = Reducer(settings, dtypes, accelerator, listeners)
        self.updater = None if optimizer is None else Updater(optimizer, self.shard_of, settings, accelerator)
        self.trained = [shard for shard in self.shards.values() if shard.master is not None]
        self.with_gradient: set[Shard] = set()  # those that required grad in some micro-batch of this window
        self.loss_scale = 1.0  # what the gradients of this window are still multiplied by
        self._gathers = WeightGathers(settings.allgather_bucket_size, accelerator)
        self._norm_group = groups.everyone("norm")

        params = [s.param for s in self.shards.values() if self.updater and s.param.requires_grad]
        gradient_hooks = [param.register_post_accumulate_grad_hook(_on_gradient) for param in params]
        self.handles += gradient_hooks
        self.changes = Changes(self.shard_of, self.updater, gradient_hooks, listeners, self.wait_for_copies)
        self.planner = BackwardPlanner(self.trained, self.reducer, self.changes, bucket_rule)
        self._steady: SteadyState | None = None

    def choose_checks(self, static: bool | None) -> None:
        """Choose how often the hosts check on each other. `static` is the argument of `initialize`."""
        self.planner.static = static
        has_messages = any(shard.layout.ep_size > 1 or not shard.persistent for shard in self.shards.values())
        if has_messages and static is not False and self._norm_group.size > 1:
            self._steady = SteadyState(is_static=bool(static))
            self.planner.checker = self._steady.backward

    def backward(
        self, loss: Tensor, divisor_of: Callable[[Shard], float], ends_window: bool, retain_graph: bool
    ) -> None:
        """Run backward. Autograd hands each finished gradient to `_on_gradient`, at the end of this file."""
        # Stages 2 and 3 reduce every micro-batch. Stages 0 and 1 add them up on each rank, and reduce the
        # total during the last one.
        reduces = ends_window or self.settings.sharding.gradients
        # The plan lists the gradients that will come, so that the reducer knows when a bucket is full. Making
        # it also keeps the ranks from deadlocking, and the first time it assigns each parameter to a bucket.
        with self._plan_backward(inspect_graph(loss, self.trained), reduces) as plan:
            self.with_gradient.update(shard for shard in self.trained if shard.param.requires_grad)
            self.reducer.begin(plan, reduces)
            _in_backward[self] = divisor_of
            try:
                self.accelerator.backward(loss, retain_graph)
            finally:
                del _in_backward[self]
        if reduces:
            self.reducer.finish()
            self.planner.reduce_late_gradients()  # rare: reentrant activation checkpointing makes them

    def norm_shares(self) -> list[NormShare]:
        """The sums of squares of this rank's chunks of the reduced gradient."""
        self.reducer.wait_for_offload()  # with offload, the gradients must have reached the host first
        return local_shares(self.reducer.buckets, self._norm_group)

    def update(self, grad_scale: float) -> None:
        """Step the optimizer on this rank's chunks, then bring every rank's working weights up to date."""
        assert self.updater is not None
        shards = [shard for shard in self.trained if shard in self.with_gradient]
        with self.changes.around_update(shards):
            self.updater.step(shards, grad_scale, self._hand_out)
            self._finish_refresh()

    def _hand_out(self, shards: Sequence[Shard]) -> None:
        self.zero_pruned(shards)
        self.start_refresh(shards)

    def zero_pruned(self, shards: Sequence[Shard]) -> None:
        """Momentum would move pruned weights away from zero. Masking before `refresh` costs no traffic."""
        for shard in shards:
            if shard.pruned is not None:
                shard.mask_and_round()
                self.listeners.emit(WeightsEdited(shard.name))

    def refresh(self, shards: Sequence[Shard]) -> None:
        """Bring new masters to the working weights of every rank. All ranks must call this together."""
        self.start_refresh(shards)
        self._finish_refresh()

    def start_refresh(self, shards: Sequence[Shard]) -> None:
        copy_to_working_weights(shards, self.accelerator)
        if self.settings.sharding.optimizer_state:  # from stage 1 on, a rank has updated only its own chunks
            self._gathers.start(self._to_gather(shards))

    def _finish_refresh(self) -> None:
        if self.settings.sharding.optimizer_state:
            self._gathers.finish()

    def start_window(self) -> None:
        """Forget the gradients so far."""
        self.reducer.clear()
        self.with_gradient.clear()

    # For code that reads or writes weights between steps: the accessors, checkpoints and the pruner.

    def wait_for_copies(self) -> None:
        """Call before the host touches offloaded state, which a copy may still be reading or writing."""
        if self.settings.offload_optimizer or self.settings.offload_param:
            self.accelerator.synchronize()

    def absorb_edits(self, shards: Sequence[Shard] | None = None) -> None:
        """Call before using the masters, so that they have what the user wrote into the parameters."""
        self.changes.absorb_edits(shards)

    def publish_edits(self, shards: Sequence[Shard]) -> None:
        """Call after `Shard.write`, on all ranks together."""
        self.refresh(shards)
        self.changes.accept(shards, same_on_all_ranks=True)
        for shard in shards:
            self.listeners.emit(WeightsEdited(shard.name))

    # Stage 3 overrides these. At the other stages the weights are always unsharded, so they do little.

    def _install(self, shards: Iterable[Shard]) -> Iterable[Shard]:
        """The shards are made one by one, so that stage 3 can free each one's full weights at once."""
        return shards

    def forward_pass(self, inputs: object) -> AbstractContextManager[None]:
        """A context around the model's forward."""
        return self._steady.forward(inputs) if self._steady else nullcontext()

    def _plan_backward(self, graph: GraphInfo, reduces: bool) -> AbstractContextManager[BackwardPlan]:
        """A context around the backward pass, which gives its plan."""
        return self.planner.plan(graph, reduces)

    def _to_gather(self, updated: Sequence[Shard]) -> Sequence[Shard]:
        """Which of these parameters need their new weights from the other ranks now."""
        return updated

    def unsharded(self, shards: Sequence[Shard]) -> AbstractContextManager[None]:
        """A context in which these parameters have their full working weights."""
        return nullcontext()

    def keep_unsharded(self, shard: Shard) -> None:
        """Give the parameter its full working weights for good."""

    def gathered_bytes(self) -> int:
        """The memory of weights that are unsharded only for the moment."""
        return 0


def owner_of(param: Tensor) -> ShardedModel | None:
    """The sharded model that `param` belongs to, if any."""
    return owners.get(id(param))


def _on_gradient(param: Tensor) -> None:
    """Autograd has finished a gradient. Take it out of `param.grad`, and put it in its bucket."""
    # The model is looked up, because a hook that referred to it would keep it alive for ever.
    if (model := owner_of(param)) is None:
        return
    # This is why `param.grad` is None under ZeRO. `_grad` is the same tensor, without the warning that the
    # engine gives a user who reads `.grad`.
    grad, param._grad = param._grad, None
    if not _in_backward:
        raise RuntimeError(
            "Call engine.backward(loss), not loss.backward(): the engine must reduce gradients."
        )
    shard = model.shard_of[id(param)]
    # The backward pass may be another engine's, as when a GAN's generator trains through its critic.
    if model in _in_backward and grad is not None and shard.master is not None:
        model.reducer.add(shard, grad, _in_backward[model](shard))
