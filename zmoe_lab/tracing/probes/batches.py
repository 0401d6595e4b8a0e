"""What the model was given: a fingerprint that shows repeated data, and how many labels there are."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from zmoe_lab.tracing.probes.sampling import readable

MOST_ELEMENTS = 2**14  # of one tensor; a larger one is read at even intervals
MOST_INPUTS = 256
IGNORED_LABEL = -100  # PyTorch's default `ignore_index`


class Batch:
    """The inputs of the forward passes that lead to one backward pass. Nothing is stored but their hash."""

    def __init__(self) -> None:
        self._inputs: list[Tensor | str] = []
        self._tokens: Tensor | None = None

    def add(self, inputs: object) -> None:
        if torch._C._are_functorch_transforms_active():  # a tensor from inside `vmap` cannot be read later
            return
        leaves = [*_leaves(inputs)][: MOST_INPUTS - len(self._inputs)]
        # An input with a graph comes from a model, so this call says nothing about the data.
        if any(isinstance(value, Tensor) and value.grad_fn is not None for _, value in leaves):
            return
        for name, value in leaves:
            if isinstance(value, str):
                self._inputs.append(value)
                continue
            if value.layout != torch.strided or value.is_nested or value.is_meta or value.is_quantized:
                continue
            value = readable(value).as_subclass(Tensor)
            stride = value.numel() // MOST_ELEMENTS | 1  # odd, so that it does not keep to one column
            self._inputs.append(value.flatten()[::stride].clone(memory_format=torch.contiguous_format))
            if name == "labels" and value.dtype in (torch.int32, torch.int64):
                self._tokens = (value != IGNORED_LABEL).sum()

    def fingerprint(self) -> str:
        """Empty if the model was given no tensor and no text."""
        digest = hashlib.blake2b(digest_size=8)
        for one in self._inputs:
            if isinstance(one, str):
                digest.update(one.encode(errors="replace"))
            elif one.numel():
                digest.update(one.cpu().resolve_conj().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest() if self._inputs else ""

    def tokens(self) -> int:
        """How many of the input `labels` count, or -1 if there is no such input."""
        return -1 if self._tokens is None else int(self._tokens)


def _leaves(value: object, name: object = "", depth: int = 0) -> Iterator[tuple[object, Tensor | str]]:
    """The tensors and texts in `value`, each with the key under which it lies."""
    if isinstance(value, Tensor | str):
        yield name, value
    elif depth < 6:
        if dataclasses.is_dataclass(value):
            value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from _leaves(item, key, depth + 1)
