"""Fixtures for every area."""

from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import zmoe_lab as zl
from tests.gpus import gpu_ranks  # noqa: F401

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=50,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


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
            pools[key] = zl.Ranks(n, device=device)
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
