"""What a rank holds and sends, worked out instead of measured. The tests hold these against the engine.

For P dense parameters in 16 bits on N ranks, with A accumulation steps, they are the ZeRO paper's:

    stage   bytes of model state   elements sent per step, times (N-1)/N
    0       16P                    2P
    1       4P + 12P/N             2P
    2       2P + 14P/N             (A+1)P
    3       16P/N                  3AP

Experts follow the same rules with P/ep parameters and N/ep holders. Left out are activations, buckets in
flight, what stage 3 has gathered at the moment, and the padding of each tensor to a multiple of N.
"""

from collections.abc import Iterable
from dataclasses import dataclass

PLACES = ("device", "host")
KINDS = ("parameters", "gradients", "optimizer")


@dataclass(frozen=True)
class Weights:
    """Parameters that are treated alike."""

    numel: float  # over the whole model, so with every rank's experts
    ep_size: int = 1
    itemsize: int = 2
    trained: bool = True
    persistent: bool = False  # small enough to stay whole at stage 3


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
        self.holders = workload.ranks // weights.ep_size
        self.whole = weights.numel / weights.ep_size
        self.chunk = self.whole / self.holders if workload.stage else self.whole
        self.transient = workload.stage == 3 and not weights.persistent
        self.piece_place = "host" if self.transient and workload.offload_param else "device"
        self.master_place = "host" if workload.offload_optimizer else "device"
        # From stage 2 on there is no whole gradient to add into, so each micro-batch is reduced.
        self.reductions = workload.accumulation_steps if workload.stage >= 2 else 1
        if workload.stage < 2:
            sent = workload.accumulation_itemsize or workload.communication_itemsize or weights.itemsize
            self.sum_itemsize = self.sent_itemsize = sent
        else:  # a running sum is kept in fp32
            self.sum_itemsize = workload.accumulation_itemsize or (
                4 if self.reductions > 1 else weights.itemsize
            )
            self.sent_itemsize = workload.communication_itemsize or weights.itemsize


def state_bytes(model: Iterable[Weights], workload: Workload) -> dict[tuple[str, str], float]:
    """Bytes of model state on one rank, by place and kind, such as `["host", "optimizer"]`."""
    total = {(place, kind): 0.0 for place in PLACES for kind in KINDS}
    for weights in model:
        share = _Share(weights, workload)
        held = share.chunk if share.transient else share.whole
        total[share.piece_place, "parameters"] += held * weights.itemsize
        if not weights.trained:
            continue
        if workload.stage < 2:
            total["device", "gradients"] += share.whole * share.sum_itemsize
        if workload.stage >= 2 or workload.offload_optimizer:
            total[share.master_place, "gradients"] += share.chunk * share.sum_itemsize
        is_own_master = weights.itemsize == 4 and share.piece_place == share.master_place
        total[share.master_place, "optimizer"] += share.chunk * 4 * (workload.moments + (not is_own_master))
    return total


def traffic(model: Iterable[Weights], workload: Workload) -> Traffic:
    """What weights and gradients cost. For the tokens of MoE layers, see `token_elements`."""
    elements = nbytes = 0.0
    copied = dict.fromkeys(PLACES, 0.0)  # by destination
    for weights in model:
        share = _Share(weights, workload)
        # A reduce-scatter or an all-gather goes round the ring once. An all-reduce is one of each.
        lap = share.whole * (share.holders - 1) / share.holders
        gathers = (
            2 * workload.accumulation_steps
            if share.transient
            else int(weights.trained and workload.stage > 0)
        )
        reductions = weights.trained * (share.reductions if workload.stage else 2)
        elements += lap * (gathers + reductions)
        nbytes += lap * (gathers * weights.itemsize + reductions * share.sent_itemsize)

        if share.piece_place == "host":
            copied["device"] += gathers * share.chunk * weights.itemsize
        if (
            weights.trained and workload.offload_optimizer
        ):  # the sum so far visits the device for each addition
            copied["host"] += share.reductions * share.chunk * share.sum_itemsize
            copied["device"] += (share.reductions - 1) * share.chunk * share.sum_itemsize
        if weights.trained and share.piece_place != share.master_place:
            copied[share.piece_place] += share.chunk * weights.itemsize
    return Traffic(elements, nbytes, copied["host"], copied["device"])


def token_elements(slots: float, hidden_size: int, ep_size: int, accumulation_steps: int) -> float:
    """What one MoE layer sends per rank and step: its slots, out and back, in forward and in backward."""
    return 4 * accumulation_steps * slots * hidden_size * (ep_size - 1) / ep_size
