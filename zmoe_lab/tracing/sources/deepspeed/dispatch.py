"""What goes into DeepSpeed's dispatch and what comes out of it, as the events that our own layer sends."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zmoe_lab.events import DispatchEnded, DispatchStarted
from zmoe_lab.tracing.recorder import Recorder
from zmoe_lab.tracing.sources.deepspeed.layout import group_ranks
from zmoe_lab.tracing.sources.patching import Patches


class DispatchWatcher:
    """Follows one `MOELayer`, whose `forward` calls the gate and then does the dispatch itself."""

    def __init__(self, name: str, layer: Any, recorder: Recorder, patches: Patches) -> None:
        self._name, self._layer, self._recorder, self._patches = name, layer, recorder, patches
        self._tokens: Tensor | None = None

    def attach(self, engine: Any) -> None:
        if len(group_ranks(engine.data_parallel_group)) != dist.get_world_size():
            raise LookupError("tensor or sequence parallelism shares the tokens out among more ranks")
        layer, guarded = self._layer, self._patches.guarded
        hooks = (
            layer.gate.register_forward_pre_hook(self._before_gate),
            layer.gate.register_forward_hook(guarded("dispatches", self._after_gate)),
            layer.register_forward_hook(guarded("dispatches", self._after_layer), prepend=True),
        )
        self._recorder.source.undo += [hook.remove for hook in hooks]

    def _before_gate(self, gate: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Give the gate a view, so that its part of the tokens' gradient can be told from the experts'."""
        recorder = self._recorder
        if not args or not recorder.timeline.dispatches.active or "dispatches" in recorder.info.lacks:
            return None
        self._tokens = args[0]
        return (args[0].view_as(args[0]), *args[1:])

    def _after_gate(self, gate: Any, args: tuple[Any, ...], output: Any) -> None:
        tokens, self._tokens = self._tokens, None
        if tokens is None:
            return
        with self._recorder.reading():
            if len(output) == 4:  # weights of tokens x experts x capacity, which a matrix product applies
                if tokens.dtype == torch.float32 and _rounds_products(tokens):
                    raise LookupError("its matrix products round the tokens to TF32 or bf16 on their way")
                weights, choices = output[1].detach().sum(dim=2).topk(gate.k, dim=1)
                kept = weights != 0
            else:  # a row for each of the k choices, with expert -1 where it was dropped
                choices, weights = (torch.stack([row.detach() for row in output[n]], dim=1) for n in (3, 5))
                kept = choices >= 0
        layer, ranks = self._layer, group_ranks(self._layer.ep_group)
        first = ranks.index(dist.get_rank()) * layer.num_local_experts
        experts = dict(enumerate(layer.experts.deepspeed_experts, start=first))
        expert_ranks = tuple(rank for rank in ranks for _ in experts)
        self._recorder.on_event(
            DispatchStarted(self._name, tokens, choices, weights, kept, None, experts, expert_ranks, args[0])
        )

    def _after_layer(self, layer: Any, args: object, output: Tensor) -> None:
        # If the model changes a view in place, the view's own node drops out of the graph. Its base's stays.
        base = output if output._base is None else output._base
        same_rows = (base.numel(), base.shape[-1]) == (output.numel(), output.shape[-1])
        same_order = base.is_contiguous() and output.is_contiguous()
        self._recorder.on_event(DispatchEnded(self._name, base if same_rows and same_order else output))


def _rounds_products(tokens: Tensor) -> bool:
    backend: Any = torch.backends.cuda if tokens.is_cuda else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")
