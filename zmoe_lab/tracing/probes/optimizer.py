"""Measure the optimizer's step: the gradient that it gets, and what its state and the weights then do.

"Working" weights are those that the forward pass uses, and "master" weights those that the optimizer updates.
"""

from collections import defaultdict
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zmoe_lab.optim import CPUAdam, squared_norm
from zmoe_lab.optim.kernels import FLOATS
from zmoe_lab.tables.rounding import FLOAT32
from zmoe_lab.tracing.assembly.chunk import StepRows
from zmoe_lab.tracing.probes.sampling import (
    ROWS_PER_STEP,
    Positions,
    SampledValues,
    TracedShard,
    Watchlist,
    readable,
)

# Other packages' Adams, by package and class name, so that DeepSpeed need not be imported.
_OTHER_ADAMS = {("torch", "Adam"), ("deepspeed", "DeepSpeedCPUAdam"), ("deepspeed", "FusedAdam")}
_OTHER_ADAMS |= {("torch", "AdamW")}  # in torch 2.6 it is no kind of Adam, and no setting names its decay
# Each reading, and its value where there was nothing to read. Moments that do not exist yet are zero.
_COLUMNS = dict.fromkeys(("reduced", "handed", "master_before", "master_after", "m_after", "v_after"), np.nan)
_COLUMNS |= {"m_before": 0.0, "v_before": 0.0}
_UNPLANNED = {"schedule": "", "stride": -1, "detached": False}


def _ancestors(optimizer: torch.optim.Optimizer) -> set[tuple[str, str]]:
    return {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(optimizer).__mro__}


def _later(value: object) -> float | Tensor:
    """A number as it is now. One on a GPU stays there until the step is over, since reading it is a wait."""
    if isinstance(value, Tensor) and not (value := readable(value)).is_cpu:
        return value.reshape(()).clone()
    return float(value) if isinstance(value, int | float | np.number | Tensor) else np.nan


def _numbers(values: list[float | Tensor]) -> list[float]:
    """What `_later` kept, with one wait for each device."""
    on_device = defaultdict(list)
    for value in values:
        if isinstance(value, Tensor):
            on_device[value.device].append(value)
    read = {device: iter(torch.stack(some).tolist()) for device, some in on_device.items()}
    return [next(read[one.device]) if isinstance(one, Tensor) else one for one in values]


