"""`GatheredParameters`: use parameters as plain whole tensors for a while, and keep what was changed."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from zmoe_lab.comm import collectives, control, world
from zmoe_lab.zero.access import construction
from zmoe_lab.zero.access.foreign import refuse_foreign
from zmoe_lab.zero.consistency import edits
from zmoe_lab.zero.core.shard import Shard
from zmoe_lab.zero.model import ShardedModel, owner_of


class GatheredParameters:
    """Inside this context `params` are whole, at any stage. All ranks must enter it together.

    With `modifier_rank`, that rank's edits become everyone's; for an expert that it does not have, those
    of the rank in its expert-parallel group that does. Without it, an edit is kept if all ranks made it,
    and is otherwise undone with an error. `fwd_module` is not needed: backward finds the parameters itself.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        given = [] if params is None or not enabled else [params] if isinstance(params, Tensor) else params
        self._params = list({id(param): param for param in given if param is not None}.values())
        if not all(isinstance(param, Tensor) for param in self._params):
            raise TypeError("GatheredParameters takes a parameter or several, such as module.parameters().")
        if enabled and modifier_rank is not None and modifier_rank not in range(world.size()):
            raise ValueError(f"modifier_rank is {modifier_rank!r}, but there are {world.size()} ranks.")
        self._modifier_rank = modifier_rank

    def __enter__(self) -> None:
        by_model: dict[ShardedModel, list[Shard]] = {}
        for param in self._params:
            refuse_foreign(param)
            if (model := owner_of(param)) is not None:
                by_model.setdefault(model, []).append(model.shard_of[id(param)])
        with ExitStack() as stack:
            stack.enter_context(construction.unsharded(self._params, self._modifier_rank))
            for model, shards in by_model.items():
                stack.enter_context(_editable(model, shards, self._modifier_rank))
            self._stack = stack.pop_all()

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)


@contextmanager
def _editable(model: ShardedModel, shards: Sequence[Shard], modifier_rank: int | None) -> Iterator[None]:
    model.absorb_edits(shards)
    if dense := [shard.name for shard in shards if shard.layout.ep_size == 1]:
        control.assert_ranks_agree(f"enters GatheredParameters for {dense[0]}", key=(dense, modifier_rank))
    with model.unsharded(shards):
        # Not every write is counted, as one through NumPy is not. So the values are compared.
        before = {shard: _checksum(shard) for shard in shards}
        originals = {s: s.unsharded[s.index].to("cpu", copy=True) for s in shards if modifier_rank is None}
        try:
            yield
        except BaseException:  # only some ranks may have failed, so edits of gathered copies are dropped
            model.changes.accept([shard for shard in shards if not shard.persistent])
            raise

        model.changes.accept(shards)
        model.wait_for_copies()
        edited, disputed = [], []
        for shard in shards:
            if shard.param.shape == shard.shape:
                edits.reattach(shard)
            else:  # resharding would lose the resized weights, which another `initialize` can take
                model.keep_unsharded(shard)
            changed, alike = _compare(shard, before[shard], model)
            if alike and not changed:
                continue
            if not alike and modifier_rank is not None:
                collectives.broadcast(shard.unsharded, shard.group, modifier_rank // shard.layout.ep_size)
            elif not alike:
                shard.unsharded[shard.index].copy_(originals[shard])
                disputed.append(shard.name)
            edits.merge(shard)
            edited.append(shard)
        if edited:
            model.publish_edits(edited)
    if disputed:
        raise RuntimeError(
            f"The ranks changed {', '.join(disputed)} differently inside GatheredParameters, so that was "
            "undone. Pass modifier_rank=0 to give every rank the changes of rank 0."
        )


def _checksum(shard: Shard) -> int:
    return zlib.crc32(shard.unsharded.cpu().view(-1).view(torch.uint8).numpy().data) if shard.numel else 0


def _compare(shard: Shard, before: int, model: ShardedModel) -> tuple[bool, bool]:
    """Whether any rank changed its working copy, and whether they all have the same one now."""
    mine = torch.tensor([before, _checksum(shard)], device=model.accelerator.device)
    matrix = mine.repeat(shard.group.size, 1)
    with model.accelerator.label(f"compare {shard.name}"):
        collectives.all_gather(matrix, shard.group).wait()
    rows = matrix.tolist()
    return any(old != new for old, new in rows), len({new for _, new in rows}) == 1
