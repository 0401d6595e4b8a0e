"""What every answer must do besides computing the right value. This runs on a rank, around each call."""

import inspect
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from zmoe_lab import device, events
from zmoe_lab.course.verdict import Mistake
from zmoe_lab.device.collectives import tensors_in

Answer = Callable[..., Any]


@dataclass(frozen=True)
class Contract:
    in_place: tuple[int, ...] = ()  # the arguments that it may change
    on_device: bool = True  # the tensors that it returns, if it is given any
    no_wait: str = ""  # if the host must not wait, advice for an answer that makes it

    def call(self, answer: Answer, limits: Mapping[str, float], *arguments: object) -> Any:
        kept = {
            place: (argument, argument.detach().clone())
            for place, argument in enumerate(arguments)
            if isinstance(argument, Tensor) and not isinstance(argument, nn.Parameter)
        }
        with listening() as heard, in_time(limits):
            result = answer(*arguments)
        if self.no_wait:
            _refuse_waits(heard, self.no_wait)
        # In strict mode, each of these reads raises if the answer has left a collective or a copy unfinished.
        for place, (argument, before) in kept.items():
            if not torch.allclose(argument, before, 0, 0, equal_nan=True) and place not in self.in_place:
                raise Mistake(
                    f"The caller's {_name_of(answer, place)} has changed, and it must stay as it was. "
                    "Collectives, `+=` and methods that end in `_` work in place: clone first."
                )
        for tensor in tensors_in(result):
            if self.on_device and tensor.is_cpu and any(isinstance(one, Tensor) for one in arguments):
                raise Mistake("The result is on the host. It must be on the device of your input.")
            tensor.clone()
        return result


@contextmanager
def listening() -> Iterator[list[events.Event]]:
    """The device's events inside this context."""
    heard: list[events.Event] = []
    stop = device.current().hooks.subscribe(heard.append)
    try:
        yield heard
    finally:
        stop()


@contextmanager
def in_time(limits: Mapping[str, float]) -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise Mistake("Your function did not finish in time. Look for a loop that never ends.")

    signal.signal(signal.SIGPROF, give_up)
    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_PROF, limits["processor"])
    signal.setitimer(signal.ITIMER_REAL, limits["clock"])
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)


def _refuse_waits(heard: list[events.Event], advice: str) -> None:
    if waits := [event for event in heard if isinstance(event, events.HostWaited)]:
        line = f" at `{waits[0].code}`" if waits[0].code else ""
        times = "once" if len(waits) == 1 else f"{len(waits)} times"
        raise Mistake(f"The host waited {times}, first for `{waits[0].op}`{line}. {advice}")
    if any(isinstance(event, events.Transferred) and event.direction == "to_host" for event in heard):
        raise Mistake(
            f"A copy to the host is of use only after a wait, and without one it is a race. {advice}"
        )


def _name_of(answer: Answer, place: int) -> str:
    with suppress(ValueError, TypeError, IndexError):
        return f"`{list(inspect.signature(answer).parameters)[place]}`"
    return f"argument {place + 1}"
