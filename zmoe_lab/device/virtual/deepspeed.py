"""DeepSpeed on virtual CUDA. It takes its CUDA code path, and only its compiled operators are replaced.

FusedAdam and CPUAdam keep their Python classes, and torch's fused Adam does their kernels' arithmetic.
"""

from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from zmoe_lab.device.base import Accelerator
from zmoe_lab.device.virtual.compiled import refuse

BUILDER_MODULES = ("deepspeed.ops.op_builder.builder", "op_builder.builder")  # the second is a clone's
_FUSED_PASSES = 7  # Adam reads the weight, the gradient and two moments, and writes three of them
_NO_CORRECTION = 1e9  # after this many steps, bias correction changes nothing


def _adam(
    tensors: Sequence[Sequence[Tensor]], lr: float, beta1: float, beta2: float, eps: float, step: int,
    adamw: bool, bias_correction: bool, weight_decay: float,
) -> None:  # fmt: skip
    grads, params, means, squares = ([one.detach() for one in some] for some in tensors)
    steps = [torch.tensor(float(step if bias_correction else _NO_CORRECTION), device="cpu")] * len(params)
    update: Any = torch._fused_adamw_ if adamw else torch._fused_adam_
    update(
        params, grads, means, squares, [], steps, lr=lr, beta1=beta1, beta2=beta2, weight_decay=weight_decay,
        eps=eps, amsgrad=False, maximize=False,
    )  # fmt: skip


class CpuAdam:
    """What `CPUAdamBuilder().load()` returns."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._is_adamw: dict[int, bool] = {}

    def create_adam(self, number: int, *settings: Any) -> None:
        self._is_adamw[number] = settings[5]

    def destroy_adam(self, number: int) -> None:
        self._is_adamw.pop(number, None)

    def adam_update(
        self, number: int, step: int, lr: float, beta1: float, beta2: float, eps: float, weight_decay: float,
        bias_correction: bool, param: Tensor, grad: Tensor, mean: Tensor, square: Tensor,
    ) -> None:  # fmt: skip
        given = grad, param, mean, square
        with self._accelerator.host_work("DeepSpeedCPUAdam", _FUSED_PASSES * param.nbytes):
            wide = [one.float() for one in given]  # the kernel computes in fp32, whatever it stores
            adamw = self._is_adamw[number]
            _adam([[one] for one in wide], lr, beta1, beta2, eps, step, adamw, bias_correction, weight_decay)
            for stored, computed in zip(given[1:], wide[1:], strict=True):
                if stored is not computed:
                    stored.copy_(computed)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse(f"{name} of DeepSpeed's compiled CPUAdam", "Use its plain step for this run")


def replace_builders(accelerator: Accelerator, builders: ModuleType) -> None:
    equivalents = {
        "fused_adam": SimpleNamespace(multi_tensor_adam=lambda chunk, overflow, *rest: _adam(*rest)),
        "cpu_adam": CpuAdam(accelerator),
    }

    build = builders.OpBuilder.load

    def load(builder: Any, *args: Any, **kwargs: Any) -> Any:
        if builder.name in equivalents:
            return equivalents[builder.name]
        if any(source.endswith(".cu") for source in builder.sources()):
            refuse(f"DeepSpeed's compiled operator {builder.name}", "Switch that feature off for this run")
        return build(builder, *args, **kwargs)

    builders.OpBuilder.load = load
    # On import, DeepSpeed asks each builder whether it would work, and some of them run nvcc to find out.
    release = tuple(map(int, str(torch.version.cuda).split(".")))
    vars(builders)["installed_cuda_version"] = lambda name="": release
