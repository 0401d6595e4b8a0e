"""The dispatcher: it takes tokens to the ranks that have their experts, and brings the results back.

A rank lines its tokens up in S slots, expert after expert. An all-to-all takes each expert's slots to
the rank that has that expert, and a second one brings the results back to the same slots.
The experts' inputs and results are iterators, so that one expert's temporary tensors exist at a time.
Shape suffixes: T tokens, K choices per token, S slots, E experts, H hidden size.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from zmoe_lab import device
from zmoe_lab.comm import Group, control
from zmoe_lab.comm.all_to_all import AllToAll
from zmoe_lab.events import Hooks, Routed
from zmoe_lab.moe.gate import count_choices, queue_places
from zmoe_lab.moe.router import Routing


class Dispatcher:
    """One call of an MoE layer: `dispatch`, run the local experts, `combine`. All ranks make one together.

    It knows neither the router nor how the experts are stored, so `Routing(experts_TK, weights_TK)` from
    any model's own router is enough to use it.
    """

    def __init__(self, routing: Routing, num_experts: int, ep_group: Group, name: str) -> None:
        self._routing, self._num_experts, self._ep_group, self._name = routing, num_experts, ep_group, name
        slots_by_rank = self._all_gather_slots()
        self._slots_TK, self._kept_TK, sizes = _assign_slots(
            routing, num_experts, slots_by_rank[ep_group.index]
        )

        self._local = local = num_experts // ep_group.size
        first = ep_group.index * local
        # arriving[r][e] is how many slots rank r of the group sends to this rank's e-th expert.
        self._arriving = [row[first : first + local] for row in self._all_sizes(sizes, slots_by_rank)]
        self._receive = [sum(row) for row in self._arriving]
        self._send = [sum(sizes[start : start + local]) for start in range(0, num_experts, local)]

    def dispatch(self, tokens_TH: Tensor) -> Iterator[Tensor]:
        """The whole group's tokens for each local expert."""
        slots_SH = _fill_slots(tokens_TH, self._slots_TK, sum(self._send))
        received = self._all_to_all(slots_SH, self._send, self._receive, "dispatch")
        parts = received.split([size for row in self._arriving for size in row])  # by sender, then by expert
        return (_join(parts[e :: self._local]) for e in range(self._local))

    def combine(self, results: Iterable[Tensor]) -> Tensor:
        """Each token's weighted sum of its experts' `results`. A dropped choice adds zero."""
        results_SH = self._all_to_all(self._by_sender(results), self._receive, self._send, "combine")
        results_TKH = _rows_or_zero(results_SH, self._slots_TK.flatten()).unflatten(0, self._slots_TK.shape)
        return (results_TKH * self._routing.weights_TK[..., None]).sum(dim=1).to(results_SH.dtype)

    def report(
        self, hooks: Hooks, tokens_TH: Tensor, routed_E: Tensor, training: bool, bias_E: Tensor | None = None
    ) -> None:
        """Tell the listeners how many choices named each expert, and how many of those got a slot."""
        repeated_by_checkpointing = torch._C._current_graph_task_id() != -1
        if not hooks or repeated_by_checkpointing:
            return
        experts_TK, _, _, capacity = self._routing
        with device.current().unobserved():  # counting for a listener is not the run's own work
            kept_E = count_choices(experts_TK, self._kept_TK, self._num_experts)
        tokens, k = experts_TK.shape
        ranks = tuple(rank for rank in self._ep_group.ranks for _ in range(self._local))
        token_bytes = tokens_TH.shape[1] * tokens_TH.element_size()
        hooks.emit(
            Routed(self._name, tokens, k, capacity, routed_E, kept_E, ranks, token_bytes, training, bias_E)
        )

    def _by_sender(self, results: Iterable[Tensor]) -> Tensor:
        """The local experts' results, in the order in which their tokens arrived."""
        parts = [result.split([row[e] for row in self._arriving]) for e, result in enumerate(results)]
        return _join([part for of_sender in zip(*parts, strict=True) for part in of_sender])

    def _all_gather_slots(self) -> list[int]:
        """Each rank's slots per expert. Their numbers of tokens may differ, and so may their capacities."""
        # No expert can be chosen by more tokens than exist.
        slots = min(self._routing.capacity or 0, len(self._routing.experts_TK))
        if self._ep_group.size == 1:
            return [slots]
        (everyones,) = control.gather_at(f"calls the MoE layer {self._name}", slots)
        return [everyones[rank] for rank in self._ep_group.ranks]

    def _all_sizes(self, sizes: list[int], slots_by_rank: list[int]) -> list[list[int]]:
        """Each rank's `sizes`. With no capacity ("dropless" routing), that takes another message."""
        if self._routing.capacity is not None:
            return [[slots] * len(sizes) for slots in slots_by_rank]
        if self._ep_group.size == 1:
            return [sizes]
        rows = control.all_gather_ints(sizes)
        return [rows[rank] for rank in self._ep_group.ranks]

    def _all_to_all(self, rows: Tensor, send: list[int], receive: list[int], direction: str) -> Tensor:
        if self._ep_group.size == 1:
            return rows
        return AllToAll.apply(rows, send, receive, self._ep_group, f"{direction} {self._name}")


def _assign_slots(routing: Routing, num_experts: int, slots: int) -> tuple[Tensor, Tensor, list[int]]:
    """Each choice's slot, whether it got one, and each expert's number of slots.

    A choice that got none names slot S, one past the last.
    """
    experts_TK, _, kept_TK, capacity = routing
    if kept_TK is None:
        kept_TK = torch.ones_like(experts_TK, dtype=torch.bool)
    places_TK = queue_places(experts_TK, kept_TK, num_experts)
    if capacity is None:
        sizes_E = count_choices(experts_TK, kept_TK, num_experts)
        sizes = sizes_E.tolist()  # the price of dropless routing: the host must wait to learn the shapes
        first_slot_TK = (sizes_E.cumsum(dim=0) - sizes_E)[experts_TK]
    else:
        sizes = [slots] * num_experts
        first_slot_TK = experts_TK * slots
        kept_TK = kept_TK & (places_TK < min(capacity, slots))  # other ranks may expect more, empty slots
    return (first_slot_TK + places_TK).masked_fill(~kept_TK, sum(sizes)), kept_TK, sizes


def _fill_slots(tokens_TH: Tensor, slots_TK: Tensor, total: int) -> Tensor:
    """Copy tokens into `total` slots. An empty slot is a row of zeros."""
    tokens = len(tokens_TH)
    token_TK = torch.arange(tokens, device=slots_TK.device)[:, None].expand_as(slots_TK)
    source_S = slots_TK.new_full((total + 1,), tokens).scatter_(0, slots_TK.flatten(), token_TK.flatten())
    return _rows_or_zero(tokens_TH, source_S[:total])


def _rows_or_zero(rows: Tensor, indices: Tensor) -> Tensor:
    """`rows[indices]`, where the index one past the last row gives zeros."""
    return torch.nn.functional.pad(rows, (0, 0, 0, 1)).index_select(0, indices)


def _join(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))  # `cat` would copy even a single tensor
