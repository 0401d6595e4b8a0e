"""Keep stored pickles loading, such as that of `torch.save(model)`. They name things by their old modules."""

import sys
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "zmoe_lab.device.lab.flights": "zmoe_lab.device.lab.races",
    "zmoe_lab.tracing.builder": "zmoe_lab.tracing.assembly.builder",
    "zmoe_lab.tracing.chunk": "zmoe_lab.tracing.assembly.chunk",
    "zmoe_lab.zero.buckets": "zmoe_lab.zero.core.buckets",
    "zmoe_lab.zero.loading": "zmoe_lab.zero.access.loading",
    "zmoe_lab.zero.norm": "zmoe_lab.zero.core.norm",
    "zmoe_lab.zero.reducer": "zmoe_lab.zero.core.reducer",
}


class MovedModules(Loader):
    """On `sys.meta_path`, it answers the import of an old name with the module at its new place."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_MOVED[module.__name__])
