"""Stage 3: gather one parameter's weights, and give their memory back."""

from collections.abc import Callable
from functools import wraps

import torch
from torch import nn

from zmoe_lab.comm import collectives
from zmoe_lab.device import Accelerator, Marker
from zmoe_lab.events import Hooks, ParameterGathered, ParameterReleased
from zmoe_lab.zero.core.shard import Shard, State
from zmoe_lab.zero.stage3 import placeholder


def _as_ordinary_tensors(method: Callable[..., None]) -> Callable[..., None]:
    """A parameter cannot be given a tensor that was made in inference mode, or inside `torch.vmap`."""

    @wraps(method)
    def outside_those_modes(*args: object, **kwargs: object) -> None:
        with torch._C._InferenceMode(False), torch._C._DisableFuncTorch():
            method(*args, **kwargs)

    return outside_those_modes


class Gatherer:
    """Moves parameters between their three states. The coordinator decides when."""

    def __init__(
        self, accelerator: Accelerator, listeners: Hooks, on_use: Callable[[nn.Parameter], object]
    ) -> None:
        self._accelerator, self._listeners, self._on_use = accelerator, listeners, on_use
        self._in_flight: dict[Shard, collectives.Pending] = {}
        self._uploads: dict[Shard, Marker] = {}
        self.live: dict[Shard, None] = {}  # an ordered set: those that have memory
        self.live_numel = self.live_bytes = 0

    @_as_ordinary_tensors
    def start(self, shard: Shard, prefetch: bool) -> None:
        """SHARDED -> IN_FLIGHT."""
        unsharded = shard.unsharded
        unsharded.untyped_storage().resize_(unsharded.nbytes)
        is_offloaded = shard.sharded.device != unsharded.device
        if is_offloaded:  # compute does not wait for the upload yet, so a prefetched one overlaps with it
            self._uploads[shard] = self._accelerator.copy_async(unsharded[shard.index], shard.sharded)
        else:
            unsharded[shard.index].copy_(shard.sharded)
        with self._accelerator.label(f"gather {shard.name}"):
            self._in_flight[shard] = collectives.all_gather(unsharded, shard.group, is_offloaded)
        shard.state = State.IN_FLIGHT
        self.live[shard] = None
        self._count(shard, +1)
        if self._listeners:
            self._listeners.emit(ParameterGathered(shard.name, shard.numel, prefetch))

    @_as_ordinary_tensors
    def wait(self, shard: Shard) -> None:
        """IN_FLIGHT -> UNSHARDED."""
        if shard.state is State.IN_FLIGHT:
            if shard in self._uploads:
                self._uploads.pop(shard).wait()
            self._in_flight.pop(shard).wait()
            placeholder.reveal(shard.param, shard.unpadded(shard.unsharded))
            shard.state = State.UNSHARDED

    @_as_ordinary_tensors
    def keep(self, shard: Shard) -> None:
        """UNSHARDED -> IN_FLIGHT, as if prefetched. The memory stays, but every use must ask for it again."""
        self._hide(shard)
        self._in_flight[shard] = collectives.Pending()
        shard.state = State.IN_FLIGHT

    @_as_ordinary_tensors
    def release(self, shard: Shard, spare_views: bool = False) -> None:
        """-> SHARDED. With `spare_views`, tensors that the user took from it keep the old memory."""
        self.wait(shard)
        self._hide(shard)
        if spare_views:
            shard.move_to(torch.empty_like(shard.unsharded))
        self._free(shard)
        del self.live[shard]
        self._count(shard, -1)
        if self._listeners:
            self._listeners.emit(ParameterReleased(shard.name, shard.numel))

    def free_at_start(self, shard: Shard) -> None:
        """Release a new shard's full weights, which no gather made and so were never counted as live."""
        self._hide(shard)
        self._free(shard)

    def _hide(self, shard: Shard) -> None:
        # If forward assigned `.data`, that is dropped here. Mark it, so that `edits.absorb` reports it.
        if shard.is_detached:
            torch.autograd.graph.increment_version(shard.param)
        placeholder.hide(shard.param, shard.name, self._on_use)

    def _free(self, shard: Shard) -> None:
        # Autograd has saved views of this storage, so dropping our reference would free nothing.
        # Shrinking it does, and those views are valid again once `start` has refilled it.
        shard.unsharded.untyped_storage().resize_(0)
        shard.state = State.SHARDED

    def _count(self, shard: Shard, sign: int) -> None:
        self.live_numel += sign * shard.numel
        self.live_bytes += sign * shard.unsharded.nbytes
