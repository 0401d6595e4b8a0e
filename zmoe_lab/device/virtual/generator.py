"""The virtual GPU's random numbers.

While the device and the host are seeded alike, they share the host's generator, so a script gives the numbers
that it would give on the CPU. Once the device is seeded on its own, it has a generator of its own, as a GPU
has: ranks that seed their GPUs differently must not thereby build different models on the host.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor

_REMEMBERED = 1024  # states, of 5 kB each; activation checkpointing keeps one for each layer


class DeviceGenerator:
    """What `torch.cuda.default_generators` holds."""

    def __init__(self) -> None:
        self._own: torch.Generator | None = None
        self._states: OrderedDict[bytes, Tensor] = OrderedDict()

    def _source(self) -> torch.Generator:
        return self._own or torch.default_generator

    def _use(self, generator: torch.Generator) -> Self:
        self._own = None if generator.get_state().equal(torch.get_rng_state()) else generator
        return self

    def follow_host(self) -> None:
        self._own = None

    def manual_seed(self, seed: int) -> Self:
        return self._use(torch._C.Generator().manual_seed(seed))

    def seed(self) -> int:
        self._own = torch._C.Generator()
        return self._own.seed()

    def initial_seed(self) -> int:
        return self._source().initial_seed()

    def get_state(self) -> Tensor:
        """16 bytes, a seed and an offset, because DTensor reads a CUDA generator's state as such."""
        state = self._source().get_state()
        offset = _number(state.numpy().tobytes()) >> 4 << 2  # a multiple of 4, with room to grow
        name = self.initial_seed().to_bytes(8, "little") + offset.to_bytes(8, "little")
        self._states[name] = state
        self._states.move_to_end(name)
        if len(self._states) > _REMEMBERED:
            self._states.popitem(last=False)
        return torch.frombuffer(bytearray(name), dtype=torch.uint8).clone()

    def set_state(self, state: Tensor) -> Self:
        """A state that was made elsewhere, or changed, serves as a seed."""
        name = state.numpy().tobytes()
        if name not in self._states:
            self._own = None
            self.get_state()  # a resumed run may have restored the host's generator to this very state
        if name in self._states:
            return self._use(torch._C.Generator().set_state(self._states[name]))
        return self.manual_seed(_number(name))

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """The host's kernels draw from the host's generator, so lend it the device's state meanwhile."""
        if self._own is None:
            yield
            return
        hosts = torch.get_rng_state()
        torch.set_rng_state(self._own.get_state())
        try:
            yield
        finally:
            self._own.set_state(torch.get_rng_state())
            torch.set_rng_state(hosts)


def _number(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


generator = DeviceGenerator()
