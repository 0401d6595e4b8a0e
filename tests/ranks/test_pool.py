"""Ranks that keep their variables."""

import threading
import time

import psutil
import pytest
import torch.distributed as dist

import zmoe_lab as zl


@pytest.fixture
def pair():
    with zl.Ranks(2, device="cpu") as ranks:
        ranks.execute("import os, time, torch, torch.distributed as dist; kept = 10 + rank")
        yield ranks


def interrupt_once_started(ranks, marker):
    def wait_and_interrupt():
        while not marker.exists():
            time.sleep(0.01)
        ranks.interrupt()

    ranks["marker"] = marker
    threading.Thread(target=wait_and_interrupt, daemon=True).start()


def test_variables_stay_and_travel(pair, capsys):
    pair["extra"] = 100
    pair.execute("class Box: pass\nbox = Box()\nbox.value = kept + extra\nbox.value")
    assert capsys.readouterr().out == "[rank 0] 110\n[rank 1] 111\n"
    assert [box.value for box in pair["box"]] == [110, 111]
    pair.execute("kept;")
    assert capsys.readouterr().out == ""


def test_mistakes_that_block_nobody_cost_no_variables(pair):
    with pytest.raises(SyntaxError):
        pair.execute("def broken(:")
    with pytest.raises(zl.RankError, match=r"rank 0 \(as did rank 1\) raised NameError") as caught:
        pair.execute("dist.barrier()\nprint(typo)")
    assert "print(typo)" in caught.value.traceback
    with pytest.raises(zl.RankError, match="rank 1 raised ZeroDivisionError"):
        pair.execute("1 / (1 - rank)")
    with pytest.raises(zl.RankError, match="no cell has set 'absent'"):
        pair["absent"]
    assert pair["kept"] == [10, 11]


@pytest.mark.parametrize("wait", ["dist.barrier()", "work = dist.barrier(async_op=True)"])
def test_ranks_out_of_step_start_again(pair, wait):
    with pytest.raises(zl.RankError, match="rank 1 raised") as caught:
        pair.execute(f"1 / (1 - rank)\n{wait}")
    assert "no variables" in caught.value.__notes__[0]
    pair.execute("import torch\ntorch.distributed.barrier()\nfresh = 'kept' not in globals()")
    assert pair["fresh"] == [True, True]


@pytest.mark.parametrize("body", ["time.sleep(600)", "dist.all_reduce(torch.ones(9)); time.sleep(rank / 99)"])
def test_an_interrupt_keeps_the_variables(pair, tmp_path, body):
    interrupt_once_started(pair, tmp_path / "started")
    with pytest.raises(KeyboardInterrupt):
        pair.execute(f"while True:\n    marker.touch()\n    {body}")
    pair.execute("total = torch.tensor(kept); dist.all_reduce(total)")
    assert pair["total"] == [21, 21]


def test_a_rank_that_died_between_cells_is_replaced(pair):
    victim = psutil.Process(pair.run(lambda: psutil.Process().pid)[1])
    victim.kill()
    assert pair._world.running[1].has_ended(within=10)
    with pytest.warns(UserWarning, match="Rank 1 died while idle"):
        assert pair["rank"] == [0, 1]


def test_restart_and_close(pair):
    pair.execute("pid = os.getpid()")
    old = pair["pid"]
    pair.restart()
    assert not any(map(psutil.pid_exists, old))
    assert pair["rank"] == [0, 1]
    pair.close()
    with pytest.raises(RuntimeError, match="closed"):
        pair.run(int)


def test_forgotten_ranks_end():
    pids = list(zl.Ranks(2, device="cpu").run(lambda: psutil.Process().pid))
    assert not any(map(psutil.pid_exists, pids))


def test_each_call_resumes_when_the_slowest_rank_was_done():
    def pretend_to_be_busy():
        accelerator, rank = zl.device.current(), dist.get_rank()
        accelerator.idle_us = lambda: [7.0, 30.0][rank]
        accelerator.resume_at = lambda time_us: setattr(accelerator, "resumed_us", time_us)

    with zl.Ranks(2, device="cpu") as ranks:
        ranks.run(pretend_to_be_busy)
        assert list(ranks.run(lambda: zl.device.current().resumed_us)) == [30.0, 30.0]
        ranks.restart()
        assert ranks._world._idle_us == 0
