"""Weights that something other than the optimizer changes.

A weight lives in up to three places: the fp32 master, its rounded copy on the way to the device, and the
working copy of every holder. An edit that misses the master is undone by the next optimizer step.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from zmoe_lab.events import WeightsEdited
from zmoe_lab.zero.changes import refuse_new_shape
from zmoe_lab.zero.shard import Shard, State

if TYPE_CHECKING:
    from zmoe_lab.zero.model import ShardedModel


class Edits:
    def __init__(self, model: "ShardedModel") -> None:
        self._model = model
        self._versions = {shard: shard.version for shard in model.shards.values()}
        self._unchecked: set[Shard] = set()  # edited in place here, and perhaps not on the other ranks

    def detached(self) -> list[Shard]:
        return [shard for shard in self._versions if shard.is_detached]

    def wait_for_copies(self) -> None:
        """Call before the host touches offloaded state, which a copy may still be reading or writing."""
        settings = self._model.settings
        if settings.offload_optimizer or settings.offload_param:
            self._model.accelerator.synchronize()

    def write(self, shard: Shard, chunk: Tensor) -> None:
        """Set this rank's chunk. `publish` must follow."""
        shard.weights.copy_(chunk)
        self._finish_writing(shard)

    def zero_pruned(self, shards: Sequence[Shard]) -> None:
        """Momentum revives pruned weights. Zeroing them before they are published costs no traffic."""
        for shard in shards:
            if shard.pruned is not None:
                self._finish_writing(shard)
                self._model.hooks.emit(WeightsEdited(shard.name))

    def _finish_writing(self, shard: Shard) -> None:
        if shard.pruned is not None:
            shard.weights.masked_fill_(shard.pruned, 0)
        updater = self._model.updater
        if updater is not None and shard in updater.outputs:
            updater.outputs[shard].copy_(shard.weights)

    def merge(self, shard: Shard) -> None:
        """Write what differs in the working copy. The other elements keep their fp32 digits."""
        self.reattach(shard)
        old = shard.weights
        new = shard.whole[shard.index].to(old.device)
        self.write(shard, torch.where(new == old.to(new.dtype), old, new))

    def publish(self, shards: Sequence[Shard]) -> None:
        """Spread written chunks to every working copy. All holders must call this together."""
        self._model.publish(shards)
        self.accept(shards)
        self.checked(shards)
        for shard in shards:
            self._model.hooks.emit(WeightsEdited(shard.name))

    def accept(self, shards: Sequence[Shard]) -> None:
        """Whatever was done to these parameters in place has been dealt with."""
        self._versions.update((shard, shard.version) for shard in shards)

    def reattach(self, shard: Shard) -> None:
        """After `param.data = other`, the parameter is no longer the memory that the engine updates."""
        if not shard.is_detached:
            return
        refuse_new_shape(shard)
        other = shard.param.detach()
        # The user may have kept the old `.data`, to put it back later. So that memory is left as it is.
        with torch.inference_mode(False):
            shard.move_to(shard.whole.clone())
            if not shard.transient:
                shard.piece.data = shard.whole[shard.index]
            shard.param.data = shard.unpadded(shard.whole)
        shard.unpadded(shard.whole).copy_(other)

    def absorb(self, shards: Sequence[Shard] | None = None) -> None:
        """Carry in-place edits of working weights over to the masters."""
        self._model.require_undissolved()
        with torch._C.DisableTorchFunctionSubclass():
            edited = [
                shard
                for shard in (self._versions if shards is None else shards)
                if shard.version != self._versions[shard] or shard.is_detached
            ]
        if not edited:
            return
        self.accept(edited)
        self._unchecked.update(shard for shard in edited if shard.state is State.WHOLE)
        self.wait_for_copies()
        for shard in edited:
            if shard.state is State.WHOLE:
                self.merge(shard)
                self._model.hooks.emit(WeightsEdited(shard.name))
        if lost := [shard.name for shard in edited if shard.state is not State.WHOLE]:
            raise RuntimeError(
                f"{lost[0]} was changed in place while ZeRO-3 had it gathered, and the change was dropped "
                "with the gathered copy. Edit it inside `with zl.GatheredParameters([p]):`. If forward "
                "edits it, as an embedding's max_norm does, raise stage3_param_persistence_threshold."
            )

    def unchecked(self) -> list[Shard]:
        """Those edited in place whose holders have yet to compare them."""
        self.absorb()
        return [shard for shard in self._versions if shard in self._unchecked and shard.state is State.WHOLE]

    def checked(self, shards: Sequence[Shard]) -> None:
        self._unchecked.difference_update(shards)
