"""Adapt a library once the script has imported it. Importing it ourselves would cost seconds, or fail."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class AfterImport:
    """A finder for `sys.meta_path`. `adapters` has a function for each module's name."""

    def __init__(self, adapters: dict[str, Callable[[ModuleType], None]]) -> None:
        self._adapters = adapters

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name, adapt in self._adapters.items():
            if name in sys.modules:
                adapt(sys.modules[name])

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in self._adapters else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                self._adapters[name](module)

            spec.loader.exec_module = execute_and_adapt
        return spec
