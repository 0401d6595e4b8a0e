"""Make parameters whole from their pieces, and at stage 3 give the memory back."""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps

import torch
from torch import Tensor, nn

from zmoe_lab.comm import collectives
from zmoe_lab.device import Accelerator
from zmoe_lab.events import Hooks, ParameterGathered, ParameterReleased
from zmoe_lab.zero import placeholder
from zmoe_lab.zero.shard import Shard, State

# Above this many elements, a collective of its own is cheaper than being copied in and out of a batch.
_TRAVELS_ALONE = 1 << 17


def _as_ordinary_tensors(method: Callable[..., None]) -> Callable[..., None]:
    """A parameter cannot be given a tensor that was made in inference mode, or inside `torch.vmap`."""

    @wraps(method)
    def outside_those_modes(*args: object, **kwargs: object) -> None:
        with torch._C._InferenceMode(False), torch._C._DisableFuncTorch():
            method(*args, **kwargs)

    return outside_those_modes


def refresh(shards: Iterable[Shard], batch_size: int, accelerator: Accelerator) -> None:
    """After an update, give every holder the chunks that the others changed."""
    batches: dict[object, list[Shard]] = {}
    sizes: dict[object, int] = {}
    pending = []
    with accelerator.label("updated weights"):
        for shard in shards:
            if shard.pieces == 1:
                continue
            if shard.numel >= min(_TRAVELS_ALONE, batch_size):
                pending.append(collectives.all_gather(shard.whole, shard.group))
                continue
            key = (shard.layout, shard.dtype)
            if sizes.get(key, 0) + shard.numel > batch_size:
                _gather_batch(batches.pop(key))
                del sizes[key]
            batches.setdefault(key, []).append(shard)
            sizes[key] = sizes.get(key, 0) + shard.numel
        for batch in batches.values():
            _gather_batch(batch)
    for gather in pending:
        gather.wait()


def _gather_batch(batch: Sequence[Shard]) -> None:
    first, widths = batch[0], [shard.chunk for shard in batch]
    matrix = first.whole.new_empty(first.pieces, sum(widths))
    torch.cat([shard.whole[shard.index] for shard in batch], out=matrix[first.index])
    collectives.all_gather(matrix, first.group).wait()
    torch._foreach_copy_([shard.whole for shard in batch], matrix.split(widths, dim=1))


class Gatherer:
    """Moves stage 3's transient parameters between their three states. `Residency` decides when."""

    def __init__(
        self, accelerator: Accelerator, hooks: Hooks, on_use: Callable[[nn.Parameter], object]
    ) -> None:
        self._accelerator, self._hooks, self._on_use = accelerator, hooks, on_use
        self._arriving: dict[Shard, collectives.Pending] = {}
        self.live: dict[Shard, None] = {}  # an ordered set: those that have memory
        self.live_numel = self.live_bytes = 0

    @_as_ordinary_tensors
    def start(self, shard: Shard, prefetch: bool) -> None:
        """RELEASED -> ARRIVING."""
        whole = shard.whole
        whole.untyped_storage().resize_(whole.nbytes)
        if shard.piece.device == whole.device:
            whole[shard.index].copy_(shard.piece)
        else:
            self._accelerator.copy_async(whole[shard.index], shard.piece).wait()
        with self._accelerator.label(f"gather {shard.name}"):
            self._arriving[shard] = collectives.all_gather(whole, shard.group)
        shard.state = State.ARRIVING
        self.live[shard] = None
        self._count(shard, +1)
        if self._hooks:
            self._hooks.emit(ParameterGathered(shard.name, shard.numel, prefetch))

    @_as_ordinary_tensors
    def wait(self, shard: Shard) -> None:
        """ARRIVING -> WHOLE."""
        if shard.state is State.ARRIVING:
            self._arriving.pop(shard).wait()
            placeholder.reveal(shard.param, shard.unpadded(shard.whole))
            shard.state = State.WHOLE

    @_as_ordinary_tensors
    def set_aside(self, shard: Shard) -> None:
        """WHOLE -> ARRIVING, as if prefetched. The memory stays, but every use must ask for it again."""
        self._hide(shard)
        self._arriving[shard] = collectives.Pending()
        shard.state = State.ARRIVING

    @_as_ordinary_tensors
    def release(self, shard: Shard, spare_views: bool = False) -> None:
        """-> RELEASED. With `spare_views`, tensors that the user took from it keep the old memory."""
        self.wait(shard)
        self._hide(shard)
        if spare_views:
            shard.move_to(torch.empty_like(shard.whole))
        self._free(shard)
        del self.live[shard]
        self._count(shard, -1)
        if self._hooks:
            self._hooks.emit(ParameterReleased(shard.name, shard.numel))

    def empty(self, shard: Shard) -> None:
        """Release a parameter that is whole since it was sharded, and so was never counted as live."""
        self._hide(shard)
        self._free(shard)

    def _hide(self, shard: Shard) -> None:
        if shard.is_detached:  # forward assigned `.data`, which is dropped here; `Edits` will report that
            torch.autograd.graph.increment_version(shard.param)
        placeholder.hide(shard.param, shard.name, self._on_use)

    def _free(self, shard: Shard) -> None:
        # Autograd has saved views of this storage, so dropping our reference would free nothing.
        # Shrinking it does, and those views are valid again once `start` has refilled it.
        shard.whole.untyped_storage().resize_(0)
        shard.state = State.RELEASED

    def _count(self, shard: Shard, sign: int) -> None:
        self.live_numel += sign * shard.numel
        self.live_bytes += sign * shard.whole.nbytes


def gather_flat(shard: Shard, piece: Tensor, accelerator: Accelerator) -> Tensor:
    """A new device tensor in the parameter's shape, from every holder's `piece` of it."""
    matrix = torch.empty(shard.pieces, shard.chunk, dtype=piece.dtype, device=accelerator.device)
    matrix[shard.index].copy_(piece)
    if shard.pieces > 1:
        collectives.all_gather(matrix, shard.group).wait()
    return shard.unpadded(matrix)
