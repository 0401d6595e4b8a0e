"""Free what a call left on its rank.

An engine is full of reference cycles, so it outlives its run until Python's collector comes by. Its memory
would then count in the next run on the same ranks.
"""

import gc
import sys
from types import ModuleType

from zmoe_lab.zero.model import owners


class GarbageCollector:
    def __init__(self) -> None:
        self._modules = len(sys.modules)

    def collect(self) -> None:
        gc.collect()
        # Looking through a large library such as transformers takes 0.1 s. Its objects stay for good, so
        # later collections may skip them. That is only safe while the user holds nothing to free later.
        if len(sys.modules) > self._modules and not owners and not _cells_hold_objects():
            self._modules = len(sys.modules)
            gc.freeze()


def _cells_hold_objects() -> bool:
    variables = vars(sys.modules["__main__"])
    values = (value for name, value in variables.items() if name != "__builtins__")
    return any(gc.is_tracked(value) and not isinstance(value, ModuleType) for value in values)
