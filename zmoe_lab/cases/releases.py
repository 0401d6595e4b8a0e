"""Fetch and import a given release of DeepSpeed, leaving the user's environment as it is."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# What DeepSpeed imports beyond our own dependencies, and the packages that have it.
_IMPORTS = {"cpuinfo": "py-cpuinfo", "einops": "einops", "hjson": "hjson", "setuptools": "setuptools"}


def cache_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("ZMOE_PEERS") or cache / "zmoe_lab" / "peers").resolve()


def fetch(version: str, root: Path) -> list[Path]:
    """The folders that this release needs on `sys.path`, its own first. pip fills them on first use."""
    folders = [_install(f"deepspeed=={version}", "deepspeed", root / version)]
    missing = [module for module in _IMPORTS if not importlib.util.find_spec(module)]
    return folders + [_install(_IMPORTS[module], module, root / module) for module in missing]


def _install(requirement: str, module: str, folder: Path) -> Path:
    if (folder / module).is_dir():
        return folder
    print(f"Fetching {requirement} with pip into {folder}.", file=sys.stderr, flush=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Install beside the folder and rename, so that an interrupted install is never taken for a whole one.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        target = Path(scratch) / folder.name
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(target)]
        # DeepSpeed's own variables would make it compile kernels as it installs.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("DS_")}
        done = subprocess.run([*pip, requirement], env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(
                f"pip could not fetch {requirement}:\n{done.stderr.strip()[-1000:]}\nCheck the network, or "
                f"install it yourself: pip install --no-deps --target {folder} {requirement}"
            )
        if not (folder / module).is_dir():  # another process may have been quicker
            target.rename(folder)
    return folder


def series(version: str) -> tuple[int, ...]:
    """Such as (0, 13)."""
    return tuple(map(int, version.split(".")[:2]))


def import_release(version: str, folders: list[Path]) -> Any:
    """Import it from the folders that `fetch` gave. A process can hold only one release."""
    if loaded := sys.modules.get("deepspeed"):
        if loaded.__version__.split("+")[0] != version:
            raise RuntimeError(f"DeepSpeed {loaded.__version__} is loaded; use a new process for {version}")
        return loaded
    sys.path[:0] = map(str, folders)
    if series(version) <= (0, 14):
        _restore_old_names()
    return importlib.import_module("deepspeed")


def _restore_old_names() -> None:
    """Give 0.12 to 0.14 what they expect of torch and NumPy. No arithmetic changes."""
    import numpy
    from torch.distributed.elastic.agent.server import api

    vars(api).update(log=api.logger, _get_socket_with_port=None)
    vars(numpy).update(BUFSIZE=8192)
