"""What the engine and the device say as they work. They know no listener.

Tensors in an event are live and may be on the device: copy what you keep, and remember that reading
one makes the host wait.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor, nn

Kind = Literal["dense", "expert"]
Phase = Literal["forward", "backward", "step"]
CONTROL_GROUP = "control"  # the purpose of the process group that carries only the hosts' bookkeeping
LATE_CHECK = "checked after backward"  # the label of a message of that group for which no host stops


class Event:
    """The base of every event."""

    __slots__ = ()


class Hooks(list[Callable[[Event], object]]):
    """A list of listeners. A sender tests it first, so that no event is built while nobody listens."""

    # Two senders' lists are never the same one, even while both are empty.
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__  # type: ignore[assignment]

    def subscribe(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Call `callback` with every event from now on. Returns the function that ends this."""
        listener = partial(callback)  # an object of its own, so that one callback can subscribe twice

        def unsubscribe() -> None:
            self[:] = [other for other in self if other is not listener]

        self.append(listener)
        return unsubscribe

    def emit(self, event: Event) -> None:
        for listener in tuple(self):  # a copy, because a listener may unsubscribe
            listener(event)


# From the engine


@dataclass(frozen=True, slots=True)
class PhaseStarted(Event):
    phase: Phase  # "step" happens only at the end of an accumulation window
    step: int  # windows finished so far, skipped ones included
    micro: int  # the micro-batch within the window
    loss: Tensor | None = None  # for "backward": the loss as the user gave it
    averaged: bool = True  # for "backward": False if the user asked for micro-batches to be summed
    inputs: object = None  # for "forward": the model's arguments


@dataclass(frozen=True, slots=True)
class PhaseEnded(Event):
    phase: Phase
    step: int
    micro: int


@dataclass(frozen=True, slots=True)
class BucketFilled(Event):
    """One parameter's gradient entered its bucket."""

    bucket: int
    kind: Kind
    parameter: str
    numel: int


@dataclass(frozen=True, slots=True)
class BucketFlushed(Event):
    """A bucket is leaving. The collective that follows has the label `bucket <number>`."""

    bucket: int
    kind: Kind
    reason: str  # "full", "last bucket", "end of backward", "late gradient" or "full on other ranks"
    parameters: tuple[str, ...]
    numel: int
    capacity: int  # the configured bucket size, in elements
    nbytes: int
    op: str  # "all_reduce" or "reduce_scatter"
    group_ranks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class ParameterGathered(Event):
    parameter: str
    numel: int
    prefetch: bool


@dataclass(frozen=True, slots=True)
class ParameterReleased(Event):
    parameter: str
    numel: int


@dataclass(frozen=True, slots=True)
class GradientEdited(Event):
    """The user replaced a reduced gradient, so it need not match what autograd produced."""

    parameter: str


@dataclass(frozen=True, slots=True)
class WeightsEdited(Event):
    """Something other than the optimizer set this parameter or its optimizer state."""

    parameter: str


@dataclass(frozen=True, slots=True)
class NormComputed(Event):
    """The engine has its global norm. The gradients are reduced and not yet clipped."""

    norm: float  # with the loss scale taken out
    limit: float  # 0 when clipping is off
    clip_factor: float
    loss_scale: float


@dataclass(frozen=True, slots=True)
class WeightsUpdated(Event):
    """The optimizer stepped and the working copies are fresh. The scheduler has not stepped yet."""


@dataclass(frozen=True, slots=True)
class StepSkipped(Event):
    """The gradient was not finite, so all ranks left the weights alone."""

    loss_scale: float
    next_loss_scale: float


@dataclass(frozen=True, slots=True)
class Routed(Event):
    """An MoE layer's gate chose. Not sent again when activation checkpointing repeats the layer."""

    layer: str
    tokens: int
    k: int
    capacity: int | None  # None for dropless routing
    routed: Tensor  # [experts] choices that named each expert
    kept: Tensor  # [experts] those that got a slot
    expert_ranks: tuple[int, ...]  # the rank that serves each expert to this rank
    token_bytes: int
    training: bool
    bias: Tensor | None = None  # [experts] what the router adds to the scores when it chooses


@dataclass(frozen=True, slots=True)
class DispatchStarted(Event):
    """An MoE layer hands its tokens to the dispatcher, also when activation checkpointing repeats it."""

    layer: str
    tokens: Tensor  # [tokens, hidden], in the autograd graph
    choices: Tensor  # [tokens, k] the experts that the router chose
    weights: Tensor  # [tokens, k]
    kept: Tensor  # [tokens, k] False for padding and for dropped choices
    capacity: int | None  # an expert takes only this many of its kept choices, in the tokens' order
    experts: dict[int, nn.Module]  # this rank's, by their index in the whole layer; empty if they are stacked
    expert_ranks: tuple[int, ...]  # the rank that serves each expert to this rank
    router_input: Tensor | None = None  # the view of `tokens` that the router took, if it took one


@dataclass(frozen=True, slots=True)
class ExpertsRan(Event):
    """What this rank's stacked experts got and returned. They have no modules of their own to hook."""

    layer: str
    first: int  # the index of the first of them in the whole layer
    inputs: list[Tensor]  # for each of them [tokens, hidden], in the autograd graph
    results: list[Tensor]


@dataclass(frozen=True, slots=True)
class DispatchEnded(Event):
    """The experts' results are back, and summed for each token."""

    layer: str
    output: Tensor


@dataclass(frozen=True, slots=True)
class Pruned(Event):
    """One layer's mask changed."""

    parameter: str
    numel: int
    zeros: int  # over the whole parameter, not this rank's shard
    threshold: float


# From the device. Times are microseconds on `Accelerator.now_us`'s clock.


@dataclass(frozen=True, slots=True)
class HostWaited(Event):
    op: str  # "item", "copy to host", "nonzero", "synchronize", ...
    stream: str  # what it waited for: "compute", "comm", "copy" or "all"
    start_us: float
    duration_us: float
    site: str  # "path:line" of the line that waited; in backward, of the operator's forward call
    code: str  # that line's text


@dataclass(frozen=True, slots=True)
class Transferred(Event):
    direction: Literal["to_host", "to_device"]
    nbytes: int
    blocking: bool
    stream: str
    issue_us: float
    start_us: float
    end_us: float
    site: str


@dataclass(frozen=True, slots=True)
class Worked(Event):
    """A stretch of work on one lane: a kernel, or the host's own work such as a CPUAdam step."""

    name: str
    stream: str  # "compute", "host", or on virtual CUDA a side stream such as "stream 1"
    issue_us: float
    start_us: float
    end_us: float


@dataclass(frozen=True, slots=True)
class CollectiveStarted(Event):
    """Any `torch.distributed` call in this process, whoever made it. Sent before it can block."""

    id: int  # counts this process's collectives
    op: str  # "all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", ...
    group: str  # what the group is for, such as "dense buckets" or CONTROL_GROUP
    group_ranks: tuple[int, ...]
    label: str  # from `Accelerator.label`, or ""
    numel: int  # of the whole tensor: a reduce-scatter's input, an all-gather's output
    nbytes: int
    dtype: str
    device: str
    issue_us: float
    site: str
    backend: str = ""  # the group's, by device, such as "cpu:gloo,cuda:nccl"
    module: str = ""  # the innermost module that the rank is in


@dataclass(frozen=True, slots=True)
class CollectiveTimed(Event):
    """When a collective ran. It is reported when the program waits for it."""

    id: int
    start_us: float
    end_us: float
