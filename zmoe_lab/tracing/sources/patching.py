"""Watch another library's methods without changing what they do."""

from collections.abc import Callable
from typing import Any

from zmoe_lab.tables.data import RunInfo
from zmoe_lab.tracing.probes.wrapping import wrap

Observer = Callable[..., object]


class Patches:
    """Installs observers on methods. One that fails, as on an unknown release, is switched off for good."""

    def __init__(self, info: RunInfo, undo: list[Callable[[], object]], library: str) -> None:
        self._info, self._undo, self._library = info, undo, library
        self._broken: set[str] = set()

    def lack(self, table: str, why: str) -> None:
        """Note in the trace why `table` could not be filled."""
        self._info.lacks.setdefault(table, f"The tracer cannot follow this part of {self._library}: {why}.")

    def guarded(self, table: str, observer: Observer) -> Callable[..., None]:
        """`observer`, which fills `table`, wrapped so that its errors never reach the training loop."""

        def run(*args: Any, **kwargs: Any) -> None:
            if table not in self._broken:
                try:
                    observer(*args, **kwargs)
                except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
                    self._broken.add(table)
                    ours = type(error) is LookupError  # raised by this package, with a readable message
                    self.lack(table, str(error) if ours else f"{type(error).__name__}: {error}")

        return run

    def wrap(self, target: Any, name: str, around: Callable[..., Any]) -> bool:
        return wrap(target, name, around, self._undo)

    def before(self, target: Any, name: str, table: str, observer: Observer) -> bool:
        """Give the method's arguments to `observer` first, which fills `table`."""
        observe = self.guarded(table, observer)

        def around(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            observe(*args, **kwargs)
            return method(*args, **kwargs)

        return self.wrap(target, name, around)
