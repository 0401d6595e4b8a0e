"""Take the loss apart into the terms that it sums, and measure what each is multiplied by.

The top of autograd's graph is the loop's own arithmetic on single numbers, such as `(loss + 0.01 * aux) / 4`.
A mistake there changes the gradient before any parameter sees it, so only the graph can show it.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from zmoe_lab.device.observer import call_site, code_at
from zmoe_lab.tracing.assembly.chunk import StepRows
from zmoe_lab.tracing.probes.sampling import readable
from zmoe_lab.tracing.probes.wrapping import wrap

# Keys in a node's `metadata`.
LOSS_SCALE = "zmoe_lab.loss_scale"  # a GradScaler made this product, with this scale
_CONSTANT = "zmoe_lab.constant"  # this sum has an operand with no graph: its value, and the user's line

_MOST_NODES = 200
_SAME_VALUE = {"ToCopy", "Clone", "View", "UnsafeView", "Squeeze", "Unsqueeze", "Alias", "Neg", "_DDPSink"}
_REDUCTIONS = {1: "mean", 2: "sum"}  # as torch numbers them


def watch_additions(undo: list[Callable[[], object]]) -> None:
    """A detached term leaves nothing in the graph, so note it as it is added."""
    for name in ("__add__", "__radd__", "__iadd__", "__sub__", "__isub__"):
        wrap(Tensor, name, _around_addition, undo)


def _around_addition(add: Callable[[Tensor, Any], Any], first: Tensor, second: Any) -> Any:
    if torch.compiler.is_compiling() or type(first) is not Tensor or first.numel() != 1:
        return add(first, second)
    if first.requires_grad == getattr(second, "requires_grad", False):
        return add(first, second)
    constant = second if first.requires_grad else first
    if type(constant) is Tensor and constant.numel() == 1:
        constant = readable(constant).clone()
    elif not isinstance(constant, float):
        return add(first, second)
    result = add(first, second)
    if getattr(result, "grad_fn", None) is not None:
        result.grad_fn.metadata[_CONSTANT] = constant, call_site()
    return result


@dataclass
class _Factor:
    """A product with a constant, or a division by one. It is measured as the gradient passes through."""

    operation: str  # "Mul", "Div" or LOSS_SCALE
    summands: float = 0  # of the sum that it applies to directly, if it does
    gradients: list[Tensor] = field(default_factory=list)  # after and before

    def measure(self, edge: int, after: tuple[Tensor | None, ...], before: tuple[Tensor | None, ...]) -> None:
        self.gradients = [readable(one).clone() for one in (after[edge], before[0]) if one is not None]

    def value(self) -> float:
        if len(self.gradients) < 2:
            return math.nan
        after, before = map(float, self.gradients)
        return after / before if before else 0.0


@dataclass
class _Term:
    operation: str
    factors: tuple[_Factor, ...]
    reduction: str = ""
    tokens: Tensor | None = None
    constant: Tensor | float = math.nan
    site: str = ""


class LossTerms:
    """The terms of one loss. Make it before backward, and `write` it afterwards."""

    def __init__(self, loss: Tensor) -> None:
        self._terms: list[_Term] = []
        self._hooks: list[RemovableHandle] = []
        self._nodes = 0
        if loss.grad_fn is not None:
            self._visit((loss.grad_fn, loss.output_nr), ())

    def _visit(self, edge: tuple[Any, int], factors: tuple[_Factor, ...]) -> None:
        node, output = edge
        self._nodes += 1
        name = _operation(node)
        edges = node.next_functions
        live = [at for at, (child, _) in enumerate(edges) if child is not None]
        if self._nodes > _MOST_NODES:
            return
        if name in ("Add", "Sub"):
            if _CONSTANT in node.metadata:
                constant, site = node.metadata[_CONSTANT]
                self._terms.append(_Term("constant", factors, constant=constant, site=site))
            for at in live:
                self._visit(edges[at], factors)
        elif (name == "Mul" and len(live) == 1) or (name == "Div" and live == [0]):
            factor = _Factor(
                LOSS_SCALE if LOSS_SCALE in node.metadata else name, _summands(edges[live[0]][0])
            )
            self._hooks.append(node.register_hook(partial(factor.measure, live[0])))
            self._visit(edges[live[0]], (*factors, factor))
        elif output in live and (name in _SAME_VALUE or _reduces_one_number(node, name)):
            self._visit(edges[output], factors)
        else:
            self._terms.append(_Term(name, factors, _reduction(node), _counted_labels(node)))

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def write(self, rows: StepRows, micro: int, labels: int) -> None:
        """`labels` counts the model's input of that name. It stands in if no term counted its own."""
        if any(term.tokens is not None for term in self._terms):
            labels = -1
        for number, term in enumerate(self._terms if self._nodes <= _MOST_NODES else ()):
            own = [one for one in term.factors if one.operation != LOSS_SCALE]
            divisions = [one for one in own if one.operation == "Div" and one.value()]
            means = [one for one in divisions if 1 / one.value() <= 1.01 * one.summands]
            tokens = float(term.tokens) if term.tokens is not None else -1.0
            if number == 0 and term.tokens is None and term.reduction == "sum":
                tokens = labels
            rows.add(
                "loss_terms", micro=micro, term=number, operation=term.operation, reduction=term.reduction,
                factor=math.prod((one.value() for one in own), start=1.0),
                divisors=_spell(divisions), means=_spell(means), loss_scales=len(term.factors) - len(own),
                tokens=tokens, value=float(term.constant), site=term.site, code=code_at(term.site),
            )  # fmt: skip


def _spell(divisions: list[_Factor]) -> str:
    return ",".join(f"{1 / one.value():.6g}" for one in divisions)


def _operation(node: Any) -> str:
    return re.sub(r"Backward\d*$", "", node.name().rpartition(":")[2])


def _reduction(node: Any) -> str:
    name = _operation(node)
    return (
        name.lower() if name in ("Mean", "Sum") else _REDUCTIONS.get(getattr(node, "_saved_reduction", 0), "")
    )


def _summands(node: Any) -> float:
    """At most how many numbers this node adds up. A division by no more than that may take their mean."""
    if _reduction(node) == "sum":
        return math.inf
    count, waiting = 0, [node]
    while waiting and count + len(waiting) < _MOST_NODES:
        if _operation(one := waiting.pop()) == "Add":
            waiting += [child for child, _ in one.next_functions if child is not None]
        else:
            count += 1
    return count + len(waiting)


def _reduces_one_number(node: Any, name: str) -> bool:
    return name in ("Mean", "Sum") and math.prod(getattr(node, "_saved_self_sym_sizes", (2,))) == 1


def _counted_labels(node: Any) -> Tensor | None:
    """How many labels a cross-entropy did not ignore."""
    if not hasattr(node, "_raw_saved_total_weight"):
        return None
    try:
        # This fails if the tensor has hooks already, as under a checkpoint. Reading it would then run them.
        node._raw_saved_total_weight.register_hooks(Tensor.detach, lambda tensor: tensor)
    except RuntimeError:
        return None
    return readable(node._saved_total_weight).clone()
