"""Ranks for the tests that need a GPU. One GPU is enough for any number of them."""

import os

import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl

needs_gpu = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def pose_as_a_host():
    """NCCL refuses two ranks of one host on the same GPU. Between hosts, it uses sockets: here, loopback."""
    os.environ["NCCL_HOSTID"] = f"rank{dist.get_rank()}"


@pytest.fixture(scope="module")
def gpu_ranks():
    pools = {}

    def get(n):
        shared = n > torch.cuda.device_count()
        if n not in pools:
            pools[n] = zl.Ranks(n, device="cuda:0" if shared else "cuda")
        if shared:
            pools[n].run(pose_as_a_host)  # each time, because ranks that a test broke have started again
        return pools[n]

    yield get
    for pool in pools.values():
        pool.close()
