"""`make test-gpu`: the `cuda` tests on a real GPU, within 8 minutes, with the packages that are there.

This is also the pytest plugin that keeps the time. Other options go on to pytest.
"""

import importlib.util
import signal
import subprocess
import sys
import time
from pathlib import Path

LIMIT_S = 470  # the run is ended here, whatever it is doing
LAST_START_S = 390  # no test of the large matrix starts after this

_REPOSITORY = Path(__file__).parents[2]
_NEEDED = ("torch", "pytest", "cloudpickle", "numpy", "pandas", "pyarrow", "psutil")
_began = time.monotonic()


def files():
    """By name, because other files import packages that need not be there."""
    found = [
        file for file in _REPOSITORY.glob("tests/**/test_*.py") if "pytest.mark.cuda" in file.read_text()
    ]
    return sorted(found, key=lambda file: (file.parent != Path(__file__).parent, file))  # comparisons first


def why_not():
    if missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
        return f"{sys.executable} lacks {', '.join(missing)}. Name another Python: make test-gpu PYTHON=..."
    import torch

    if not torch.cuda.is_available():
        cause = "sees no GPU" if torch.version.cuda else "is a build without CUDA"
        return (
            f"torch {torch.__version__} {cause}. Run this on a machine with an NVIDIA GPU. Without one, "
            '`make test ARGS="-m cuda"` runs the same tests on virtual CUDA.'
        )
    return None


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: bool(item.get_closest_marker("exhaustive")))


def pytest_runtest_setup(item):
    import pytest

    if item.get_closest_marker("exhaustive") and time.monotonic() - _began > LAST_START_S:
        pytest.skip("NOT RUN, for lack of time. Choose it with ARGS='-k ...'")


def run_pytest(options, limit_s):
    command = [sys.executable, "-u", "-m", "pytest", "-p", "tests.hardware.run", "-p", "no:cacheprovider"]
    command += ["-m", "cuda", "-rfEs", "--tb=short", "-v", *options, *map(str, files())]
    pytest = subprocess.Popen(command, cwd=_REPOSITORY)
    try:
        return pytest.wait(limit_s)
    except subprocess.TimeoutExpired:
        pytest.send_signal(signal.SIGINT)  # so that it closes its ranks and reports the failures so far
        try:
            pytest.wait(8)
        except subprocess.TimeoutExpired:
            pytest.kill()
        print(f"make test-gpu: stopped after {limit_s:.0f} s. The last test that is named above did not end.")
        return 1


if __name__ == "__main__":
    if why := why_not():
        sys.exit(f"make test-gpu: {why}")
    sys.exit(run_pytest(sys.argv[1:], LIMIT_S - (time.monotonic() - _began)))
