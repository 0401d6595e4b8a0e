"""The model's auxiliary losses, such as a router's balance loss, and whether the loop uses them."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn

from zmoe_lab.tracing.assembly.chunk import StepRows

WATCHED_PASSES = 8


def _is_moe(module: nn.Module) -> bool:
    return type(module).__name__ == "MoE"


class AuxiliaryProbe:
    """It knows the `l_aux` of our MoE layer and DeepSpeed's, and a model's output named like `aux_loss`."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {id(one): name for name, one in model.named_modules() if not name or _is_moe(one)}
        self._passes = 0
        self._used: dict[str, bool] = {}

    def wants_calls(self) -> bool:
        """Call before a forward pass."""
        self._passes += 1
        return self._passes <= WATCHED_PASSES

    def on_call(self, module: nn.Module, output: object) -> None:
        if (name := self._names.get(id(module))) is None:
            return
        if isinstance(output, Mapping):
            losses = {key: one for key, one in output.items() if "aux" in str(key) and "loss" in str(key)}
        elif _is_moe(module) and isinstance(output, tuple) and len(output) == 3:
            losses = {f"{name}.l_aux".lstrip("."): output[1]}
        else:
            return
        for key, loss in losses.items():
            if isinstance(loss, Tensor) and loss.grad_fn is not None and loss.numel() == 1:
                self._used.setdefault(key, False)
                loss.register_hook(partial(self._on_gradient, key))

    def _on_gradient(self, key: str, gradient: Tensor | None) -> None:
        self._used[key] |= gradient is not None

    def finish(self, rows: StepRows) -> None:
        for key, used in self._used.items():
            rows.add("auxiliary_losses", name=key, used=used)
