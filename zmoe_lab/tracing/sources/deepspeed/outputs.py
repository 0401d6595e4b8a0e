"""What DeepSpeed multiplies the gradient by inside the graph, in its hooks on the model's outputs.

Some releases divide by the accumulation steps there, which the gradient at the loss does not show. A part of
the loss that does not come from those outputs is then not divided at all.
"""

import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from zmoe_lab.tracing.probes.autograd import AutogradProbe
from zmoe_lab.tracing.probes.sampling import TracedShard

Hook = Callable[[Tensor], Tensor | None]
Edge = tuple[Any, int]  # a node of autograd's graph, and which of its outputs
_HOOKED = "zmoe_lab.hooked"  # in a node's `metadata`: those of its outputs that DeepSpeed has hooked


class ScaledOutputs:
    def __init__(self, probe: AutogradProbe, shards: list[TracedShard]) -> None:
        self._probe = probe
        self._names = {id(shard.param): shard.name for shard in shards}
        self._may_scale = True  # until a backward pass shows that this release does not

    def watch(self, outputs: object) -> None:
        for output in _tensors(outputs):
            if output.grad_fn is None or not (hooks := output._backward_hooks):
                continue
            for key, hook in list(hooks.items()):
                if (getattr(hook, "__module__", None) or "").startswith("deepspeed."):
                    hooks[key] = partial(self._measure, hook, weakref.ref(output))
                    node: Any = output.grad_fn
                    node.metadata.setdefault(_HOOKED, set()).add(output.output_nr)

    def _measure(self, hook: Hook, output: Callable[[], Tensor | None], gradient: Tensor) -> Tensor | None:
        result = hook(gradient)
        if result is not None and result is not gradient:
            self._may_scale = True
            self._probe.add_factor(output(), gradient, result)
        return result

    @contextmanager
    def watching_bypasses(self, loss: Tensor) -> Iterator[None]:
        """Around backward: find the parameters that get a gradient along a path with no hooked output."""
        hooks, flows, names = [], [], []

        def measure(at: int, gradients: tuple[Tensor | None, ...], _: object) -> None:
            if (gradient := gradients[at]) is not None:
                flows.append(gradient.any())

        if self._may_scale and getattr(loss, "grad_fn", None) is not None:
            outside, outputs = _reachable([(loss.grad_fn, loss.output_nr)], stop_at_hooks=True)
            leaves = [id(node.variable) for node in outside if hasattr(node, "variable")]
            names = [self._names[leaf] for leaf in leaves if leaf in self._names]
            # Such a path may carry only zeros, as that of `0 * weight.sum()` does. So measure its gradient
            # where it ends or joins the others.
            inside = _reachable(outputs, stop_at_hooks=False)[0] if names else {}
            for node in outside.keys() - inside.keys() if names else ():
                for at, edge in enumerate(node.next_functions):
                    if _ends_bypass(edge, inside):
                        hooks.append(node.register_hook(partial(measure, at)))
        self._may_scale = False
        self._probe.current.bypassed = lambda: names if any(map(bool, flows)) else []
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()


def _is_hooked(edge: Edge) -> bool:
    return edge[1] in edge[0].metadata.get(_HOOKED, ())


def _ends_bypass(edge: Edge, inside: Container[Any]) -> bool:
    node = edge[0]
    return node is not None and not _is_hooked(edge) and (node in inside or hasattr(node, "variable"))


def _reachable(edges: Iterable[Edge], stop_at_hooks: bool) -> tuple[dict[Any, None], list[Edge]]:
    """The nodes that these edges lead to, and the hooked outputs at which the walk stopped."""
    nodes: dict[Any, None] = {}
    stops, waiting = [], list(edges)
    while waiting:
        edge = waiting.pop()
        if edge[0] is not None and stop_at_hooks and _is_hooked(edge):
            stops.append(edge)
        elif edge[0] is not None and edge[0] not in nodes:
            nodes[edge[0]] = None
            waiting += edge[0].next_functions
    return nodes, stops


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
