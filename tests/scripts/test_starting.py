"""A script starts as it would under torchrun, and ends when it has made enough steps."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed import TCPStore

import zmoe_lab as zl

slow = pytest.mark.exhaustive
DDP = "dist.init_process_group('gloo'); model = DDP(Net()); optimizer = adam(model)\n"
HAS_CUDA = bool(torch.version.cuda)
ON_GPUS = """
torch.cuda.set_device(rank); dist.init_process_group("nccl")
model = DDP(Net().cuda()); optimizer = adam(model)
while True: step(model, optimizer, device="cuda")
"""


def test_the_script_finds_what_torchrun_would_give_it(script, tmp_path, monkeypatch):
    script("""
        import atexit, json, pickle, psutil, neighbour
        seen = dict(name=__name__, file=__file__, argv=sys.argv, joined=dist.is_initialized())
        seen['env'] = dict(os.environ)
        atexit.register(lambda: open(f"seen{rank}.json", "w").write(json.dumps(seen)))
        os.environ["MASTER_PORT"] = "1"  # many scripts name a port of their own
        dist.init_process_group("gloo")
        sockets = psutil.Process().net_connections()
        seen["listens"] = sorted({one.laddr.ip for one in sockets if one.status == "LISTEN"})
        model = DDP(pickle.loads(pickle.dumps(Net())))
        optimizer = adam(model)
        for _ in torch.utils.data.DataLoader(range(2), num_workers=1):
            step(model, optimizer)
        dist.destroy_process_group()
        sys.exit(0)
    """)
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    run = zl.run_script("../train.py", "--steps", 7, ranks=2, device="cpu")
    seen = json.loads(Path("seen1.json").read_text())
    assert (seen["name"], seen["file"]) == ("__main__", str(tmp_path / "train.py"))
    assert (seen["argv"], seen["joined"]) == (["../train.py", "--steps", "7"], False)
    names = "RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"
    assert [seen["env"][name] for name in names] == ["1", "1", "1", "0", "2", "2", "127.0.0.1"]
    assert json.loads(Path("seen0.json").read_text())["listens"] == ["127.0.0.1"]
    assert (len(run), len(run.trace.steps), set(run.trace.endings["how"])) == (2, 4, {"stopped"})


@pytest.mark.parametrize(
    "handler",
    [
        "except Exception: pass",
        pytest.param("except BaseException: pass", marks=slow),
        pytest.param("except BaseException: sys.exit(1)", marks=slow),
    ],
)
def test_the_last_step_runs_to_its_last_line_and_no_further(script, capsys, handler):
    source = f"while True:\n    try: print('loss', step(model, optimizer).item())\n    {handler}"
    trace = zl.run_script(script(DDP + source), ranks=2, device="cpu", steps=3).trace
    lines = [
        line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("[rank 1] loss")
    ]
    assert [float(words[-1]) for words in lines] == list(trace.steps.query("rank == 1")["loss"])
    assert (len(lines), set(trace.endings["how"])) == (3, {"stopped"})


@slow
def test_one_rank_may_evaluate_after_the_last_step(script):
    source = """
while True:
    step(model.train(), optimizer)
    if rank == 0: model.module.eval()(batch())
    dist.barrier()
"""
    assert (
        len(zl.run_script(script(DDP + source), ranks=2, device="cpu", steps=2, timeout=5).trace.steps) == 4
    )


@slow
def test_the_scripts_own_recording_is_ended_cleanly(script):
    source = """
import zmoe_lab as zl
with zl.trace(model, optimizer=optimizer, folder="own"):
    while True: step(model, optimizer)
"""
    trace = zl.run_script(script(DDP + source), ranks=2, device="cpu", steps=2).trace
    own = zl.load_trace("own")
    assert list(own.steps["loss"]) == list(trace.steps["loss"])
    assert (len(own.steps), zl.diagnose(own).findings) == (4, [])


@slow
def test_ranks_that_never_join_are_copies(script):
    source = "model = Net(); optimizer = adam(model)\nwhile True: step(model, optimizer)"
    trace = zl.run_script(script(source), ranks=2, device="cpu", steps=2).trace
    assert (trace.info.world_size, len(trace.steps), zl.diagnose(trace).errors) == (1, 2, [])
    assert "2 ranks ran as separate copies" in trace.info.notes[0]


@slow
def test_a_script_that_spawns_its_own_ranks_gets_ours(script):
    path = script("""
        def work(rank, size):
            os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
            torch.distributed.init_process_group("gloo", rank=rank, world_size=size)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            while True:
                model(torch.rand(2)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()

        torch.multiprocessing.spawn(work, args=(2,), nprocs=2)
    """)
    assert zl.run_script(path, ranks=2, device="cpu", steps=2).trace.steps["rank"].tolist() == [0, 0, 1, 1]
    with pytest.raises(zl.RankError, match="Pass --ranks 2"):
        zl.run_script(path, device="cpu")


@slow
@pytest.mark.parametrize(
    ("device", "source", "code"),
    [
        pytest.param("virtual", ON_GPUS, 0, marks=pytest.mark.skipif(HAS_CUDA, reason="needs the CPU build")),
        ("cpu", DDP + "step(model, optimizer); raise ValueError('no more data')", 1),
        ("cpu", "raise ValueError('no more data')", 1),
    ],
    ids=["healthy", "fails in training", "fails at once"],
)
def test_under_another_launcher_the_script_runs_in_place(script, device, source, code):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=server.detach(), use_libuv=False)
    job = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
    }
    job |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": "lo"}
    words = [
        sys.executable,
        "-m",
        "zmoe_lab",
        "run",
        f"--device={device}",
        "--steps=2",
        "--save-trace=kept",
        script(source),
    ]
    ranks = [
        subprocess.Popen(words, env=os.environ | job | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"
    ]
    try:
        assert [rank.wait(100) for rank in ranks] == [code, code]
    finally:
        for rank in ranks:
            rank.kill()
    trace = zl.load_trace("kept")
    errors = zl.diagnose(trace).errors
    if code:
        assert "raise ValueError('no more data')" in errors[0].message
    else:
        assert (trace.info.ranks, len(trace.steps), errors) == ([0, 1], 4, [])
