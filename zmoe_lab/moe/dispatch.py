"""Carry tokens to their experts and back, by index.

A rank lines its tokens up in S slots, expert after expert. An all-to-all takes each run of slots to
the rank that holds its expert, and a second one brings the results back to the same slots.
Shape suffixes: T tokens, K choices per token, S slots, E experts, H hidden size.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from zmoe_lab.comm import Group
from zmoe_lab.comm.all_to_all import AllToAll


def fill_slots(tokens_TH: Tensor, slots_TK: Tensor, total: int) -> Tensor:
    """Copy tokens into `total` slots. A dropped choice names slot `total`; an empty slot stays zero."""
    tokens = len(tokens_TH)
    token_TK = torch.arange(tokens, device=slots_TK.device)[:, None].expand_as(slots_TK)
    source_S = slots_TK.new_full((total + 1,), tokens).scatter_(0, slots_TK.flatten(), token_TK.flatten())
    return _with_zero_row(tokens_TH).index_select(0, source_S[:total])


def combine(results_SH: Tensor, slots_TK: Tensor, weights_TK: Tensor) -> Tensor:
    """Each token's weighted sum of its experts' results. A token that was dropped everywhere gets zero."""
    results_TKH = _with_zero_row(results_SH).index_select(0, slots_TK.flatten()).unflatten(0, slots_TK.shape)
    return (results_TKH * weights_TK[..., None]).sum(dim=1).to(results_SH.dtype)


def _with_zero_row(rows: Tensor) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 0, 0, 1))


def visit_experts(
    slots_SH: Tensor,
    sizes: Sequence[Sequence[int]],
    experts: Sequence[Callable[[Tensor], Tensor]],
    partners: Group,
    name: str,
) -> Tensor:
    """Run every slot through its expert. `sizes[r][e]` is how many slots partner r has for expert e."""
    local = len(experts)

    def held_by(partner: int, row: Sequence[int]) -> Sequence[int]:
        return row[partner * local : (partner + 1) * local]

    send = [sum(held_by(partner, sizes[partners.index])) for partner in range(partners.size)]
    arriving = [held_by(partners.index, row) for row in sizes]
    receive = [sum(row) for row in arriving]

    received = _trade(slots_SH, receive, send, partners, f"dispatch {name}")
    runs = received.split([size for row in arriving for size in row])  # by sender, then by expert
    # An expert with no token runs too, on nothing, so that the graph is the same on every rank.
    results = [
        expert(_join(runs[e::local])).split([row[e] for row in arriving]) for e, expert in enumerate(experts)
    ]
    by_sender = _join([results[e][sender] for sender in range(partners.size) for e in range(local)])
    return _trade(by_sender, send, receive, partners, f"combine {name}")


def _join(runs: Sequence[Tensor]) -> Tensor:
    return runs[0] if len(runs) == 1 else torch.cat(list(runs))


def _trade(rows: Tensor, receive: list[int], send: list[int], partners: Group, label: str) -> Tensor:
    return rows if partners.size == 1 else AllToAll.apply(rows, receive, send, partners, label)
