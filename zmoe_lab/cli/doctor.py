"""Check that this machine can run the lessons, and say how to mend what it cannot."""

import argparse
import os
import platform
import shlex
import shutil
import sys
import textwrap
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from zmoe_lab.cli import lab
from zmoe_lab.markup import escape_undecodable

LESSON_BYTES = 4 * 2**30  # the most that a lesson needs
LESSON_RANKS = 4
REINSTALL = "Install zmoe-lab again, in a new virtual environment."


class Caution(Exception):
    """The lessons will run, but less well."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if a check fails. A warning leaves the lessons working."


def run(options: argparse.Namespace) -> int:
    failed = 0
    for name, check, remedy in CHECKS:
        try:
            verdict, text = "ok", check()
        except Caution as caution:
            verdict, text = "warning", f"{caution}\n{remedy}"
        except Exception as error:  # whatever is broken, the checks after it still have something to say
            verdict, text = "FAILED", f"{str(error).strip() or type(error).__name__}\n{remedy}"
            failed += 1
        print(f"{verdict:<8}{name:<12}{textwrap.indent(text, ' ' * 20).lstrip()}", flush=True)
    print(f"\nChecks failed: {failed}." if failed else f"\nThis machine is ready. Next: {_next_command()}")
    return 1 if failed else 0


def _next_command() -> str:
    if folder := lab.copy_here():
        return f"zmoe-lab lab {shlex.quote(escape_undecodable(str(folder)))}"
    return "zmoe-lab lab, or `zmoe-lab lab FOLDER` if you have copied the lessons to a FOLDER elsewhere"


def _system() -> str:
    if not hasattr(os, "fork"):
        raise OSError(f"{platform.system()} cannot fork rank processes.")
    return f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"


def _packages() -> str:
    from packaging.requirements import Requirement

    try:
        requirements = metadata.requires("zmoe-lab") or []
    except metadata.PackageNotFoundError:
        raise Caution("zmoe_lab is on the path but not installed, so versions were not checked.") from None
    wrong = []
    for requirement in map(Requirement, requirements):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        try:
            version = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            wrong.append(f"{requirement.name} is missing")
            continue
        if not requirement.specifier.contains(version, prereleases=True):
            wrong.append(f"{requirement} is needed, and {version} is installed")
    if wrong:
        raise ImportError("; ".join(wrong) + ".")
    return f"torch {metadata.version('torch')}, and all others in range"


def _memory() -> str:
    import psutil

    free = psutil.virtual_memory().available
    text = f"{free / 2**30:.1f} GiB free, {os.cpu_count()} cores"
    if free < LESSON_BYTES:
        raise Caution(f"{text}; a lesson may need {LESSON_BYTES / 2**30:.0f} GiB.")
    return text


def _cpu_adam() -> str:
    from zmoe_lab.optim.kernels import AVAILABLE, FALLBACK

    if AVAILABLE[0] == FALLBACK:
        raise Caution("The C code is not built, so offload uses slower torch operations.")
    return f"the {AVAILABLE[0]} kernel"


def _sum_over_ranks(device: str) -> float:
    import torch
    import torch.distributed as dist

    weight = torch.ones(1, device=device, requires_grad=True)
    (weight * (dist.get_rank() + 1)).sum().backward()
    assert weight.grad is not None
    dist.all_reduce(weight.grad)
    return weight.grad.item()


def _ranks_on(device: str) -> str:
    from zmoe_lab.ranks import launch

    sums = list(launch(_sum_over_ranks, device, ranks=LESSON_RANKS, device=device, timeout=20))
    if sums != [sum(range(LESSON_RANKS + 1))] * LESSON_RANKS:
        raise ArithmeticError(f"The ranks summed 1 to {LESSON_RANKS} and got {sums}.")
    return f"{LESSON_RANKS} ranks on {device} summed their gradients over loopback"


def _jupyter() -> str:
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_core.paths import jupyter_path

    for name in ("@jupyter-widgets", "anywidget"):
        if not any(Path(folder, name).is_dir() for folder in jupyter_path("labextensions")):
            raise FileNotFoundError(f"JupyterLab cannot find its widget extension {name}, which views need.")
    # Jupyter takes a bare `python` to mean its own. Any other may lack this package.
    python = KernelSpecManager().get_kernel_spec("python3").argv[0]
    if os.sep in python and Path(shutil.which(python) or python).parent != Path(sys.executable).parent:
        raise Caution(f"The python3 kernel runs {python}, not {sys.executable}.")
    return f"JupyterLab {metadata.version('jupyterlab')} with widgets"


def _lessons() -> str:
    folder = lab.find_lessons()
    return f"{len(list(folder.glob('*.ipynb')))} in {folder}"


CHECKS: list[tuple[str, Callable[[], str], str]] = [
    ("system", _system, "On Windows, install WSL 2 (`wsl --install`) and work inside it."),
    ("packages", _packages, REINSTALL),
    ("memory", _memory, "Close other programs and notebooks."),
    (
        "CPUAdam",
        _cpu_adam,
        "Install a C compiler (macOS: `xcode-select --install`; Debian or Ubuntu: "
        "`sudo apt install gcc python3-dev`), then reinstall zmoe-lab.",
    ),
    ("ranks", lambda: _ranks_on("cpu"), "Let Python use 127.0.0.1 in your firewall or VPN."),
    ("lab device", lambda: _ranks_on("lab"), 'Install torch 2.13 to 2.16. Until then, pass device="cpu".'),
    (
        "Jupyter",
        _jupyter,
        f"Run: {sys.executable} -m pip install --force-reinstall --no-deps jupyterlab_widgets ipykernel",
    ),
    ("lessons", _lessons, REINSTALL),
]
