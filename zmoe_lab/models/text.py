"""Text as character ids, in batches that differ from rank to rank."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from zmoe_lab import atomic
from zmoe_lab.comm import world
from zmoe_lab.markup import escape_undecodable

_HELD_OUT_SHARE = 0.1
_BLOCK = 2**16  # characters that are turned into ids at a time, which keeps temporary arrays small


class Text:
    """A UTF-8 file, or by default Python's own reference manual. The last tenth is held out."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.name = "Python's reference manual" if path is None else escape_undecodable(str(path))
        text = _python_manual() if path is None else _read(atomic.expand(path))
        self.characters = "".join(sorted(set(text)))
        self._ids = _ids_of(text, self.characters)
        self._split = len(text) - int(len(text) * _HELD_OUT_SHARE)

    @property
    def vocab_size(self) -> int:
        return len(self.characters)

    @property
    def unigram_entropy(self) -> float:
        """The loss, in nats, of a model that knows only how common each character is."""
        return float(torch.special.entr(self._ids.bincount() / len(self._ids)).sum())

    def batches(
        self, count: int, size: int = 8, context: int = 64, seed: int = 0, held_out: bool = False
    ) -> list[Tensor]:
        """`count` host tensors of shape [size, context + 1], from random places. They differ by rank."""
        ids = self._ids[self._split :] if held_out else self._ids[: self._split]
        if len(ids) <= context:
            needed = int((context + 1) / _HELD_OUT_SHARE)
            raise ValueError(
                f"{self.name} has {len(self._ids)} characters; a context of {context} needs {needed}."
            )
        windows = ids.unfold(0, context + 1, 1)
        random = np.random.default_rng([seed, world.rank()])
        starts = (random.integers(len(windows), size=size) for _ in range(count))
        return [windows[torch.from_numpy(batch)].long() for batch in starts]

    def encode(self, text: str) -> Tensor:
        if unknown := set(text) - set(self.characters):
            raise ValueError(f"{self.name} never uses the characters {sorted(unknown)}.")
        return torch.tensor([self.characters.index(character) for character in text])

    def decode(self, ids: Tensor) -> str:
        return "".join(self.characters[index] for index in ids.tolist())

    def __repr__(self) -> str:
        return f"Text({self.name}: {len(self._ids):,} characters, {self.vocab_size} different ones)"


def _python_manual() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def _ids_of(text: str, characters: str) -> Tensor:
    """Each character's place in the sorted `characters`."""
    id_of = np.zeros(ord(characters[-1]) + 1, np.int32)  # by code point
    id_of[list(map(ord, characters))] = np.arange(len(characters))
    ids = np.empty(len(text), np.int32)
    for start in range(0, len(text), _BLOCK):
        code_points = np.frombuffer(text[start : start + _BLOCK].encode("utf-32-le"), "<u4")
        ids[start : start + _BLOCK] = id_of[code_points]
    return torch.from_numpy(ids)


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text: byte {error.start} is not valid. UTF-8 is needed, so save the file "
            "as UTF-8 in an editor, or convert it with iconv."
        ) from None
    if not text:
        raise ValueError(f"{path} is empty.")
    return text
