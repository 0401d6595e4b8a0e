"""The virtual GPU's random numbers.

While the device and the host are seeded alike, they share the host's generator, so a script gives the numbers
that it would give on the CPU. Once the device is seeded on its own, it has a stream of its own, as a GPU has:
ranks that seed their GPUs differently must not thereby build different models on the host.

A GPU's state is 16 bytes, a seed and an offset, and DTensor reads it as such. The device's own stream has
just that state. The host's state is far larger, so while it is shared, the 16 bytes are a name for it.
"""

import hashlib
import struct
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor

_STATE = struct.Struct("<QQ")
_REMEMBERED = 1024  # of the host's states, at 5 kB each


class DeviceGenerator:
    """What `torch.cuda.default_generators` holds."""

    def __init__(self) -> None:
        self._state: bytes | None = None  # None while the host's generator is shared
        self._host_states: OrderedDict[bytes, Tensor] = OrderedDict()  # by their names

    def follow_host(self) -> None:
        self._state = None

    def manual_seed(self, seed: int) -> Self:
        is_the_hosts = torch._C.Generator().manual_seed(seed).get_state().equal(torch.get_rng_state())
        self._state = None if is_the_hosts else _STATE.pack(seed % 2**64, 0)
        return self

    def seed(self) -> int:
        return self.manual_seed(torch._C.Generator().seed()).initial_seed()

    def initial_seed(self) -> int:
        return torch.initial_seed() if self._state is None else int(_STATE.unpack(self._state)[0])

    def get_state(self) -> Tensor:
        return torch.frombuffer(bytearray(self._state or self._remember_host()), dtype=torch.uint8).clone()

    def set_state(self, state: Tensor) -> Self:
        given = state.numpy().tobytes()
        self._state = given if len(given) == _STATE.size else _STATE.pack(_digest(given), 0)
        self._follow_if_alike()
        return self

    def _follow_if_alike(self) -> None:
        """A script restores the two generators in either order."""
        if self._state is not None and self._state == _name_of_host_state():
            self._state = None

    def _remember_host(self) -> bytes:
        name = _name_of_host_state()
        self._host_states[name] = torch.get_rng_state()
        self._host_states.move_to_end(name)
        if len(self._host_states) > _REMEMBERED:
            self._host_states.popitem(last=False)
        return name

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """The host's kernels draw from the host's generator, so give that the device's state meanwhile."""
        self._follow_if_alike()
        if (state := self._state) is None:
            yield
            return
        hosts, replayed = torch.get_rng_state(), self._host_states.get(state)
        if replayed is None:
            torch.default_generator.manual_seed(_digest(state))
        else:  # only the device was set back, to a state that it once shared
            torch.set_rng_state(replayed)
        try:
            yield
        finally:
            seed, offset = _STATE.unpack(state)
            self._state = _STATE.pack(seed, offset + 4) if replayed is None else self._remember_host()
            torch.set_rng_state(hosts)


def _name_of_host_state() -> bytes:
    offset = _digest(torch.get_rng_state().numpy().tobytes()) >> 4 << 2  # a multiple of 4, with room to grow
    return _STATE.pack(torch.initial_seed(), offset)


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


generator = DeviceGenerator()
