"""What a rank holds and sends, worked out instead of measured. The tests hold these against the engine.

For P dense parameters in 16 bits on N ranks, with A accumulation steps, they are the ZeRO paper's:

    stage   bytes of model state   elements sent per step, times (N-1)/N
    0       16P                    2P
    1       4P + 12P/N             2P
    2       2P + 14P/N             (A+1)P
    3       16P/N                  3AP

Experts follow the same rules with P/ep parameters on N/ep ranks. Left out are activations, buckets in
flight, what stage 3 has gathered at the moment, and the padding of each tensor to a multiple of N.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from zmoe_lab.zero.stages import STAGES

PLACES = ("device", "host")
KINDS = ("parameters", "gradients", "optimizer")


@dataclass(frozen=True)
class Weights:
    """Parameters that are treated alike."""

    numel: float  # over the whole model, so with every rank's experts
    ep_size: int = 1
    itemsize: int = 2
    trained: bool = True
    persistent: bool = False  # small enough to stay unsharded at stage 3


@dataclass(frozen=True)
class Workload:
    ranks: int
    stage: int
    accumulation_steps: int = 1
    offload_optimizer: bool = False
    offload_param: bool = False
    moments: int = 2  # fp32 values that the optimizer keeps per element; Adam has two
    communication_itemsize: int | None = None  # where the config overrides these two types
    accumulation_itemsize: int | None = None


@dataclass(frozen=True)
class Traffic:
    """Per rank and optimizer step."""

    elements: float  # sent to other ranks, by ring collectives
    nbytes: float
    to_host_bytes: float
    to_device_bytes: float


class _Share:
    """One rank's part in some `Weights`."""

    def __init__(self, weights: Weights, workload: Workload) -> None:
        self.sharding = sharding = STAGES[workload.stage]
        self.dp_size = workload.ranks // weights.ep_size
        self.unsharded = weights.numel / weights.ep_size
        self.chunk = self.unsharded / self.dp_size if sharding.optimizer_state else self.unsharded
        self.persistent = weights.persistent or not sharding.parameters
        self.weights_place = "host" if workload.offload_param and not self.persistent else "device"
        self.master_place = "host" if workload.offload_optimizer else "device"
        self.reductions = workload.accumulation_steps if sharding.gradients else 1
        self.sent_itemsize = workload.communication_itemsize or weights.itemsize
        if sharding.gradients:  # a running sum is kept in fp32
            default = 4 if self.reductions > 1 else weights.itemsize
            self.sum_itemsize = workload.accumulation_itemsize or default
        else:
            self.sum_itemsize = self.sent_itemsize = workload.accumulation_itemsize or self.sent_itemsize


def state_bytes(model: Iterable[Weights], workload: Workload) -> dict[tuple[str, str], float]:
    """Bytes of model state on one rank, by place and kind, such as `["host", "optimizer"]`."""
    total = {(place, kind): 0.0 for place in PLACES for kind in KINDS}
    for weights in model:
        share = _Share(weights, workload)
        held = share.unsharded if share.persistent else share.chunk
        total[share.weights_place, "parameters"] += held * weights.itemsize
        if not weights.trained:
            continue
        if not share.sharding.gradients:
            total["device", "gradients"] += share.unsharded * share.sum_itemsize
        if share.sharding.gradients or workload.offload_optimizer:
            total[share.master_place, "gradients"] += share.chunk * share.sum_itemsize
        is_own_master = weights.itemsize == 4 and share.weights_place == share.master_place
        total[share.master_place, "optimizer"] += share.chunk * 4 * (workload.moments + (not is_own_master))
    return total


def traffic(model: Iterable[Weights], workload: Workload) -> Traffic:
    """What weights and gradients cost. For the tokens of MoE layers, see `token_elements`."""
    elements = nbytes = 0.0
    copied = dict.fromkeys(PLACES, 0.0)  # by destination
    for weights in model:
        share = _Share(weights, workload)
        # A reduce-scatter or an all-gather goes round the ring once. An all-reduce is one of each.
        sent = share.unsharded * (share.dp_size - 1) / share.dp_size
        gathers = int(weights.trained and share.sharding.optimizer_state)  # after the update
        if not share.persistent:
            gathers = 2 * workload.accumulation_steps  # in each forward and each backward
        reductions = weights.trained * (share.reductions if share.sharding.optimizer_state else 2)
        elements += sent * (gathers + reductions)
        nbytes += sent * (gathers * weights.itemsize + reductions * share.sent_itemsize)

        if share.weights_place == "host":
            copied["device"] += gathers * share.chunk * weights.itemsize
        if weights.trained and workload.offload_optimizer:  # the sum returns to the device for each addition
            copied["host"] += share.reductions * share.chunk * share.sum_itemsize
            copied["device"] += (share.reductions - 1) * share.chunk * share.sum_itemsize
        if weights.trained and share.weights_place != share.master_place:
            copied[share.weights_place] += share.chunk * weights.itemsize
    return Traffic(elements, nbytes, copied["host"], copied["device"])


def token_elements(slots: float, hidden_size: int, ep_size: int, accumulation_steps: int) -> float:
    """What one MoE layer sends per rank and step: its slots, out and back, in forward and in backward."""
    return 4 * accumulation_steps * slots * hidden_size * (ep_size - 1) / ep_size


Job = Workload  # its name in stored pickles of a `Plan`
