"""Which elements of a model are watched, and how to read them without making the host wait."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from zmoe_lab.device.lab.memory import host_alias, on_lab
from zmoe_lab.markup import escape_undecodable

SPREAD = 12  # watched elements per parameter, besides those at the ends of the tensor and of its shards


@dataclass(frozen=True)
class TracedShard:
    """A parameter, and the shard of it that this rank's optimizer owns. A source makes one for each."""

    name: str
    param: Tensor
    kind: str  # "dense" or "expert"
    shape: tuple[int, ...]  # of the unsharded parameter, like `numel`
    numel: int
    dtype: torch.dtype
    dp_ranks: tuple[int, ...]  # its data-parallel group: the ranks whose gradients are summed for it
    working: Callable[[], Tensor | None]  # the weights that the forward pass uses, or this rank's shard
    working_is_shard: bool = False
    cuts: tuple[int, ...] = ()  # the flat indices at which one rank's shard ends and the next begins
    start: int = 0  # this rank's shard is the flat elements [start, stop)
    stop: int = 0
    copies: int = 1  # how many ranks own these same elements
    master: Tensor | None = None  # the optimizer's tensor, in which the shard begins at `offset`
    offset: int = 0


def watched_elements(shard: TracedShard) -> list[int]:
    """Flat indices. The name seeds a private RNG, so all ranks pick the same ones with no communication."""
    if shard.numel <= SPREAD:
        return list(range(shard.numel))
    rng = random.Random(escape_undecodable(shard.name))
    spacing = shard.numel / SPREAD
    spread = {int((n + rng.random()) * spacing) for n in range(SPREAD)}
    ends = {index for cut in (0, *shard.cuts, shard.numel) for index in (cut - 1, cut)}
    return sorted(index for index in spread | ends if 0 <= index < shard.numel)


def readable(tensor: Tensor) -> Tensor:
    """`tensor` without its graph. One on `lab` is read straight from the host memory behind it."""
    if not tensor.is_cpu and on_lab(tensor):
        return host_alias(tensor)
    return tensor.detach() if tensor.requires_grad else tensor


class Positions:
    """Where some watched elements lie in one tensor. `samples` has their numbers in the `Watchlist`."""

    def __init__(self, samples: Iterable[int], positions: Iterable[int]) -> None:
        self.samples = np.fromiter(samples, dtype=np.int64)
        self._positions = torch.tensor(list(positions), dtype=torch.int64, device="cpu")
        self._on_device: Tensor | None = None

    def take(self, tensor: Tensor) -> Tensor:
        """A copy of the elements. From a GPU it stays there."""
        tensor = readable(tensor.to_dense() if tensor.is_sparse else tensor)
        if tensor.is_cpu:
            return tensor.take(self._positions)
        if self._on_device is None:
            self._on_device = self._positions.to(tensor.device, non_blocking=True)
        return tensor.take(self._on_device)


class SampledValues:
    """Values taken from many tensors. They reach the host together after the step, so it waits only once."""

    def __init__(self) -> None:
        self._samples: list[np.ndarray] = []
        self._values: list[Tensor] = []

    def __bool__(self) -> bool:
        return bool(self._values)

    def add(self, positions: Positions, tensor: Tensor | None) -> None:
        if tensor is not None and positions.samples.size and tensor.numel():
            self._samples.append(positions.samples)
            self._values.append(positions.take(tensor))

    def _numbers(self) -> np.ndarray:
        values = self._values
        if len({value.is_cpu for value in values}) > 1:  # partial offload
            values = [value.cpu() for value in values]
        return torch.cat(values).cpu().double().numpy()

    def column(self, size: int, missing: float = np.nan) -> np.ndarray:
        """The value of each sample."""
        column = np.full(size, missing)
        if self:
            column[np.concatenate(self._samples)] = self._numbers()
        return column

    def total(self, size: int) -> np.ndarray:
        """The sum of all that was taken for each sample."""
        return np.bincount(np.concatenate(self._samples), self._numbers(), size) if self else np.zeros(size)

    def seen(self, size: int) -> np.ndarray:
        """Which samples were read. A NaN in `column` does not show that, since the value may be NaN."""
        seen = np.zeros(size, dtype=bool)
        if self:
            seen[np.concatenate(self._samples)] = True
        return seen


class Watchlist:
    """All watched elements of one rank, numbered from 0."""

    def __init__(self, shards: Sequence[TracedShard]) -> None:
        self.shards = list(shards)
        self.coordinates: list[tuple[str, int]] = []
        self.unsharded: dict[str, Positions] = {}  # by name: positions in the unsharded parameter
        self.owned: dict[str, Positions] = {}  # by name: positions in this rank's shard
        # By `id` of the optimizer's tensor, which may hold the shards of many parameters: positions in it.
        in_master: dict[int, list[tuple[int, int]]] = {}
        for shard in shards:
            numbered = dict(enumerate(watched_elements(shard), start=len(self.coordinates)))
            self.coordinates += [(shard.name, index) for index in numbered.values()]
            owned = {
                n: index - shard.start for n, index in numbered.items() if shard.start <= index < shard.stop
            }
            self.unsharded[shard.name] = Positions(numbered, numbered.values())
            self.owned[shard.name] = Positions(owned, owned.values())
            if shard.master is not None and owned:
                in_master.setdefault(id(shard.master), []).extend(
                    (n, at + shard.offset) for n, at in owned.items()
                )
        self.in_master = {key: Positions(*zip(*pairs, strict=True)) for key, pairs in in_master.items()}

    def __len__(self) -> int:
        return len(self.coordinates)

    def read_working(self) -> SampledValues:
        reading = SampledValues()
        for shard in self.shards:
            positions = self.owned if shard.working_is_shard else self.unsharded
            reading.add(positions[shard.name], shard.working())
        return reading
