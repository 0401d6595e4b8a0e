"""Whatever happens to a rank, the caller learns which one and why, and the next launch works."""

import gc
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl
from zmoe_lab.ranks import job, worker


def failure(fn, ranks=3, device="cpu", **options):
    with pytest.raises(zl.RankError) as caught:
        zl.launch(fn, ranks=ranks, device=device, **options)
    assert list(zl.launch(dist.get_rank, ranks=2, device="cpu")) == [0, 1]
    return caught.value


def test_an_exception_comes_with_its_rank_and_traceback():
    def work():
        if dist.get_rank() == 2:
            raise KeyError("no such expert")
        dist.barrier()

    error = failure(work)
    assert error.rank == 2
    assert str(error).startswith("rank 2 raised KeyError: 'no such expert'")
    assert 'raise KeyError("no such expert")' in error.traceback
    assert __file__ in error.traceback
    assert "worker.py" not in error.traceback
    assert isinstance(error.exception, KeyError)
    assert error.trace is None


def test_an_exception_in_backward_on_lab():
    def work():
        x = torch.ones(2, device="lab", requires_grad=True)
        y = x * 2
        if dist.get_rank() == 1:
            y.register_hook(lambda grad: 1 / 0)
        y.sum().backward()
        dist.all_reduce(x.grad)

    error = failure(work, device="lab")
    assert (error.rank, type(error.exception)) == (1, ZeroDivisionError)


def test_a_full_device():
    def work():
        torch.ones(1 << (20 if dist.get_rank() == 1 else 2), device="lab")
        dist.barrier()

    error = failure(work, device=zl.Lab(capacity=1 << 20))
    assert error.rank == 1
    assert "OutOfMemoryError" in str(error)


@pytest.mark.parametrize(
    ("end", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), ["killed by SIGKILL", "out of memory"]),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), ["killed by SIGSEGV"]),
        (lambda: (os.write(2, b"giving up\n"), os._exit(7)), ["exited with code 7", "giving up"]),
        (lambda: exit(3), ["raised SystemExit: 3"]),
        (lambda: bytearray(1 << 60), ["raised MemoryError"]),
    ],
)
def test_the_rank_that_died_is_blamed_not_those_that_lost_it(end, words):
    def work():
        dist.barrier()
        if dist.get_rank() == 2:
            time.sleep(0.05)
            end()
        dist.all_reduce(torch.ones(4))

    error = failure(work)
    assert error.rank == 2
    assert all(word in str(error) for word in words)
    assert "Connection" not in str(error)


def test_a_collection_while_a_rank_is_watched_does_not_crash_it():
    # Neither allocates, so every collection falls to the watcher. Each overwrites the other's frames.
    def narrow(depth):
        return narrow(depth - 1) if depth else time.sleep(0.0002)

    def wide(depth, a=0, b=0, c=0, d=0, e=0, f=0, g=0, h=0):
        return wide(depth - 1) if depth else time.sleep(0.0002)

    def work():
        kept = []

        def slow_collection(*_):
            time.sleep(0.001)  # lets the main thread run, as freeing a tensor does
            kept.extend(set() for _ in range(5))  # and the next allocation collects again

        worker.PULSE_SECONDS = 0.001
        gc.callbacks.append(slow_collection)
        gc.set_threshold(1)
        for _ in range(1000):
            narrow(20)
            wide(20)
        gc.callbacks.clear()
        return {thread.name for thread in threading.enumerate()}

    assert "zmoe pulse" in zl.launch(work, ranks=1, device="cpu")[0]


def test_watching_a_rank_leaves_its_collector_as_it_was():
    before = gc.isenabled(), gc.get_threshold()
    assert __file__ in [file for file, _, _ in worker._main_stack()]
    assert (gc.isenabled(), gc.get_threshold()) == before


def test_a_rank_that_never_joins():
    def work():
        dist.barrier()
        if dist.get_rank() == 1:
            time.sleep(600)  # lost in thought
        dist.all_reduce(torch.ones(5), async_op=True).wait()

    error = failure(work, timeout=1)
    assert error.rank == 1
    assert "Rank 1 never joined all_reduce of 5 × float32" in str(error)
    assert "rank 1 is busy at" in str(error)
    assert "time.sleep(600)  # lost in thought" in str(error)
    assert "dist.barrier()" in str(error)
    assert "larger `timeout=`" in str(error)


def test_a_deadlock_is_reported_long_before_the_timeout(monkeypatch):
    monkeypatch.setattr(job, "DEADLOCK_SECONDS", 1.0)

    def work():
        groups = [dist.new_group([0, 1, 2]) for _ in range(6)]  # idle groups use a little time each
        if dist.get_rank() != 2:
            dist.all_reduce(torch.ones(5, device="lab"), group=groups[0])

    error = failure(work, device="lab", timeout=3600)
    assert error.rank == 2
    assert "rank 2 has returned" in str(error)
    assert "rank 0 is waiting at" in str(error)


def test_ranks_that_call_different_collectives():
    def work():
        if dist.get_rank() == 2:
            dist.broadcast(torch.ones(4), 0)
        else:
            dist.all_reduce(torch.ones(4))

    error = failure(work, timeout=1)
    assert error.rank == 2
    assert "rank 2 called broadcast of 4 × float32 and ranks 0, 1 all_reduce" in str(error)
    assert "dist.broadcast(torch.ones(4), 0)" in str(error)


def test_a_group_that_only_its_members_make():
    error = failure(lambda: dist.get_rank() == 0 and dist.new_group([0, 1]), timeout=0.5)
    assert "Every rank must call `new_group`" in str(error)


def test_mismatched_sizes_are_explained_although_gloo_aborts():
    def work():
        for _ in range(100):  # more than the journal holds
            dist.barrier()
        dist.all_reduce(torch.ones(4000 if dist.get_rank() == 1 else 8))

    error = failure(work, timeout=5)
    assert error.rank == 1
    assert "call 101 of" in str(error)
    assert "rank 1 called all_reduce of 4000 × float32 and ranks 0, 2 all_reduce of 8" in str(error)


def test_a_launch_inside_a_rank_asks_for_the_main_guard():
    error = failure(lambda: zl.launch(int, ranks=1), ranks=1)
    assert 'if __name__ == "__main__":' in str(error)


@pytest.mark.parametrize("mistake", ["absent", "other order"])
def test_a_hang_that_blocks_the_host_on_a_later_line_as_under_nccl(mistake):
    def work():
        lock = threading.Lock()

        class Loss:
            item = lock.acquire  # the second call blocks in C, as a wait for a GPU does

        Loss.item()
        groups = [dist.new_group(), dist.new_group()]
        if mistake == "absent" and dist.get_rank() == 0:
            dist.all_reduce(torch.ones(5), async_op=True)  # NCCL's call returns at once
            print(any(map(Loss.item, [True])))  # any line may need the GPU
        elif mistake == "other order":  # every rank has started both, so their journals agree
            worker.Worker.current.uses_nccl = True
            for group in groups[:: 1 - 2 * dist.get_rank()]:
                dist.all_reduce(torch.ones(5), group=group, async_op=True)
            Loss.item()  # the deadlock

    error = failure(work, ranks=2, timeout=1)
    assert "The ranks hang" in str(error)
    if mistake == "absent":
        assert (error.rank, "Rank 1 never joined all_reduce of 5" in str(error)) == (1, True)
    else:
        assert str(error).count("Loss.item()  # the deadlock") == 2