def _counted_on(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> Tensor | None:
    """DeepSpeed's FusedAdam counts a whole group's steps on the last of its tensors that has a gradient."""
    if ("deepspeed", "FusedAdam") not in _ancestors(optimizer):
        return None
    last_first = group["params"][::-1]
    return next((one for one in last_first if one.grad is not None), next(iter(last_first), None))


def describe_group(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """The rule that the optimizer claims to follow for this group, as a `hyperparameters` row."""
    rule, ancestors = "other", _ancestors(optimizer)
    is_adam = isinstance(optimizer, CPUAdam) or ancestors & _OTHER_ADAMS
    if is_adam and not group.get("amsgrad") and not group.get("maximize"):
        names = ("decoupled_weight_decay", "adamw_mode", "adam_w_mode")
        decoupled = next((group[name] for name in names if name in group), None)
        if decoupled is None:
            decoupled = ("torch", "AdamW") in ancestors or any(getattr(optimizer, x, False) for x in names)
        rule = "adamw" if decoupled else "adam"
    beta1, beta2 = group["betas"] if rule != "other" else (np.nan, np.nan)
    numbers = {name: group.get(name) for name in ("lr", "eps", "weight_decay")}
    numbers |= {"beta1": beta1, "beta2": beta2}
    return {
        "rule": rule, "bias_correction": bool(group.get("bias_correction", True)),
        **{name: _later(value) for name, value in numbers.items()},
    }  # fmt: skip


def _squared(tensors: list[Tensor]) -> float | Tensor:
    dense = [one.coalesce().values() if one.is_sparse else one for one in tensors]
    if dense[0].is_cuda:  # the sum stays on the GPU, so that the host does not wait in mid-step
        norms = [torch.linalg.vector_norm(one, dtype=torch.float32) for one in dense]
        return torch.stack(norms).double().square().sum()
    dense = [one.cpu().contiguous() for one in dense]
    rest = sum(float(torch.linalg.vector_norm(one)) ** 2 for one in dense if one.dtype not in FLOATS)
    return squared_norm([one for one in dense if one.dtype in FLOATS]) + rest


class OptimizerProbe:
    """Call the `read_` methods as one step goes by, any number of times each, and then `finish`."""

    def __init__(self, watchlist: Watchlist, fresh: bool, trusts_counter: bool = False) -> None:
        self._watchlist = watchlist
        self._trusts_counter = trusts_counter
        self._fresh = fresh  # the engine has made no update yet, whatever its optimizer's counter says
        self._counts = np.zeros(len(watchlist), dtype=np.int64)  # updates so far, for each element
        self._last_v = np.zeros(len(watchlist))  # Adam's second moment after the last of them
        self._begin()

    def _begin(self) -> None:
        self._readings: dict[str, SampledValues] = defaultdict(SampledValues)
        self._squares: list[tuple[str, int, float | Tensor]] = []  # kind, copies, sum of squares
        self._groups: list[dict[str, Any]] = []
        self._group_of = np.full(len(self._watchlist), -1)  # each element's place in `_groups`, or -1
        self._counters: list[tuple[Positions, float | Tensor]] = []  # the optimizer's own step counts
        self._stepping: list[tuple[torch.optim.Optimizer, Tensor, Positions]] = []
        self._device = ""
        self.planned: dict[int, dict[str, Any]] = {}  # more columns for each group, by its `id`
        # The gradient as backward left it, if the loop then changed it.
        self.accumulated: np.ndarray | float = np.nan
        self._handed_unscale = 1.0

    def forget_reduced(self) -> None:
        """The gradient has changed since `read_reduced`, so it will be read again."""
        self._readings.pop("reduced", None)
        self._squares = []

    def reduced_values(self) -> np.ndarray:
        """What `read_reduced` found at each sample, with any loss scale still in it."""
        return self._readings["reduced"].column(len(self._watchlist))

    def read_working(self, when: str) -> None:
        self._readings[when] = self._watchlist.read_working()

    def read_reduced(self, gradients: Iterable[tuple[TracedShard, Tensor | None]]) -> None:
        """Each shard's reduced gradient before clipping. A tensor may go on past the shard's end."""
        alike = defaultdict(list)
        for shard, gradient in gradients:
            if gradient is None or shard.stop == shard.start:
                continue
            self._device = gradient.device.type
            gradient = readable(gradient)
            if gradient.numel() > shard.stop - shard.start:
                gradient = gradient.reshape(-1)[: shard.stop - shard.start]
            self._readings["reduced"].add(self._watchlist.owned[shard.name], gradient)
            alike[shard.kind, shard.copies, gradient.device].append(gradient)
        self._squares += [(kind, copies, _squared(some)) for (kind, copies, _), some in alike.items()]

    def read_before(self, optimizer: torch.optim.Optimizer, skipped: Container[int] = ()) -> None:
        """The optimizer's settings and state before the update. `skipped` has ids of masters to ignore."""
        for group in optimizer.param_groups:
            described = describe_group(optimizer, group) | self.planned.get(id(group), _UNPLANNED)
            counted_on = _counted_on(optimizer, group)
            for master in group["params"]:
                if (positions := self._watchlist.in_master.get(id(master))) is None or id(master) in skipped:
                    continue
                state = optimizer.state.get(master if counted_on is None else counted_on, {})
                self._group_of[positions.samples] = len(self._groups)
                self._counters.append((positions, _later(state.get("step", group.get("step", 0)))))
                self._stepping.append((optimizer, master, positions))
                if not self._read_state(optimizer, master, positions, "before"):
                    described["rule"] = "other"
            self._groups.append(described)

    def read_handed(self, unscale: float = 1.0) -> None:
        """The `.grad` that is handed to the optimizer. For any but Adam, nothing else shows clipping.

        A fused optimizer may be handed the loss scale too, and multiplies by `unscale` itself.
        """
        self._handed_unscale = unscale
        for _, master, positions in self._stepping:
            if self._groups[self._group_of[positions.samples[0]]]["rule"] == "other":
                self._readings["handed"].add(positions, master.grad)

    def read_after(self) -> None:
        for optimizer, master, positions in self._stepping:
            if not self._read_state(optimizer, master, positions, "after"):
                self._groups[self._group_of[positions.samples[0]]]["rule"] = "other"
        self._stepping = []

    def _read_state(
        self, optimizer: torch.optim.Optimizer, master: Tensor, positions: Positions, when: str
    ) -> bool:
        """Read a master and its moments. Returns whether they are precise enough to check Adam's rule."""
        state, numel, precise = optimizer.state.get(master, {}), master.numel(), True
        for name, tensor in (("master", master), ("m", state.get("exp_avg")), ("v", state.get("exp_avg_sq"))):
            if tensor is not None and tensor.numel() == numel:
                self._readings[f"{name}_{when}"].add(positions, tensor)
                precise = precise and tensor.dtype.itemsize >= 4
        return precise

    @property
    def lr(self) -> float:
        return float(self._groups[0]["lr"]) if self._groups else np.nan

    def finish(
        self, rows: StepRows, unscale: float, skipped: bool, finished: bool, in_use: np.ndarray
    ) -> dict[str, Any]:
        """Write the step into `rows`, and return what was measured for its `norms` row.

        `in_use` marks the samples that got a gradient from this rank's autograd.
        """
        self.read_after()
        for group in self._groups:
            group.update({name: float(value) for name, value in group.items() if isinstance(value, Tensor)})
        size = len(self._watchlist)
        columns = {name: self._readings[name].column(size, missing) for name, missing in _COLUMNS.items()}
        columns["reduced"] *= unscale
        columns["handed"] *= self._handed_unscale
        columns["accumulated"] = np.broadcast_to(self.accumulated, size)
        summed = np.where(np.isnan(columns["accumulated"]), columns["reduced"], columns["accumulated"])
        chosen = self._watchlist.in_use(in_use | (np.abs(summed) > 0), ROWS_PER_STEP)
        owned = np.flatnonzero(chosen & (self._readings["reduced"].seen(size) | (self._group_of >= 0)))
        moved = columns["master_after"] != columns["master_before"]
        updated = not skipped and (finished or bool(moved[self._readings["master_after"].seen(size)].any()))
        clip_factor = np.nan
        if updated:
            self._count(columns)
        columns |= {"group": self._group_of, "count": self._counts}
        columns = {name: column[owned] for name, column in columns.items()}
        if updated:
            columns["consumed"], clip_factor = self._consumed(columns)
        elif not skipped:  # the rank stopped before its optimizer ran, so there is no "after"
            columns = {name: column for name, column in columns.items() if not name.endswith("after")}
        del columns["handed"]
        self._watchlist.describe(rows, np.flatnonzero(chosen))
        rows.extend("updates", sample=owned, **columns)
        for number, group in enumerate(self._groups):
            rows.add("hyperparameters", group=number, **group)
        # DeepSpeed may have swapped a parameter out to NVMe between the two readings.
        readings = [self._readings[when] for when in ("before", "after")[: 1 + ("after" in self._readings)]]
        held = np.flatnonzero(np.logical_and.reduce([chosen, *(one.seen(size) for one in readings)]))
        working = {when: self._readings[when].column(size)[held] for when in ("before", "after")}
        rows.extend("weights", sample=held, **working)
        norms = {**self._norms(unscale), "clip_factor": clip_factor}
        self._begin()
        return norms

    def _count(self, columns: dict[str, np.ndarray]) -> None:
        """Count each element's updates, so that a wrong bias correction shows.

        An engine may make a dummy step. So its optimizer's own counter is trusted only if the state changed
        between steps, as when it is loaded.
        """
        stepped = self._group_of >= 0
        claimed = np.zeros(len(self._watchlist), dtype=np.int64)
        counts = _numbers([counter for _, counter in self._counters])
        for (positions, _), count in zip(self._counters, counts, strict=True):
            claimed[positions.samples] = np.nan_to_num(count)
        if self._trusts_counter:
            self._counts = claimed + stepped
            return
        undisturbed = np.array_equal(columns["v_before"], self._last_v) and self._last_v.any()
        for positions in () if undisturbed else self._watchlist.in_master.values():
            at = positions.samples
            v = columns["v_before"][at]
            if stepped[at[0]] and (not v.any() or not np.array_equal(v, self._last_v[at])):
                if self._fresh and claimed[at[0]] <= 1:
                    self._counts[at] = 0
                elif v.any() or claimed[at[0]] != self._counts[at[0]] + 1:
                    self._counts[at] = claimed[at]
        self._counts[stepped] += 1
        self._last_v = np.where(stepped, columns["v_after"], self._last_v)
        self._fresh = False

    def _consumed(self, columns: dict[str, np.ndarray]) -> tuple[np.ndarray, float]:
        """The gradient that explains the change in Adam's first moment, and its ratio to the reduced one."""

        def setting(name: str) -> np.ndarray:
            return np.array([*(group[name] for group in self._groups), np.nan])[columns["group"]]

        rules = np.array([*(group["rule"] for group in self._groups), "other"])[columns["group"]]
        beta1, beta2 = setting("beta1"), setting("beta2")
        m0, m1, v0, v1 = (columns[name] for name in ("m_before", "m_after", "v_before", "v_after"))
        decay = np.where(rules == "adam", setting("weight_decay") * columns["master_before"], 0.0)
        taken = (m1 - beta1 * m0) / (1 - beta1)
        consumed = np.where(rules == "other", columns["handed"], taken - decay)
        # The ratio is the clip factor. Take it only from elements whose gradient is well above the rounding.
        noise = 4 * FLOAT32 * ((abs(m0) + abs(m1)) / (1 - beta1) + abs(decay))
        noise[rules == "other"] = 0.0
        reduced = columns["reduced"]
        clear = noise <= 1e-4 * abs(np.where(consumed == 0, reduced, consumed))
        clear &= abs(reduced) > 1e-30
        # If the second moment implies another gradient, the optimizer itself is wrong, so skip the element.
        clear &= ~(abs(v1 - beta2 * v0 - (1 - beta2) * taken**2) > 1e-2 * v1 + 1e-35)
        ratios = (consumed / reduced)[clear & np.isfinite(consumed) & np.isfinite(reduced)]
        return consumed, float(np.median(ratios)) if len(ratios) else np.nan

    def _norms(self, unscale: float) -> dict[str, Any]:
        squares = [(kind, copies, float(total) * unscale**2) for kind, copies, total in self._squares]
        norms: dict[str, Any] = {"device": self._device, "share_sq": sum(x / n for _, n, x in squares)}
        for wanted in ("dense", "expert"):
            norms[f"{wanted}_sq"] = sum(x for kind, _, x in squares if kind == wanted)
            copies = [shard.copies for shard in self._watchlist.shards if shard.kind == wanted]
            norms[f"{wanted}_copies"] = min(copies, default=1)
        return norms
