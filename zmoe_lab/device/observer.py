"""Who is listening in this process, and which source line an event belongs to."""

import linecache
import os
import sys
from functools import cache
from types import FrameType

import torch

from zmoe_lab.events import Hooks


class Observer:
    """Shared by all accelerators, so that a subscription outlives a change of device."""

    def __init__(self) -> None:
        self.hooks = Hooks()
        self.collective_hooks = Hooks()  # `CollectiveStarted` alone, hidden ones too: for hang reports
        self.label = ""  # what the collectives being started are for
        self.hidden = False  # a tracer is doing its own reads


observer = Observer()

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_PLUMBING = (
    os.path.join(os.path.dirname(torch.__file__), ""),
    os.path.join(_PACKAGE, "device", ""),
    os.path.join(_PACKAGE, "comm", ""),
)


@cache
def _is_plumbing(path: str) -> bool:
    return path.startswith(_PLUMBING) or os.path.join("deepspeed", "comm", "") in path


def call_site() -> str:
    """`path:line` of the nearest caller that does more than pass the call on."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not _is_plumbing(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def code_at(site: str) -> str:
    """The text of that line. Notebook cells are in `linecache` too."""
    path, _, line = site.rpartition(":")
    return linecache.getline(path, int(line)).strip() if line.isdigit() else ""
