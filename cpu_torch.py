"""For the Makefile: on Linux with no GPU, install torch's CPU build before anything asks for torch.

The build on PyPI brings several GB of CUDA. This only saves that download, so it never fails: whenever it
cannot help, the ordinary install that follows takes PyPI's build.

    python cpu_torch.py INDEX_URL [PIP OPTIONS...]
"""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import threading
import urllib.request

PATIENCE_S = 3  # for the index to answer at all
SILENCE_S = 15  # for a download that has stopped


def has_nvidia_gpu() -> bool:
    driver_files = ("/dev/nvidiactl", "/proc/driver/nvidia/version", "/usr/lib/wsl/lib/libcuda.so")
    return bool(shutil.which("nvidia-smi")) or any(map(os.path.exists, driver_files))


def lists_cpu_builds(index: str) -> bool:
    """It asks in a thread, since no timeout covers a name lookup, or a server that answers very slowly."""
    found = threading.Event()

    def ask() -> None:
        with contextlib.suppress(Exception), urllib.request.urlopen(f"{index}/torch/") as page:
            if b"torch-" in page.read(4096):  # a hotel's login page also answers
                found.set()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PATIENCE_S)
    return found.is_set()


def main(index: str, *pip_options: str) -> None:
    index = index.rstrip("/")
    offline = os.environ.get("PIP_NO_INDEX", "").lower() in ("1", "true", "yes", "on")
    if sys.platform != "linux" or not index or offline or importlib.util.find_spec("torch"):
        return
    if has_nvidia_gpu():
        return
    if not lists_cpu_builds(index):
        print(f"{index} does not answer, so torch comes from pip's usual index.")
        return
    print(f"This machine has no NVIDIA GPU, so torch's CPU build comes from {index}.", flush=True)
    # Its dependencies come later, from the usual index: this one lacks most of the pinned versions.
    options = ["--no-deps", "--only-binary=:all:", "--no-input", "--retries=1", f"--timeout={SILENCE_S}"]
    pip = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--index-url", index]
    if subprocess.run([*pip, *options, *pip_options, "torch"]).returncode:
        print("That did not work, so torch comes from pip's usual index.")


if __name__ == "__main__":
    main(*sys.argv[1:])
