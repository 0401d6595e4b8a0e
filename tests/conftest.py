"""Fixtures for every area."""

import compileall
import gc
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import zmoe_lab as zl
from tests.gpus import gpu_ranks  # noqa: F401
from tests.preloading import preload

with suppress(ModuleNotFoundError):  # `make test-gpu` installs nothing
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick",
        derandomize=True,
        max_examples=50,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    settings.load_profile("quick")

torch.set_num_threads(1)  # the tensors are tiny, and a second thread would spin on a core that ranks need
# For the processes that tests start. A lone rank has a thread per core, and they would spin for each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
preload("pytest")  # a rank imports the file of the function that it runs
# A shell's background job starts with Ctrl-C ignored, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    """Under PYTHONDONTWRITEBYTECODE, which container images set, each rank would compile what it imports."""
    if sys.dont_write_bytecode and not hasattr(config, "workerinput"):
        for folder in (Path(zl.__file__).parent, Path(__file__).parent):
            compileall.compile_dir(folder, quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collection imports stays for good, so the garbage collector need never look through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


class SharedRanks(zl.Ranks):
    """Ranks that are paused between calls.

    gloo polls in a thread per process group. Left running, the idle ranks of one test process take
    a fifth of a core.
    """

    def _call(self, *args, **options):
        self._signal(signal.SIGCONT)
        try:
            return super()._call(*args, **options)
        finally:
            self._signal(signal.SIGSTOP)

    def restart(self):
        self._signal(signal.SIGCONT)
        super().restart()

    def close(self):
        self._signal(signal.SIGCONT)
        super().close()

    def _signal(self, number):
        if self._world.kind == "cuda":  # NCCL's watchdog would take a long pause for a hang
            return
        for process in self._world.running:
            if not process.has_ended():
                with suppress(ProcessLookupError):
                    os.kill(process.pid, number)


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n).run(fn, *args)` runs on processes that all tests share, on a strict `lab` by default.

    Ranks that a test breaks start again by themselves. A test that patches them must undo it.
    """
    pools = {}

    def get(n, device=None):
        device = zl.Lab(strict=True) if device is None else device
        key = n, repr(device)
        if key not in pools:
            pools[key] = SharedRanks(n, device=device)
        return pools[key]

    yield get
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real texts, configs and profiles, which is not part of the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"needs the data files in {folder}")
    return folder
