"""Ranks for the tests that need a GPU. One GPU is enough for any number of them.

With no GPU they run on strict virtual CUDA.
"""

import importlib.util
import os

import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl

needs_virtual_cuda = pytest.mark.skipif(
    bool(torch.version.cuda), reason="virtual CUDA needs torch's CPU build"
)


def needs(*packages):
    """For a test that `make test-gpu` may have to skip, since it installs nothing."""
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"NOT RUN: this Python lacks {', '.join(missing)}")


def pose_as_a_host():
    """NCCL refuses two ranks of one host on the same GPU. Between hosts, it uses sockets: here, loopback."""
    os.environ["NCCL_HOSTID"] = f"rank{dist.get_rank()}"


@pytest.fixture(scope="module")
def gpu_ranks(ranks):
    pools = {}

    def get(n):
        if not torch.cuda.is_available():
            if torch.version.cuda:
                pytest.skip("needs a GPU, or torch's CPU build for virtual CUDA")
            return ranks(n, zl.Lab(strict=True, cuda=True))
        shared = n > torch.cuda.device_count()
        if n not in pools:
            pools[n] = zl.Ranks(n, device="cuda:0" if shared else "cuda")
        if shared:
            pools[n].run(pose_as_a_host)  # each time, because ranks that a test broke have started again
        return pools[n]

    yield get
    for pool in pools.values():
        pool.close()
