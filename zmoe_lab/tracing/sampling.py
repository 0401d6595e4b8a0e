"""Which elements of a model are watched, and how to read them without making the host wait."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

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
    chance = random.Random(piece.name)
    stretch = piece.numel / SPREAD
    spread = {int((n + chance.random()) * stretch) for n in range(SPREAD)}
    ends = {index for cut in (0, *piece.cuts, piece.numel) for index in (cut - 1, cut)}
    return sorted(index for index in spread | ends if 0 <= index < piece.numel)


class Spots:
    """Some watched elements: their sample numbers, and their positions in one tensor."""

    def __init__(self, samples: Iterable[int], positions: Iterable[int]) -> None:
        self.samples = np.fromiter(samples, dtype=np.int64)
        self._positions = {
            torch.device("cpu"): torch.tensor(list(positions), dtype=torch.int64, device="cpu")
        }

    def __len__(self) -> int:
        return len(self.samples)

    def take(self, tensor: Tensor) -> Tensor:
        """A copy of the elements, still on the tensor's device."""
        if tensor.device not in self._positions:
            self._positions[tensor.device] = self._positions[torch.device("cpu")].to(tensor.device)
        tensor = tensor.detach() if tensor.requires_grad else tensor
        return (tensor.to_dense() if tensor.is_sparse else tensor).take(self._positions[tensor.device])


class Reading:
    """Values taken from many tensors. They stay on their device until `column` asks for them."""

    def __init__(self) -> None:
        self._taken: dict[torch.device, list[tuple[np.ndarray, Tensor]]] = {}

    def __bool__(self) -> bool:
        return bool(self._taken)

    def add(self, spots: Spots, tensor: Tensor | None) -> None:
        if tensor is not None and tensor.numel() and len(spots):
            self._taken.setdefault(tensor.device, []).append((spots.samples, spots.take(tensor)))

    def _arrays(self) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        for taken in self._taken.values():
            samples, values = zip(*taken, strict=True)
            yield np.concatenate(samples), torch.cat(values).cpu().double().numpy()

    def column(self, size: int, missing: float = np.nan) -> np.ndarray:
        """The value of each sample."""
        column = np.full(size, missing)
        for samples, values in self._arrays():
            column[samples] = values
        return column

    def total(self, size: int) -> np.ndarray:
        """The sum of all that was taken for each sample."""
        column = np.zeros(size)
        for samples, values in self._arrays():
            column += np.bincount(samples, values, size)
        return column

    def seen(self, size: int) -> np.ndarray:
        """Which samples were taken at all. A NaN cannot say: it may be what was read."""
        seen = np.zeros(size, dtype=bool)
        for taken in self._taken.values():
            seen[np.concatenate([samples for samples, _ in taken])] = True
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
