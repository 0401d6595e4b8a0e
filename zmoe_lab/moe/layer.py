"""The MoE layer: DeepSpeed's interface to a router, a dispatcher and the experts.

Shape suffixes: T tokens, K choices per token, E experts, H hidden size.
"""

from typing import Any

from torch import Tensor, nn

from zmoe_lab.comm import Group, Layout
from zmoe_lab.events import DispatchEnded, DispatchStarted, Hooks
from zmoe_lab.moe import settings
from zmoe_lab.moe.dispatcher import Dispatcher
from zmoe_lab.moe.experts import Experts, run_expert
from zmoe_lab.moe.gate import GateFunction, balance_loss, count_choices
from zmoe_lab.moe.router import Router, Routing, route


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
        self.hidden_size, self.num_experts, self.ep_size = int(hidden_size), int(num_experts), int(ep_size)
        self.capacity_factor, self.eval_capacity_factor = capacity_factor, eval_capacity_factor
        self.k, self.min_capacity = int(k), int(min_capacity)
        self.drop_tokens, self.use_rts = drop_tokens, use_rts
        self.noisy_gate_policy, self.top2_2nd_expert_sampling = noisy_gate_policy, top2_2nd_expert_sampling
        self.use_residual = use_residual

        self.experts = Experts(expert, self.num_experts, self.ep_size)
        self.gate = Router(hidden_size, num_experts, bias=False)  # `gate` is DeepSpeed's name for the router
        if use_residual:
            self.mlp = expert
            self.coefficient = nn.Linear(hidden_size, 2)
        self.attach("MoE", Hooks())

    def attach(self, name: str, hooks: Hooks, gate_function: GateFunction | None = None) -> None:
        """The engine gives the layer its name, the listeners to report to, and maybe the user's own gate."""
        self._name, self._hooks, self._gate_function = name, hooks, gate_function

    def forward(
        self, hidden_states: Tensor, used_token: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens_TH, used_T = self._flatten(hidden_states, used_token)
        routing, logits_TE, used_TK = route(tokens_TH, used_T, self.gate, self, self._gate_function)
        ep_group = Layout("expert", self.ep_size).ep_group()
        dispatcher = Dispatcher(routing, self.num_experts, ep_group, self._name)
        if self._hooks:
            tokens_TH = self._announce(tokens_TH, routing, ep_group)
        results = self.experts.run(dispatcher.dispatch(tokens_TH), self._name)
        output_TH = dispatcher.combine(results)
        if self._hooks:
            self._hooks.emit(DispatchEnded(self._name, output_TH))
        output = output_TH.view(hidden_states.shape)

        if self.use_residual:
            mix = self.coefficient(hidden_states).softmax(dim=-1)
            output = output * mix[..., :1] + run_expert(self.mlp, hidden_states, self._name) * mix[..., 1:]

        # The statistics come last, so that they do not delay the all-to-alls.
        counts_E = count_choices(routing.experts_TK, used_TK, self.num_experts)
        dispatcher.report(self._hooks, tokens_TH, counts_E, self.training)
        return output, balance_loss(logits_TE, routing.experts_TK, used_TK), counts_E

    def _flatten(self, hidden_states: Tensor, used_token: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if hidden_states.shape[-1:] != (self.hidden_size,):
            raise ValueError(
                f"{self._name} has hidden_size {self.hidden_size}, but got {hidden_states.shape}."
            )
        tokens_TH = hidden_states.reshape(-1, self.hidden_size)
        if used_token is not None and used_token.numel() != len(tokens_TH):
            raise ValueError(
                f"{self._name} got {len(tokens_TH)} tokens, but used_token has {used_token.numel()} flags."
            )
        return tokens_TH, None if used_token is None else used_token.flatten().bool()

    def _announce(self, tokens_TH: Tensor, routing: Routing, ep_group: Group) -> Tensor:
        """Show the listeners what the dispatcher gets: a view, whose gradient has none of the router's."""
        tokens_TH = tokens_TH.view_as(tokens_TH)
        choices_TK, weights_TK, kept_TK, capacity = routing
        assert kept_TK is not None
        experts = dict(zip(self.experts.indices, self.experts, strict=True))
        ranks = tuple(rank for rank in ep_group.ranks for _ in experts)
        self._hooks.emit(
            DispatchStarted(self._name, tokens_TH, choices_TK, weights_TK, kept_TK, capacity, experts, ranks)
        )
        return tokens_TH

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_hooks": Hooks()}  # a copy of the model is not being traced

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, ep_size={self.ep_size}, k={self.k}"
