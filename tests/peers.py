"""Finds, installs and imports the DeepSpeed releases that tests and benchmarks compare with."""

import importlib.machinery
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path

LATEST = "0.19.8"


def deepspeed_path(version=LATEST):
    """A folder that holds this release, under $ZMOE_PEERS or build/peers. It is installed on first use."""
    root = Path(os.environ.get("ZMOE_PEERS") or Path(__file__).parents[1] / "build" / "peers").resolve()
    folder = root / version
    if not (folder / "deepspeed").is_dir():
        root.mkdir(parents=True, exist_ok=True)
        # Install beside the folder and rename, so that an interrupted install is never taken for a whole one.
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            target = Path(scratch) / version
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(target)]
            environment = {name: value for name, value in os.environ.items() if name != "DS_ACCELERATOR"}
            subprocess.run([*pip, f"deepspeed=={version}"], check=True, env=environment)
            if not (folder / "deepspeed").is_dir():  # another process may have been quicker
                target.rename(folder)
    return folder


def import_deepspeed(version=LATEST):
    """Imports this release, set up for the CPU and gloo. A process can hold only one release.

    With 0.18, call `engine.step()` under `torch.no_grad()`.
    """
    if loaded := sys.modules.get("deepspeed"):
        if loaded.__version__.split("+")[0] != version:
            raise RuntimeError(f"DeepSpeed {loaded.__version__} is loaded; use a new process for {version}")
        return loaded
    sys.path.insert(0, str(deepspeed_path(version)))
    os.environ["DS_ACCELERATOR"] = "cpu"
    # DeepSpeed compiles its CPUAdam on first use, with the ninja that lies beside this Python.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    release = tuple(map(int, version.split(".")[:2]))
    if release <= (0, 15):
        os.environ.setdefault("LOCAL_SIZE", "1")  # or else it asks numactl
    if release <= (0, 14):
        return _import_old_release()
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # saves a slow build
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch emulates it on any CPU
    return deepspeed


def _import_old_release():
    """Gives 0.12 to 0.14 what they expect of torch, NumPy and Intel's packages. No arithmetic changes."""
    import numpy
    import torch
    from torch.distributed.elastic.agent.server import api

    for name in ("intel_extension_for_pytorch", "oneccl_bindings_for_pytorch"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__spec__ = importlib.machinery.ModuleSpec(name, None)
    api.log, api._get_socket_with_port = api.logger, None
    numpy.BUFSIZE = 8192

    import deepspeed

    def by_type(tensors):  # the original expects type names such as "torch.cpu.FloatTensor"
        names = sorted({tensor.type() for tensor in tensors})
        return [(name, [tensor for tensor in tensors if tensor.type() == name]) for name in names]

    deepspeed.get_accelerator()._communication_backend_name = "gloo"
    if deepspeed.__version__.startswith("0.12."):
        deepspeed.runtime.engine.split_half_float_double_sparse = by_type
    # Its top-2 noise has no switch.
    deepspeed.moe.sharded_moe.gumbel_rsample = lambda shape, device: torch.zeros(shape)
    # gloo writes into views of a leaf.
    zero = deepspeed.runtime.zero.stage_1_and_2
    zero.all_gather_dp_groups = torch.no_grad()(zero.all_gather_dp_groups)
    return deepspeed
