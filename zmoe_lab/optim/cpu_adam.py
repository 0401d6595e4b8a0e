"""Adam and AdamW for tensors in host memory, in one pass."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from zmoe_lab.optim import kernels
from zmoe_lab.optim.kernels import MOMENTS, Constants, RefusedError, Tasks

Update = Callable[[Iterable[Tensor]], None]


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
                for name in saved.keys() & MOMENTS if dtype != param.dtype else ():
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
        in_batches: Callable[[Update], None] | None = None,
    ) -> Any:
        """Updates every parameter that has a gradient.

        `grads` maps a parameter to an fp32, bf16 or fp16 gradient to use in place of its `.grad`.
        Each gradient is multiplied by `grad_scale` as it is read, and is left as it was.
        `copies` maps a parameter to a tensor that receives the new weight in its own dtype.
        `in_batches` gets a function that updates some of the parameters. It can call that for one batch
        after another, and send each on its way meanwhile. Those that it leaves out are updated last.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # Check everything before changing anything, so that an error leaves no step half taken.
        counters: list[Tensor] = []
        planned = [
            tasks
            for number in range(len(self.param_groups))
            if (tasks := self._plan(number, grads or {}, float(grad_scale), copies or {}, counters))
        ]
        if counters:
            torch._foreach_add_(counters, _step_counter(1), alpha=1)

        def update(params: Iterable[Tensor]) -> None:
            ids = list(map(id, params))
            for tasks in planned:
                tasks.run([tasks.left.pop(one) for one in ids if one in tasks.left], self.kernel)

        if in_batches is not None:
            in_batches(update)
        for tasks in planned:
            tasks.run(list(tasks.left.values()), self.kernel)
        return loss

    def _plan(
        self, number: int, grads: Mapping[Tensor, Tensor], grad_scale: float, copies: Mapping[Tensor, Tensor],
        counters: list[Tensor],
    ) -> Tasks | None:  # fmt: skip
        """The tasks of the group's parameters that have a gradient. Their step counters go in `counters`."""
        group = self.param_groups[number]
        found = [grads.get(p, p.grad) if grads else p.grad for p in group["params"]]
        places = [place for place, grad in enumerate(found) if grad is not None]
        if not places:
            return None
        params, names = [group["params"][place] for place in places], MOMENTS[: 3 if group["amsgrad"] else 2]
        states = [self.state[param] for param in params]
        dtypes = (
            [torch.float32] * len(params) if group["fp32_optimizer_states"] else [p.dtype for p in params]
        )
        new = [i for i, state in enumerate(states) if "step" not in state or names[-1] not in state]
        for i in new:  # the moments start at zero
            states[i].setdefault("step", _step_counter(0))
            for name in (name for name in names if name not in states[i]):
                states[i][name] = torch.zeros_like(params[i], dtype=dtypes[i])

        counters += (own := [state["step"] for state in states])
        steps = list(map(Tensor.item, own))
        distinct = {step: which for which, step in enumerate(set(steps))}  # a parameter may have missed some
        try:
            return Tasks(
                constants=[_constants(group, step + 1, grad_scale) for step in distinct],
                which=[distinct[step] for step in steps],
                weights=params,
                grads=[found[place] for place in places],
                copies={i: copies[p] for i, p in enumerate(params) if p in copies} if copies else {},
                moments=[[state[name] for state in states] for name in names],
                moment_dtypes=dtypes,
            )
        except RefusedError as refused:
            i, error = refused.args
            # From this parameter on, new moments may have a layout or a device that is refused.
            for j in (j for j in new if j >= i and not steps[j]):
                states[j].clear()
            raise type(error)(f"CPUAdam, parameter {places[i]} of group {number}: {error}") from None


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
