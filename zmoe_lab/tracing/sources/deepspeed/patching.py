"""Watch another library's methods without changing what they do."""

import functools
from collections.abc import Callable
from typing import Any

from zmoe_lab.tables.data import RunInfo

Observer = Callable[..., object]


class Patches:
    """Installs observers on methods. One that fails, as on an unknown release, is switched off for good."""

    def __init__(self, info: RunInfo, undo: list[Callable[[], object]]) -> None:
        self._info, self._undo = info, undo
        self._broken: set[str] = set()

    def lack(self, table: str, why: str) -> None:
        """Note in the trace why `table` could not be filled."""
        version = self._info.source_version
        self._info.lacks.setdefault(
            table, f"The tracer cannot follow this part of DeepSpeed {version}: {why}."
        )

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
        """Call `around(method, *args, **kwargs)` in place of the method. False if there is none."""
        method = getattr(target, name, None)
        if not callable(method):
            return False
        own, active = vars(target), True
        shadowed = name in own

        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(method, *args, **kwargs) if active else method(*args, **kwargs)

        def restore() -> None:
            nonlocal active
            active = False
            if own.get(name) is wrapper:  # if someone has wrapped it since, it stays and only passes calls on
                own.update({name: method}) if shadowed else own.pop(name)

        own[name] = wrapper
        self._undo.append(restore)
        return True

    def before(self, target: Any, name: str, table: str, observer: Observer) -> bool:
        """Give the method's arguments to `observer` first, which fills `table`."""
        observe = self.guarded(table, observer)

        def around(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            observe(*args, **kwargs)
            return method(*args, **kwargs)

        return self.wrap(target, name, around)
