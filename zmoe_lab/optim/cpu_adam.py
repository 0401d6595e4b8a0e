"""Adam and AdamW for tensors in host memory, in one pass."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from zmoe_lab.optim import kernels
from zmoe_lab.optim.kernels import FLOATS, Constants, Task, check

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")  # the last one only with amsgrad


class CPUAdam(torch.optim.Optimizer):
    """Takes `DeepSpeedCPUAdam`'s arguments, and keeps its state as `torch.optim.AdamW` does.

    `adamw_mode` subtracts the decay from the weight (AdamW); without it, it is added to the gradient (Adam).
    The state of a 16-bit parameter is fp32, or with `fp32_optimizer_states=False` of the parameter's type.
    """

    _kernel: str | None = None

    def __init__(
        self,
        model_params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "decoupled_weight_decay": adamw_mode,  # torch's name, so that state dicts move both ways
            "maximize": False,
            "fp32_optimizer_states": fp32_optimizer_states,
        }
        super().__init__(model_params, defaults)
        kernels.fastest()  # without the C code, warn now and not in the middle of training

    @property
    def kernel(self) -> str:
        """The code in use: "avx512", "avx2", "neon", "portable" or "torch". Set it to compare them."""
        return self._kernel or kernels.fastest()

    @kernel.setter
    def kernel(self, name: str) -> None:
        if name not in kernels.AVAILABLE:
            raise ValueError(f"No kernel {name!r} here; this machine has {', '.join(kernels.AVAILABLE)}")
        self._kernel = name

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        settings = self.defaults | param_group
        for name in ("lr", "eps", "weight_decay"):
            if not settings[name] >= 0:
                raise ValueError(f"CPUAdam's {name} must be 0 or more, not {settings[name]}")
        if len(settings["betas"]) != 2 or not all(0 <= beta < 1 for beta in settings["betas"]):
            raise ValueError(f"CPUAdam's betas must be two numbers in [0, 1), not {settings['betas']}")
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch rounds loaded moments to their parameter's type, so copy fp32 moments again, unrounded."""
        super().load_state_dict(state_dict)
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for param, key in zip(group["params"], saved_group["params"], strict=True):
                saved, dtype = state_dict["state"].get(key, {}), _state_dtype(param, group)
                for name in saved.keys() & _MOMENTS if dtype != param.dtype else ():
                    self.state[param][name] = saved[name].to(param.device, dtype, copy=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` calls this. Another Adam's state may lack settings, or count in another type."""
        super().__setstate__(state)
        for group in self.param_groups:
            for name, value in self.defaults.items():
                group.setdefault(name, value)
        for entry in self.state.values():
            if "step" in entry:
                entry["step"] = _step_counter(float(entry["step"]))

    @torch.no_grad()
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        grads: Mapping[Tensor, Tensor] | None = None,
        grad_scale: float = 1.0,
        copies: Mapping[Tensor, Tensor] | None = None,
    ) -> Any:
        """Updates every parameter that has a gradient.

        `grads` maps a parameter to an fp32, bf16 or fp16 gradient to use in place of its `.grad`.
        Each gradient is multiplied by `grad_scale` as it is read, and is left as it was.
        `copies` maps a parameter to a tensor that receives the new weight in its own dtype.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        grads, copies = grads or {}, copies or {}

        # Check everything before changing anything, so that an error leaves no step half taken.
        tasks, counters = [], []
        for group_index, group in enumerate(self.param_groups):
            constants: dict[float, Constants] = {}  # by step count: a parameter may have missed some steps
            for index, param in enumerate(group["params"]):
                grad = grads.get(param, param.grad)
                if grad is None:
                    continue
                copy = copies.get(param)
                try:
                    counter, *moments = self._checked_state(param, grad, copy, group)
                except (TypeError, ValueError) as error:
                    raise type(error)(f"CPUAdam, parameter {index} of group {group_index}: {error}") from None
                step = counter.item() + 1
                if step not in constants:
                    constants[step] = _constants(group, step, float(grad_scale))
                largest = moments[2] if group["amsgrad"] else None
                tasks.append(Task(constants[step], param, moments[0], moments[1], largest, grad, copy))
                counters.append(counter)

        if tasks:
            kernels.adam(tasks, self.kernel)
            torch._foreach_add_(counters, _step_counter(1), alpha=1)
        return loss

    def _checked_state(
        self, param: Tensor, grad: Tensor, copy: Tensor | None, group: dict[str, Any]
    ) -> list[Tensor]:
        """The step counter, then the moments. They start at zero on a parameter's first step."""
        numel = param.numel()
        check(param, "the parameter", FLOATS)
        check(grad, "the gradient", FLOATS, numel)
        if copy is not None:
            check(copy, "the copy", FLOATS, numel)
        state = self.state[param]
        if "step" not in state:
            state["step"] = _step_counter(0)
        tensors = [state["step"]]
        dtype = _state_dtype(param, group)
        for name in _MOMENTS if group["amsgrad"] else _MOMENTS[:2]:
            if name not in state:
                state[name] = torch.zeros_like(param, dtype=dtype)
            check(state[name], name, (dtype,), numel)
            tensors.append(state[name])
        return tensors


def _state_dtype(param: Tensor, group: dict[str, Any]) -> torch.dtype:
    return torch.float32 if group["fp32_optimizer_states"] else param.dtype


def _step_counter(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def _constants(group: dict[str, Any], step: float, grad_scale: float) -> Constants:
    lr, decay = float(group["lr"]), float(group["weight_decay"])
    beta1, beta2 = map(float, group["betas"])
    decoupled, corrected = group["decoupled_weight_decay"], group["bias_correction"]
    return Constants(
        grad_scale=-grad_scale if group["maximize"] else grad_scale,
        l2=0.0 if decoupled else decay,
        shrink=lr * decay if decoupled else 0.0,
        one_minus_beta1=1 - beta1,
        beta2=beta2,
        one_minus_beta2=1 - beta2,
        # The moments start at zero, so early on they are too small by these factors.
        step_size=lr / (1 - beta1**step) if corrected else lr,
        rms_scale=1 / math.sqrt(1 - beta2**step) if corrected else 1.0,
        eps=float(group["eps"]),
    )
