"""The MoE layer. Shape suffixes: T tokens, K choices per token, E experts, S slots, H hidden size."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zmoe_lab import device
from zmoe_lab.comm import Group, control
from zmoe_lab.events import Hooks, Routed
from zmoe_lab.moe import dispatch, gate, settings
from zmoe_lab.moe.experts import Experts


class MoE(nn.Module):
    """`num_experts` copies of `expert`, spread over `ep_size` consecutive ranks, behind a top-k gate.

    The arguments are DeepSpeed's. Calling the layer returns `(output, l_aux, exp_counts)`: add `l_aux`
    to the loss to balance the experts; `exp_counts` stays on the device and counts choices before drops.
    """

    def __init__(
        self,
        hidden_size: int,
        expert: nn.Module,
        num_experts: int = 1,
        ep_size: int = 1,
        k: int = 1,
        capacity_factor: float = 1.0,
        eval_capacity_factor: float = 1.0,
        min_capacity: int = 4,
        use_residual: bool = False,
        noisy_gate_policy: str | None = None,
        drop_tokens: bool = True,
        use_rts: bool = True,
        use_tutel: bool = False,  # picks a faster dispatch in DeepSpeed; the result is the same
        enable_expert_tensor_parallelism: bool = False,  # means nothing without tensor parallelism
        top2_2nd_expert_sampling: bool = True,
    ) -> None:
        super().__init__()
        settings.check_sizes(hidden_size, expert, num_experts, ep_size, k)
        settings.check_routing(capacity_factor, eval_capacity_factor, min_capacity, noisy_gate_policy)
        self.hidden_size, self.num_experts, self.ep_size, self.k = map(
            int, (hidden_size, num_experts, ep_size, k)
        )
        self.capacity_factor, self.eval_capacity_factor = capacity_factor, eval_capacity_factor
        self.min_capacity, self.drop_tokens, self.use_rts = int(min_capacity), drop_tokens, use_rts
        self.noisy_gate_policy, self.top2_2nd_expert_sampling = noisy_gate_policy, top2_2nd_expert_sampling
        self.use_residual = use_residual

        self.experts = Experts(expert, self.num_experts, self.ep_size)
        self.gate = gate.Router(hidden_size, num_experts)
        if use_residual:
            self.mlp = expert
            self.coefficient = nn.Linear(hidden_size, 2)
        self.attach("MoE", Hooks())

    def attach(self, name: str, hooks: Hooks, gate_function: gate.GateFunction | None = None) -> None:
        """The engine gives the layer its name, somewhere to report to, and maybe another gate."""
        self._name, self._hooks, self._gate_function = name, hooks, gate_function

    def forward(
        self, hidden_states: Tensor, used_token: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens_TH, used_T = self._flatten(hidden_states, used_token)
        used_TK = used_T[:, None].expand(-1, self.k)
        capacity = self._capacity(len(tokens_TH))

        jittered = self.training and self.noisy_gate_policy == "Jitter"
        logits_TE = self.gate(gate.jitter(tokens_TH) if jittered else tokens_TH)
        experts_TK, weights_TK, kept_TK = self._choose(
            logits_TE, capacity, None if used_token is None else used_T
        )

        partners = self.experts.ep_group()
        slots_TK, kept_TK, sizes = self._assign_slots(experts_TK, kept_TK & used_TK, capacity, partners)
        slots_SH = dispatch.fill_slots(tokens_TH, slots_TK, sum(sizes[partners.index]))
        experts = [partial(self._call, expert) for expert in self.experts]
        results_SH = dispatch.visit_experts(slots_SH, sizes, experts, partners, self._name)
        output = dispatch.combine(results_SH, slots_TK, weights_TK).view(hidden_states.shape)

        if self.use_residual:
            mix = self.coefficient(hidden_states).softmax(dim=-1)
            output = output * mix[..., :1] + self._call(self.mlp, hidden_states) * mix[..., 1:]

        exp_counts = gate.count_choices(experts_TK, used_TK, self.num_experts)
        self._report(tokens_TH, capacity, exp_counts, experts_TK, kept_TK, partners)
        return output, gate.balance_loss(logits_TE, experts_TK, used_TK), exp_counts

    def _flatten(self, hidden_states: Tensor, used_token: Tensor | None) -> tuple[Tensor, Tensor]:
        if hidden_states.shape[-1:] != (self.hidden_size,):
            raise ValueError(
                f"{self._name} has hidden_size {self.hidden_size}, but got {hidden_states.shape}."
            )
        tokens_TH = hidden_states.reshape(-1, self.hidden_size)
        if used_token is None:
            return tokens_TH, tokens_TH.new_ones(len(tokens_TH), dtype=torch.bool)
        if used_token.numel() != len(tokens_TH):
            raise ValueError(
                f"{self._name} got {len(tokens_TH)} tokens, but used_token has {used_token.numel()} flags."
            )
        return tokens_TH, used_token.flatten().bool()

    def _call(self, expert: nn.Module, tokens: Tensor) -> Tensor:
        result = expert(tokens)
        if isinstance(result, tuple):  # Megatron's layers also return their bias
            result = result[0]
        if not isinstance(result, Tensor) or result.shape != tokens.shape:
            raise ValueError(
                f"An expert of {self._name} must return a tensor shaped like its input, {tokens.shape}, "
                f"but it returned a {getattr(result, 'shape', type(result).__name__)}."
            )
        return result

    def _capacity(self, tokens: int) -> int | None:
        if not self.drop_tokens:
            return None
        factor = self.capacity_factor if self.training else self.eval_capacity_factor
        return gate.expert_capacity(tokens, self.num_experts, self.k, factor, self.min_capacity)

    def _choose(
        self, logits_TE: Tensor, capacity: int | None, used_T: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if self._gate_function is not None:
            return gate.without_padding(self._gate_function, logits_TE, self.k, capacity, used_T)
        # Which kind of randomness goes with which k follows DeepSpeed.
        sample_first = self.k == 1 and self.training and self.noisy_gate_policy == "RSample"
        sample_second = self.k == 2 and self.top2_2nd_expert_sampling
        drawn_TK = gate.sample_experts(logits_TE, self.k) if sample_first or sample_second else None
        shuffle = self.k == 1 and self.use_rts
        return gate.top_k_gate(
            logits_TE, self.k, capacity, experts_TK=drawn_TK, used_T=used_T, shuffle=shuffle
        )

    def _assign_slots(
        self, experts_TK: Tensor, kept_TK: Tensor, capacity: int | None, partners: Group
    ) -> tuple[Tensor, Tensor, list[list[int]]]:
        """Each choice's slot, whether it got one, and every partner's number of slots per expert."""
        places_TK = gate.queue_places(experts_TK, kept_TK, self.num_experts)
        if capacity is None:
            sizes_E = gate.count_choices(experts_TK, kept_TK, self.num_experts)
            mine = sizes_E.tolist()  # the price of dropless routing: the host must wait to learn the shapes
            first_slot_TK = (sizes_E.cumsum(dim=0) - sizes_E)[experts_TK]
        else:
            size = min(capacity, len(experts_TK))  # no expert can be chosen by more tokens than exist
            mine = [size] * self.num_experts
            first_slot_TK = experts_TK * size
            kept_TK = kept_TK & (places_TK < size)
        slots_TK = (first_slot_TK + places_TK).masked_fill(~kept_TK, sum(mine))
        return slots_TK, kept_TK, self._trade_sizes(mine, partners)

    def _trade_sizes(self, mine: list[int], partners: Group) -> list[list[int]]:
        """Ranks may have different numbers of tokens, so each must learn how much will arrive."""
        if partners.size == 1:
            return [mine]
        (firsts,) = control.gather_at(f"calls the MoE layer {self._name}", mine[0])
        sizes = (
            [[size] * self.num_experts for size in firsts]
            if self.drop_tokens
            else control.all_gather_ints(mine)
        )
        return [sizes[rank] for rank in partners.ranks]

    def _report(
        self,
        tokens_TH: Tensor,
        capacity: int | None,
        routed_E: Tensor,
        experts_TK: Tensor,
        kept_TK: Tensor,
        partners: Group,
    ) -> None:
        repeated_by_checkpointing = torch._C._current_graph_task_id() != -1
        if not self._hooks or repeated_by_checkpointing:
            return
        with device.current().unobserved():  # counting for a listener is not the run's own work
            kept_E = gate.count_choices(experts_TK, kept_TK, self.num_experts)
        self._hooks.emit(
            Routed(
                layer=self._name,
                tokens=len(tokens_TH),
                k=self.k,
                capacity=capacity,
                routed=routed_E,
                kept=kept_E,
                expert_ranks=tuple(rank for rank in partners.ranks for _ in range(len(self.experts))),
                token_bytes=self.hidden_size * tokens_TH.element_size(),
                training=self.training,
            )
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_hooks": Hooks()}  # a copy of the model is not being traced

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, ep_size={self.ep_size}, k={self.k}"
