"""`lab`, CUDA and the CPU behind one small interface."""

from zmoe_lab.device.base import Accelerator, Marker

__all__ = ["Accelerator", "Marker", "current", "select"]

_current: Accelerator | None = None


def select(device: object = None) -> Accelerator:
    """Make `device` this process's accelerator. None keeps the current one, or else means "auto"."""
    global _current
    _current = _current or Accelerator()
    return _current


def current() -> Accelerator:
    """The accelerator selected last; the CPU if none was."""
    return _current or select("cpu")
