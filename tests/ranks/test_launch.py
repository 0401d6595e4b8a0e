"""A healthy launch: what goes out, what comes back, and what is shown meanwhile."""

import importlib.util
import os
import sys
import threading
import time
import warnings

import psutil
import pytest
import torch
import torch.distributed as dist
from tqdm import tqdm

import zmoe_lab as zl
from zmoe_lab.ranks.forkserver import PRELOAD
from zmoe_lab.ranks.output import Console


def test_a_closure_runs_on_real_ranks():
    factor = 10

    def work(offset):
        total = torch.tensor([dist.get_rank() * factor + offset])
        dist.all_reduce(total)
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        return total.item(), [os.environ[name] for name in names], os.getpid(), torch.get_num_threads()

    run = zl.launch(work, 1, ranks=3, device="cpu")
    totals, environments, pids, threads = zip(*run, strict=True)
    assert totals == (33, 33, 33)
    assert environments == tuple([str(r), str(r), "3", "3"] for r in range(3))
    assert len({*pids, os.getpid()}) == 4
    assert sum(threads) <= max(3, os.cpu_count())
    assert not any(map(psutil.pid_exists, pids))


def test_ranks_see_the_parent_as_it_is_now(tmp_path, monkeypatch):
    zl.launch(int, ranks=1, device="cpu")  # so that the fork server is older than the changes
    (tmp_path / "written_late.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SET_LATE", "yes")
    monkeypatch.delenv("HOME", raising=False)

    def look():
        return os.getcwd(), os.getenv("SET_LATE"), os.getenv("HOME"), __import__("written_late").ANSWER

    assert zl.launch(look, ranks=1, device="cpu")[0] == (str(tmp_path), "yes", None, 42)


def test_unseeded_ranks_draw_different_numbers():
    def draw():
        import numpy

        return torch.rand(1).item(), numpy.random.rand()

    first, second = zl.launch(draw, ranks=2, device="cpu")
    assert first[0] != second[0]
    assert first[1] != second[1]


def test_device_tensors_come_back_on_the_host(ranks):
    def work():
        layer = torch.nn.Linear(2, 1).to("lab")
        return {"x": torch.arange(3.0, device="lab") * 2, "layer": layer, "where": layer.weight.device}

    result = ranks(2).run(work)[1]
    assert torch.equal(result["x"], torch.tensor([0.0, 2.0, 4.0]))
    assert isinstance(result["layer"].weight, torch.nn.Parameter)
    assert result["layer"](torch.ones(2)).device.type == "cpu"
    assert result["where"] == result["layer"].weight.device


def test_large_values_pass_both_ways(ranks):
    values = torch.arange(2_000_000)
    assert torch.equal(ranks(2).run(lambda x: x + dist.get_rank(), values)[1], values + 1)


def test_output_arrives_while_the_ranks_run(ranks, tmp_path, monkeypatch):
    answer = tmp_path / "answer"

    class Listener:
        def write(self, text):
            if "[rank 1] anyone there?" in text:
                answer.touch()

        def flush(self):
            pass

    def ask():
        print("anyone there?")
        deadline = time.monotonic() + 20
        while not answer.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return answer.exists()

    monkeypatch.setattr(sys, "stdout", Listener())
    assert list(ranks(2).run(ask)) == [True, True]


def test_output_is_marked_by_rank_and_complete(ranks, capsys):
    def talk():
        for _ in zl.progress(range(3), "ours"):
            pass
        for _ in tqdm(range(3), "plain"):
            pass
        os.write(1, "from C: é\n".encode())
        print("x" * 200_000)
        print("no newline", end="")

    ranks(2).run(talk)
    out, err = capsys.readouterr()
    for rank in range(2):
        for line in ("from C: é", "x" * 200_000, "no newline"):
            assert f"[rank {rank}] {line}\n" in out
        assert f"[rank {rank}] plain: 100%" in err
    assert "[rank 0] ours: 100%" in out
    assert "[rank 1] ours" not in out


def test_a_warning_is_shown_once(ranks, capsys):
    ranks(2).run(lambda: warnings.warn("all ranks agree", stacklevel=1))
    assert capsys.readouterr().err.count("UserWarning: all ranks agree") == 1


def test_a_bar_is_redrawn_below_whole_lines(capsys, monkeypatch):
    monkeypatch.setattr("zmoe_lab.ranks.output.BATCH_SECONDS", 0)
    console = Console(2)
    console.write(0, "stdout", "\r10%\r20%")
    console.write(1, "stdout", "\r15%")
    console.refresh()
    assert capsys.readouterr().out == "[rank 0] 20%"
    console.write(1, "stdout", "\rdone\n")
    console.refresh()
    assert capsys.readouterr().out == "\r            \r[rank 1] done\n[rank 0] 20%"


def test_progress_works_outside_a_launch(capsys):
    assert list(zl.progress("abc", "alone")) == ["a", "b", "c"]
    assert "alone: 100%" in capsys.readouterr().out


def test_an_untraced_run_says_how_to_trace(ranks):
    with pytest.raises(LookupError, match=r"with zl\.trace\(engine\)"):
        _ = ranks(2).run(int).trace


def test_the_timeout_does_not_limit_a_healthy_run():
    def work():
        for step in range(12):
            time.sleep(0.1 * (dist.get_rank() == step % 2))
            dist.barrier()
        time.sleep(1.2)  # no rank waits for another here
        return "finished"

    assert list(zl.launch(work, ranks=2, device="cpu", timeout=1)) == ["finished"] * 2


def test_ranks_listen_on_loopback_only():
    def addresses():
        dist.barrier(dist.new_group([0, 1]))
        sockets = psutil.Process().net_connections("inet")
        return {s.laddr.ip for s in sockets}, sum(s.status == psutil.CONN_LISTEN for s in sockets)

    for ips, listening in zl.launch(addresses, ranks=2, device="cpu"):
        assert listening
        assert ips <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ranks": 0}, "from 1 to"),
        ({"ranks": 2.0}, "whole number"),
        ({"ranks": True}, "whole number"),
        ({"ranks": 10_000}, "from 1 to"),
        ({"ranks": 1, "device": "tpu"}, "unknown device 'tpu'"),
        ({"ranks": 1, "timeout": 0}, "positive number of seconds"),
        ({"ranks": 1, "timeout": float("nan")}, "positive number of seconds"),
    ],
)
def test_impossible_options_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        zl.launch(int, **options)


def test_what_cannot_be_sent_is_named():
    lock = threading.Lock()

    def helper():
        return lock

    with pytest.raises(TypeError, match=r"variable `lock` that `helper` uses.*inside the function"):
        zl.launch(lambda: helper(), ranks=2)
    with pytest.raises(TypeError, match=r"argument 2 \(a generator\)"):
        zl.launch(print, 1, (x for x in "ab"), ranks=2)
    with pytest.raises(TypeError, match="Pass the function itself"):
        zl.launch(None, ranks=2)


def test_a_function_may_name_torchs_special_modules(ranks):
    def work():
        return torch.ops.aten.add(torch.ones(()), 1).item(), torch.backends.cudnn.enabled

    assert ranks(2).run(work)[1] == (2, True)


def test_a_result_that_cannot_come_back_is_named(ranks):
    with pytest.raises(zl.RankError, match="cannot be sent back"):
        ranks(2).run(threading.Lock)


@pytest.mark.parametrize("name", PRELOAD)
def test_what_the_fork_server_preloads_exists(name):
    """The server ignores a module that has moved, and every launch would only get slower."""
    assert importlib.util.find_spec(name)
