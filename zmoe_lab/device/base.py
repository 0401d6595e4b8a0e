"""The little that the engine needs from a device. This base class is the plain CPU."""

import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from zmoe_lab.device.collectives import Collective, WatchedWork
from zmoe_lab.device.observer import observer
from zmoe_lab.events import CollectiveTimed, Worked


class Marker:
    """The end of an asynchronous copy. On the CPU it has always been reached."""

    def wait(self) -> None:
        """Hold later device work back until the copy ends. The host goes on."""

    def synchronize(self) -> None:
        """Hold the host back until the copy, and every earlier one, ends."""


class Accelerator:
    name = "cpu"
    backend = "gloo"  # for `init_process_group`
    host_backend = "gloo"  # for a group that takes host tensors
    clock: Literal["measured", "modelled"] = "measured"

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.hooks = observer.hooks  # host waits, transfers, kernels and collectives of this process
        self.collective_hooks = observer.collective_hooks  # cheap enough to listen to all the time

    def prepare(self, model: nn.Module) -> None:
        """Call before `model` moves to the device."""

    def host_empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Host memory that `copy_async` can use without making the host wait."""
        return torch.empty(numel, dtype=dtype, device="cpu")

    def copy_async(self, target: Tensor, source: Tensor) -> Marker:
        """Copy between host and device on the copy stream, after the device work enqueued so far.

        Copies run in the order of these calls. The caller may drop either tensor at once.
        """
        target.copy_(source)
        return Marker()

    def after_copies(self) -> AbstractContextManager[object]:
        """A collective that starts inside waits for the copies so far, while compute does not."""
        return nullcontext()

    def check_host_access(self, tensors: Iterable[Tensor], write: bool) -> None:
        """Call before host code touches buffers of `copy_async`. Strict mode raises if one is in use."""

    def synchronize(self) -> None:
        """Hold the host back until every stream is empty."""

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        """Run autograd on this thread, so that nodes run in the reverse of their forward order."""
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward(retain_graph=retain_graph)

    def now_us(self) -> float:
        """The host's clock."""
        return time.perf_counter() * 1e6

    def stream_us(self) -> float:
        """When the compute work enqueued so far will have run, as far as is known without waiting."""
        return self.now_us()

    def origin_us(self) -> float:
        """The zero for a trace that begins now. On the modelled clock, all ranks have the same one."""
        return self.now_us()

    def idle_us(self) -> float:
        """When this rank's host and device will both have nothing left to do, on the modelled clock."""
        return 0.0

    def resume_at(self, time_us: float) -> None:
        """All ranks begin new work together at this modelled time, which is no earlier than `idle_us`."""

    def allocated_bytes(self) -> int | None:
        """Live device memory, or None where the device keeps no account."""
        return None

    def take_peak_bytes(self) -> int | None:
        """The most device memory that was live since the last call."""
        return None

    @contextmanager
    def host_work(self, name: str, nbytes: int) -> Iterator[None]:
        """Work on the host that streams `nbytes` through its memory, for the timeline."""
        start_us = self.now_us()
        yield
        if self.hooks and not observer.hidden:
            self.hooks.emit(Worked(name, "host", start_us, start_us, self.now_us()))

    @contextmanager
    def label(self, text: str) -> Iterator[None]:
        """Say what the collectives started inside are for."""
        previous, observer.label = observer.label, text
        try:
            yield
        finally:
            observer.label = previous

    @staticmethod
    @contextmanager
    def unobserved() -> Iterator[None]:
        """For a tracer's own reads: no events, modelled time, memory charge or strict-mode error."""
        previous, observer.hidden = observer.hidden, True
        try:
            yield
        finally:
            observer.hidden = previous

    def run_collective(self, call: Collective) -> Any:
        """Make a `torch.distributed` call. It is timed as the host sees it: from the call to its wait."""
        start_us = self.now_us()
        number = call.announce(start_us)
        if number is None:
            return call.start()

        def finished() -> None:
            self.hooks.emit(CollectiveTimed(number, start_us, self.now_us()))

        work = call.start()
        return finished() if work is None else WatchedWork(work, finished)
