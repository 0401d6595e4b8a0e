"""Stand in for a function while a recording runs, and put it back afterwards."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(target: Any, name: str, around: Callable[..., Any], undo: list[Callable[[], object]]) -> bool:
    """Call `around(method, *args, **kwargs)` in place of a function of an object, a class or a module.

    Adds to `undo` what restores it. Returns False if there is no such function.
    """
    method = getattr(target, name, None)
    if not callable(method):
        return False
    active, shadowed = True, name in vars(target)
    # An object's own `__setattr__` may pass the value on to an object that it wraps.
    assign = functools.partial(setattr, target) if isinstance(target, type) else vars(target).__setitem__
    delete = functools.partial(delattr, target) if isinstance(target, type) else vars(target).pop

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs) if active else method(*args, **kwargs)

    def restore() -> None:
        nonlocal active
        active = False
        # If someone has wrapped it since, it stays and only passes calls on.
        if vars(target).get(name) is wrapper:
            assign(name, method) if shadowed else delete(name)

    assign(name, wrapper)
    undo.append(restore)
    return True
