"""Which elements of a model are watched, and how to read them without making the host wait."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from zmoe_lab.device.lab.memory import host_alias, on_lab
from zmoe_lab.markup import escape_undecodable

SPREAD = 12  # elements per parameter, besides the ends of the tensor and of its shards


@dataclass(frozen=True)
class Piece:
    """A parameter, and the part of it that this rank's optimizer owns. An adapter's main answer."""

    name: str
    param: Tensor
    kind: str
    shape: tuple[int, ...]
    numel: int
    dtype: torch.dtype
    holders: tuple[int, ...]  # the ranks whose gradients are summed for it
    working: Callable[[], Tensor | None]  # the weights that the forward pass uses, or this rank's shard
    working_is_shard: bool = False
    cuts: tuple[int, ...] = ()  # where one holder's shard ends and the next begins
    start: int = 0
    stop: int = 0
    copies: int = 1  # how many ranks own these same elements
    master: Tensor | None = None  # the optimizer's tensor, in which the piece begins at `offset`
    offset: int = 0


def watched_elements(piece: Piece) -> list[int]:
    """Flat indices. Every holder picks the same ones, without talking and without the global RNG."""
    if piece.numel <= SPREAD:
        return list(range(piece.numel))
    chance = random.Random(escape_undecodable(piece.name))
    stretch = piece.numel / SPREAD
    spread = {int((n + chance.random()) * stretch) for n in range(SPREAD)}
    ends = {index for cut in (0, *piece.cuts, piece.numel) for index in (cut - 1, cut)}
    return sorted(index for index in spread | ends if 0 <= index < piece.numel)


def readable(tensor: Tensor) -> Tensor:
    """`tensor` without its graph. One on `lab` is read straight from the host memory behind it."""
    if not tensor.is_cpu and on_lab(tensor):
        return host_alias(tensor)
    return tensor.detach() if tensor.requires_grad else tensor


class Spots:
    """Some watched elements: their sample numbers, and their positions in one tensor."""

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


class Reading:
    """Values taken from many tensors, to be fetched together once the step is over."""

    def __init__(self) -> None:
        self._samples: list[np.ndarray] = []
        self._values: list[Tensor] = []

    def __bool__(self) -> bool:
        return bool(self._values)

    def add(self, spots: Spots, tensor: Tensor | None) -> None:
        if tensor is not None and spots.samples.size and tensor.numel():
            self._samples.append(spots.samples)
            self._values.append(spots.take(tensor))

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
        """Which samples were taken at all. A NaN cannot say: it may be what was read."""
        seen = np.zeros(size, dtype=bool)
        if self:
            seen[np.concatenate(self._samples)] = True
        return seen


class Watchlist:
    """All watched elements of one rank, numbered from 0."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = list(pieces)
        self.coordinates: list[tuple[str, int]] = []
        self.whole: dict[str, Spots] = {}  # positions in the whole parameter
        self.owned: dict[str, Spots] = {}  # positions in the owned piece
        in_master: dict[int, list[tuple[int, int]]] = {}
        for piece in pieces:
            numbered = dict(enumerate(watched_elements(piece), start=len(self.coordinates)))
            self.coordinates += [(piece.name, index) for index in numbered.values()]
            owned = {
                n: index - piece.start for n, index in numbered.items() if piece.start <= index < piece.stop
            }
            self.whole[piece.name] = Spots(numbered, numbered.values())
            self.owned[piece.name] = Spots(owned, owned.values())
            if piece.master is not None and owned:
                in_master.setdefault(id(piece.master), []).extend(
                    (n, at + piece.offset) for n, at in owned.items()
                )
        self.in_master = {key: Spots(*zip(*pairs, strict=True)) for key, pairs in in_master.items()}

    def __len__(self) -> int:
        return len(self.coordinates)

    def read_working(self) -> Reading:
        reading = Reading()
        for piece in self.pieces:
            reading.add((self.owned if piece.working_is_shard else self.whole)[piece.name], piece.working())
        return reading
