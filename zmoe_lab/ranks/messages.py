"""What the parent and a rank say to each other."""

import linecache
import os
import sys
from dataclasses import dataclass, field
from typing import Literal

PULSE_SECONDS = 0.1
Frame = tuple[str, int, str]  # file, line, function
Waiting = Literal["", "collective", "device", "backward"]  # what a rank may be blocked in; see `blocking`


def _import_path() -> list[str]:
    return [str(entry) for entry in sys.path]


def _cell_sources() -> dict[str, list[str]]:
    """Source that exists only in this process's memory, as a notebook's cells do."""
    entries = list(linecache.cache.items())
    return {name: entry[2] for name, entry in entries if len(entry) == 4 and entry[1] is None}


@dataclass(frozen=True)
class Surroundings:
    """The parent's directory, path and so on, now. A fork inherits only those of the first launch."""

    cwd: str = field(default_factory=os.getcwd)
    path: list[str] = field(default_factory=_import_path)
    argv: list[str] = field(default_factory=lambda: list(sys.argv))
    sources: dict[str, list[str]] = field(default_factory=_cell_sources)

    def adopt(self) -> None:
        os.chdir(self.cwd)
        sys.path[:] = self.path
        sys.argv[:] = self.argv
        for name, lines in self.sources.items():
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)


# To a rank


@dataclass(frozen=True)
class Join:
    """Become a rank. The environment says which, as under torchrun."""

    environment: dict[str, str]
    device: bytes
    threads: int
    timeout: float | None
    surroundings: Surroundings
    for_script: bool  # the script joins the process group itself, if it wants one


@dataclass(frozen=True)
class Call:
    payload: bytes  # the function and its arguments
    surroundings: Surroundings
    ends_trace: bool  # false for a cell, whose recording may go on in the next
    resume_us: float  # on the modelled clock, when the slowest rank was done with the last call


# From a rank


@dataclass(frozen=True)
class Returned:
    payload: bytes
    idle_us: float  # on the modelled clock, when the rank has nothing left to do


@dataclass(frozen=True)
class Raised:
    kind: str  # the exception's class
    text: str
    traceback: str
    time: float  # on the monotonic clock, which the processes of a machine share
    exception: bytes | None  # None if it cannot be pickled
    idle_us: float
    earlier: str = ""  # a sentence on the error that was being handled, if there was one


@dataclass(frozen=True)
class Traced:
    chunk: object


@dataclass(frozen=True)
class Warned:
    text: str


@dataclass(frozen=True)
class HandedOver:
    """A rank that is about to be stopped has sent the rest of its trace."""


@dataclass(frozen=True)
class Pulse:
    """Where a busy rank is, a few times a second."""

    stack: tuple[Frame, ...]
    waiting: Waiting
    collectives: int
    time: float
    cpu_time: float
