"""Code that is compiled for a GPU cannot run on a virtual one. Each kind is refused by name."""

import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import nn

from zmoe_lab.device.observer import call_site, is_library


def refuse(what: str, remedy: str = "Use the library's plain PyTorch code for this run") -> NoReturn:
    raise NotImplementedError(f"Virtual CUDA cannot run {what}: that takes a real GPU. {remedy}.")


def refuse_operator(op: Any, *args: Any, **kwargs: Any) -> NoReturn:
    refuse(f"the compiled operator {op}")


def refuse_graphs(*args: Any, **kwargs: Any) -> NoReturn:
    refuse("CUDA graphs", "Call the model directly for this run")


def eager(compile: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` still returns its wrapper, with `_orig_mod`, but the wrapper compiles nothing."""

    def compile_nothing(*args: Any, **kwargs: Any) -> Any:
        torch.compiler.set_stance("force_eager")
        # Libraries decorate functions as they are imported, most of which a script never calls.
        if (args and isinstance(args[0], nn.Module)) or not is_library(call_site()):
            warnings.warn(
                "On virtual CUDA, torch.compile runs the code eagerly. Compiled code on a GPU would launch "
                "fewer kernels, and may keep fewer activations.",
                stacklevel=2,
            )
        return compile(*args, **kwargs)

    return compile_nothing


def refuse_triton_kernels(jit: ModuleType) -> None:
    def run(kernel: Any, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(f"the Triton kernel {kernel.fn.__module__}.{kernel.fn.__name__}")

    jit.JITFunction.run = run
    # An autotuner asks the driver for a timer before it runs the kernel, so stop at `kernel[grid]`.
    jit.KernelInterface.__getitem__ = lambda kernel, grid: run(_innermost(kernel, jit.JITFunction))


def _innermost(kernel: Any, kind: type) -> Any:
    return kernel if isinstance(kernel, kind) else _innermost(kernel.fn, kind)


def refuse_cuda_sources(extensions: ModuleType) -> None:
    """`torch.utils.cpp_extension` goes on building extensions for the host."""
    build = extensions._jit_compile

    def build_for_host(name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if any(
            Path(file).suffix in (".cu", ".cuh")
            for file in ([sources] if isinstance(sources, str) else sources)
        ):
            refuse(f"the CUDA extension {name}")
        return build(name, sources, *args, **kwargs)

    vars(extensions)["_jit_compile"] = build_for_host
