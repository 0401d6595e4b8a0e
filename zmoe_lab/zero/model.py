"""A model under ZeRO: its shards, and the pieces that gather, reduce and update them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from zmoe_lab.comm import collectives, control
from zmoe_lab.comm.layout import Layout, module_layouts
from zmoe_lab.device import Accelerator
from zmoe_lab.events import Hooks
from zmoe_lab.zero import agreement, changes, construction, gather, precision
from zmoe_lab.zero.buckets import BucketRule, plan_buckets
from zmoe_lab.zero.edits import Edits
from zmoe_lab.zero.owners import owner_of, owners
from zmoe_lab.zero.reducer import Reducer
from zmoe_lab.zero.replay import Replay
from zmoe_lab.zero.settings import ZeroSettings
from zmoe_lab.zero.shard import Shard, replace_data
from zmoe_lab.zero.sums import GradientSums
from zmoe_lab.zero.survey import Survey, survey
from zmoe_lab.zero.update import Updater
from zmoe_lab.zero.visits import Visits

# The model whose engine is running backward, and what its gradients are divided by.
_in_backward: dict["ShardedModel", Callable[[Shard], float]] = {}


class ShardedModel:
    def __init__(
        self,
        module: nn.Module,
        dtype: torch.dtype | None,
        buffer_dtype: torch.dtype | None,
        settings: ZeroSettings,
        sums: GradientSums,
        bucket_rule: BucketRule,
        accelerator: Accelerator,
        hooks: Hooks,
    ) -> None:
        self.module, self.settings, self.accelerator, self.hooks = module, settings, accelerator, hooks
        self.reducer = Reducer(settings, sums, accelerator, hooks)
        self.visits = Visits(self, settings, accelerator, hooks)
        self.updater: Updater | None = None
        self.shards: dict[str, Shard] = {}
        self.shard_of: dict[int, Shard] = {}  # by the parameter's id
        self.trained: list[Shard] = []
        self.with_gradient: dict[Shard, None] = {}  # an ordered set: those of them not frozen in this window
        self.loss_scale = 1.0  # what the gradients of this window are still multiplied by
        self._bucket_rule = bucket_rule
        self._frozen: list[Shard] = []
        self._gradient_hooks: list[RemovableHandle] = []
        self._last_update: agreement.Facts = {}  # its settings, which may have changed after backward
        self.awaits_step = False  # backward has ended, and the engine's `step` has not begun
        self.dissolved = False

        accelerator.prepare(module)
        layouts = module_layouts(module)
        self._place_buffers(layouts, buffer_dtype, dtype)
        # One parameter at a time, so that at stage 3 the model is never whole on the device.
        for prefix, owner in module.named_modules():
            for name, param in owner.named_parameters(prefix, recurse=False):
                if id(param) not in self.shard_of:  # a tied parameter has one shard, under its first name
                    self._add(name, param, layouts[owner], precision.parameter_dtype(owner, dtype))
        self.handles = self.visits.watch(module) if settings.stage == 3 else []
        if precision.wider_buffers(module, dtype):
            self.handles += precision.reconcile_types(module)
        self.edits = Edits(self)

    def _add(self, name: str, param: nn.Parameter, layout: Layout, dtype: torch.dtype | None) -> None:
        construction.finish(param)
        value = precision.cast(param.detach(), dtype)
        shard = Shard(name, param, value, layout, self.settings, self.accelerator)
        self.shards[name] = self.shard_of[id(param)] = shard
        owners[id(param)] = self
        if shard.transient:
            self.visits.add(shard)

    def _place_buffers(
        self, layouts: dict[nn.Module, Layout], configured: torch.dtype | None, of_weights: torch.dtype | None
    ) -> None:
        placed: dict[Tensor, Tensor] = {}
        for owner, layout in layouts.items():
            dtype = of_weights if precision.has_spectral_norm(owner) else configured
            for name, buffer in list(owner.named_buffers(recurse=False, remove_duplicate=False)):
                if buffer not in placed:
                    placed[buffer] = precision.cast(buffer, dtype).to(self.accelerator.device).contiguous()
                    collectives.broadcast(
                        placed[buffer].view(-1).view(torch.uint8), layout.dp_group("gathers")
                    )
                setattr(owner, name, placed[buffer])

    def train_with(self, optimizer: torch.optim.Optimizer) -> None:
        self.updater = Updater(optimizer, self.shard_of, self.settings.offload_optimizer, self.accelerator)
        self.trained = [shard for shard in self.shards.values() if shard.master is not None]
        self._frozen = [shard for shard in self.shards.values() if not shard.param.requires_grad]
        for shard in self.shards.values():
            if shard.param.requires_grad:
                self._gradient_hooks.append(shard.param.register_post_accumulate_grad_hook(_on_gradient))
        self.handles += self._gradient_hooks

    def backward(
        self, loss: Tensor, divisor_of: Callable[[Shard], float], last: bool, retain_graph: bool
    ) -> None:
        """Run backward, sending buckets as they fill. `last` marks the end of an accumulation window."""
        for handle in self._gradient_hooks:  # ours takes the gradient away, so the user's hooks go first
            if len(hooks := handle.hooks_dict_ref() or {}) > 1:
                hooks[handle.id] = hooks.pop(handle.id)
        graph = survey(loss, {id(shard.param): position for position, shard in enumerate(self.trained)})
        marks = self.visits.tape.marks_for(graph) if self.settings.stage == 3 else []
        alike = self._compare_graphs(graph, [mark.number for mark in marks])
        hidden = bool(graph.checkpoints)
        if not self.reducer.buckets:
            self._plan(graph)

        self.with_gradient |= dict.fromkeys(shard for shard in self.trained if shard.param.requires_grad)
        visible = [self.trained[position] for position in graph.arrivals]
        self.reducer.begin(visible, sends=last or self.settings.stage >= 2, alike=alike, hidden=hidden)
        with ExitStack() as cleanup:
            _in_backward[self] = divisor_of
            cleanup.callback(self._end_backward)
            self.visits.replay = Replay(marks, graph, self.visits.residency, checked=hidden or not alike)
            for node in graph.checkpoints if alike else ():
                cleanup.enter_context(node.register_hook(lambda *_: self.reducer.send_agreed()))
            self.accelerator.backward(loss, retain_graph)
            self.visits.replay.finish()
        self.reducer.finish()

    def refuse_changes(self, module: nn.Module) -> None:
        """Raise if `module`, which is what the user runs now, is no longer the model that was sharded."""
        changes.refuse_new_parameters(module, self.shard_of)
        changes.refuse_thawed_parameters(self._frozen)
        self.refuse_new_data()

    def refuse_new_data(self) -> None:
        changes.refuse_new_data(self.edits.detached(), list(self.shards.values()))

    def _compare_graphs(self, graph: Survey, landmarks: list[int]) -> bool:
        """Whether backward will go alike on all ranks. It is an error if their all-to-alls differ.

        The same message shows whether the user has changed something on only some of the ranks.
        """
        assert self.updater is not None
        edited = self.edits.unchecked()
        facts = agreement.hyperparameters(self.updater.optimizer) | agreement.frozen(self.trained)
        facts, self._last_update = facts | self._last_update | agreement.checksums(edited), {}
        latest = f", first {graph.all_to_alls[0].label}" if graph.all_to_alls else ""
        answers = control.gather_at(
            f"starts backward through {len(graph.all_to_alls)} all-to-alls{latest}",
            control.fingerprint(graph.outline(landmarks)),
            control.fingerprint(facts),
            key=("backward", [node.number for node in graph.all_to_alls]),
        )
        outlines, fact_sheets = map(set, answers)
        if len(fact_sheets) > 1:
            agreement.assert_ranks_agree(facts, edited, self.shards.values())
        self.edits.checked(edited)
        return len(outlines) == 1

    def _plan(self, graph: Survey) -> None:
        """Pack buckets in the order of rank 0's first backward pass."""
        last_built_first = list(reversed(range(len(self.trained))))
        seen = [] if graph.checkpoints else graph.order
        order = control.all_gather_ints(list(dict.fromkeys([*seen, *last_built_first])))[0]
        shards = [self.trained[position] for position in order]
        self.reducer.adopt(plan_buckets(shards, self.settings.reduce_bucket_size, self._bucket_rule))

    def _end_backward(self) -> None:
        self.visits.unwind()
        if self.visits.replay is not None:
            self.visits.replay.close()
        self.visits.replay = None
        del _in_backward[self]

    def update(self, grad_scale: float) -> None:
        """Step the optimizer on this rank's chunks, then bring every working copy up to date."""
        assert self.updater is not None
        self.edits.absorb()
        self._last_update = agreement.hyperparameters(self.updater.optimizer, " in the last update")
        shards = [shard for shard in self.trained if shard in self.with_gradient]
        self.updater.step(shards, grad_scale)
        self.edits.zero_pruned(shards)
        self.publish(shards)
        # As in plain PyTorch, a graph that saved the old weights must now refuse to run backward.
        torch.autograd.graph.increment_version([shard.param for shard in shards])
        self.edits.accept(shards)

    def publish(self, shards: Sequence[Shard]) -> None:
        """Spread new weights from the updater's outputs to every rank's working copy."""
        if self.updater is not None:
            self.updater.deliver([shard for shard in shards if shard.master is not None])
        self.visits.residency.release_idle(kept_too=True)
        held = [shard for shard in shards if shard.transient and self.visits.residency.is_held(shard)]
        for shard in held:
            shard.whole[shard.index].copy_(shard.piece)
        whole = [shard for shard in shards if not shard.transient]
        gather.refresh([*whole, *held], self.settings.allgather_bucket_size, self.accelerator)

    def end_window(self) -> None:
        self.reducer.clear()
        self.with_gradient, self.awaits_step = {}, False
        self.visits.tape.marks.clear()

    def whole(self, shards: Sequence[Shard]) -> AbstractContextManager[None]:
        """A context in which these parameters have their full working weights, at any stage."""
        transient = [shard for shard in dict.fromkeys(shards) if shard.transient]
        return self.visits.whole(transient) if transient else nullcontext()

    def dissolve(self) -> None:
        """Turn the module back into a plain one, whole on the host. All ranks must call this together."""
        self.dissolved, self.awaits_step = True, False
        for handle in self.handles:
            handle.remove()
        for shard in self.shards.values():
            if shard.transient:
                self.visits.residency.hold([shard])
            replace_data(shard.param, shard.param.detach().to("cpu", copy=True))
            shard.whole = shard.piece = shard.whole.new_empty(0)
            del owners[id(shard.param)]
        self.module.to("cpu")  # the buffers

    def require_undissolved(self) -> None:
        if self.dissolved:
            raise RuntimeError(
                "A later call of initialize took this engine's model over. Use the engine that it returned."
            )


def _on_gradient(param: Tensor) -> None:
    """Autograd has finished a gradient. A hook that held the model would keep it alive for ever."""
    if (model := owner_of(param)) is None:
        return
    grad, param.grad = param.grad, None  # this is why `param.grad` is None under ZeRO
    if not _in_backward:
        raise RuntimeError(
            "Call engine.backward(loss), not loss.backward(): the engine must reduce gradients."
        )
    shard = model.shard_of[id(param)]
    # Another engine's backward may only be passing through, as a generator's does through its critic.
    if model in _in_backward and grad is not None and shard.master is not None:
        model.reducer.fill(shard, grad, _in_backward[model](shard))
