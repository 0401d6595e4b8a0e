"""A rank that SIGSTOP holds is reported as stopped, not as dead or slow."""

import os
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests.files import runs


def stop_the_last_rank():
    engine = runs.start(torch.nn.Linear(4, 4))
    with zl.trace(engine):
        runs.step(engine)
        dist.barrier()
        if dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        runs.step(engine)


@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.exhaustive), 2])
def test_the_error_and_the_trace_name_the_stopped_rank(size):
    with pytest.raises(zl.RankError, match=f"rank {size - 1} has been stopped for") as caught:
        zl.launch(stop_the_last_rank, ranks=size, device="cpu", timeout=1.5)
    assert caught.value.rank == size - 1
    [finding] = zl.diagnose(caught.value.trace).findings
    assert (finding.check, finding.step, finding.ranks) == ("unfinished", 1, (size - 1,))
    assert f"rank {size - 1} was stopped" in finding.message


@pytest.fixture
def pool():
    """Not the shared ranks, which are woken before every call."""
    with zl.Ranks(2, device="cpu") as ranks:
        yield ranks


def test_a_rank_that_was_stopped_while_idle_keeps_its_variables(pool):
    pool["kept"] = 7
    process = psutil.Process(pool.run(os.getpid)[1])
    process.suspend()
    try:
        while process.status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        with pytest.raises(zl.RankError, match=f"rank 1 is stopped.*kill -CONT {process.pid}"):
            pool["kept"]
    finally:
        process.resume()
    assert pool["kept"] == [7, 7]
