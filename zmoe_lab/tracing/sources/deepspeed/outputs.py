"""What DeepSpeed multiplies the gradient by inside the graph, in its hooks on the model's outputs."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from torch import Tensor

Hook = Callable[[Tensor], Tensor | None]
# Is given the output, if it is still alive, and its gradient before and after the hook.
Listener = Callable[[Tensor | None, Tensor, Tensor], None]


def watch_outputs(outputs: object, listener: Listener) -> None:
    """Some releases divide by the accumulation steps there, which the gradient at the loss does not show."""
    for output in _tensors(outputs):
        hooks = output._backward_hooks
        if output.is_leaf or not hooks:
            continue
        for key, hook in list(hooks.items()):
            if (getattr(hook, "__module__", None) or "").startswith("deepspeed."):
                hooks[key] = partial(_measure, hook, weakref.ref(output), listener)


def _measure(
    hook: Hook, output: Callable[[], Tensor | None], listener: Listener, gradient: Tensor
) -> Tensor | None:
    result = hook(gradient)
    if result is not None and result is not gradient:
        listener(output(), gradient, result)
    return result


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
