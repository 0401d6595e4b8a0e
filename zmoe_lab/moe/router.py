"""The router: it scores the tokens and chooses their experts, by the rules in `gate.py`.

Shape suffixes: T tokens, U tokens that are not padding, K choices per token, E experts, H hidden size.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from zmoe_lab.moe import gate


class Scorer(nn.Linear):
    """Gives each token a logit for each expert, in fp32: 16-bit logits tie too often."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return nn.functional.linear(input.float(), self.weight.float())


class Routing(NamedTuple):
    """Where each token goes. This is all that a router tells the dispatcher."""

    experts_TK: Tensor
    weights_TK: Tensor
    kept_TK: Tensor | None = None  # False for padding and for dropped choices; None keeps all
    capacity: int | None = None  # each expert's slots, filled or not; None gives it as many as it needs


@dataclass(eq=False, repr=False)  # keep nn.Module's hash and repr
class Router(nn.Module):
    """Top-k routing. The fields are `MoE`'s arguments of the same names, and may change between calls."""

    k: int
    capacity_factor: float
    eval_capacity_factor: float
    min_capacity: int
    noisy_gate_policy: str | None
    drop_tokens: bool
    use_rts: bool
    top2_2nd_expert_sampling: bool
    gate_function: gate.GateFunction | None  # the user's own rule, in place of `top_k_gate`

    def __post_init__(self) -> None:
        super().__init__()

    def forward(
        self, tokens_TH: Tensor, scorer: nn.Module, mask_T: Tensor | None = None
    ) -> tuple[Routing, Tensor, Tensor]:
        """The routing and, for the balance loss, the logits and which choices are not those of padding.

        `scorer` gives the logits. It belongs to the layer, where state dicts and hooks know it as `gate`.
        """
        used_T = tokens_TH.new_ones(len(tokens_TH), dtype=torch.bool) if mask_T is None else mask_T
        used_TK = used_T[:, None].expand(-1, self.k)
        jittered = self.training and self.noisy_gate_policy == "Jitter"
        logits_TE = scorer(gate.jitter(tokens_TH) if jittered else tokens_TH)
        tokens, num_experts = logits_TE.shape

        factor = self.capacity_factor if self.training else self.eval_capacity_factor
        capacity = None
        if self.drop_tokens:
            capacity = gate.expert_capacity(tokens, num_experts, self.k, factor, self.min_capacity)
        experts_TK, weights_TK, kept_TK = self._choose(logits_TE, capacity, mask_T)
        return Routing(experts_TK, weights_TK, kept_TK & used_TK, capacity), logits_TE, used_TK

    def _choose(self, logits_TE: Tensor, capacity: int | None, used_T: Tensor | None) -> tuple[Tensor, ...]:
        k = self.k
        if self.gate_function is None:
            # Which kind of randomness goes with which k follows DeepSpeed.
            sample_first = k == 1 and self.training and self.noisy_gate_policy == "RSample"
            sample_second = k == 2 and self.top2_2nd_expert_sampling
            drawn_TK = gate.sample_experts(logits_TE, k) if sample_first or sample_second else None
            return gate.top_k_gate(logits_TE, k, capacity, drawn_TK, used_T, shuffle=k == 1 and self.use_rts)
        if used_T is None:
            return self.gate_function(logits_TE, k, capacity)
        # A user's gate takes no mask and would give slots to the padding, so it sees only the real tokens.
        rows_U = used_T.nonzero().squeeze(1)  # the host waits here, to learn how many there are
        choices_UK = (self.gate_function if len(rows_U) else gate.top_k_gate)(logits_TE[rows_U], k, capacity)
        return tuple(part.new_zeros(len(logits_TE), k).index_put((rows_U,), part) for part in choices_UK)
