"""The data loader that `initialize` builds: each rank gets its own micro-batches."""

from collections.abc import Iterator, Sized
from itertools import islice
from typing import Any, cast

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from zmoe_lab.comm import world
from zmoe_lab.engine.settings import Settings


class _EveryNth(IterableDataset[Any]):
    """This rank's share of a stream. An incomplete last round is left out, so all ranks stop together."""

    def __init__(self, stream: IterableDataset[Any]) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[Any]:
        items, size = iter(self._stream), world.size()
        while len(round_of_items := list(islice(items, size))) == size:
            yield round_of_items[world.rank()]


class _SizedEveryNth(_EveryNth):
    """A class of its own, because callers take a `__len__` as a promise that `len` works."""

    def __len__(self) -> int:
        return len(cast(Sized, self._stream)) // world.size()


def sharded_loader(dataset: Any, settings: Settings, collate_fn: Any) -> DataLoader[Any]:
    """As in DeepSpeed, the order is shuffled once; call `loader.sampler.set_epoch(n)` for another."""
    options = {
        "batch_size": settings.micro_batch_size,
        "collate_fn": collate_fn,
        "drop_last": settings.drop_last,
    }
    if isinstance(dataset, IterableDataset):
        share = _SizedEveryNth if isinstance(dataset, Sized) else _EveryNth
        return DataLoader(share(dataset), **options)
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise TypeError(f"training_data must be a torch Dataset or a sequence, not {type(dataset).__name__}.")
    return DataLoader(dataset, sampler=DistributedSampler(dataset, world.size(), world.rank()), **options)
