"""What the lessons import: predictions, diagrams, the engine's own source, and the exercises' checks."""

from importlib import import_module
from typing import Any

# They load on first use, so that ranks do without the views, and `zmoe-lab progress` without torch.
_HOMES = {"check": "checking", "predict": "predictions", "say": "prose", "source": "excerpts"}

__all__ = ["check", "diagrams", "predict", "say", "source"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
