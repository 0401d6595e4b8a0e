"""`zmoe-lab run`: its exit code, what it prints, and the report that it leaves however the script ends."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest

import zmoe_lab as zl
from zmoe_lab.cli import build_parser
from zmoe_lab.ranks import failures, job
from zmoe_lab.scripts import devices, launching, torchrun

slow = pytest.mark.exhaustive
DDP = "dist.init_process_group('gloo'); model = DDP(Net()); optimizer = adam(model)\n"


def test_a_healthy_run(script, command):
    source = DDP + "print(sys.argv[1:])\nwhile True: step(model, optimizer)"
    code, printed = command(f"--ranks 2 --device cpu --save-trace kept {script(source)} --ranks 9 -h -- x")
    assert code == 0
    assert "[rank 1] ['--ranks', '9', '-h', '--', 'x']" in printed
    assert f"{launching.DEFAULT_STEPS} steps of Net with Adam, in DDP, from train.py:23." in printed
    assert "ranks 0, 1: parameters 232 B, gradients 232 B, optimizer 464 B" in printed  # 58 fp32 weights
    assert "Gradients were checked in all of 4 trainable parameters" in printed
    assert "<html" in Path("report.html").read_text()
    assert zl.load_trace("kept").info.ranks == [0, 1]


@slow
def test_an_error_finding_exits_with_1(script, command):
    source = DDP + "while True: step(model.module, optimizer)"  # this goes round DDP's reduction
    code, printed = command(f"--ranks 2 --device cpu --steps 2 {script(source)}")
    assert (code, "error [" in printed) == (1, True)


def failure(name, source, *words, marks=slow):
    return pytest.param(source, words, id=name, marks=marks)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        failure("before training", "{}['lr']", "`{}['lr']`", "KeyError: 'lr'", marks=()),
        failure(
            "a teardown that fails too", "try: {}['lr']\nfinally: 1 / 0",
            "ZeroDivisionError", "The first error, at ", "was KeyError: 'lr'",
        ),
        failure("a syntax error", "for", "SyntaxError"),
        failure("in the first pass", DDP + "model(torch.ones(3))", "forward phase", "self.head(self.body(x)"),
        failure(
            "on one rank, while the other has begun",
            DDP + "assert rank == 1, 'no data'\nstep(model, optimizer)",
            "On rank 0 the run ended", "AssertionError: no data",
        ),
        failure(
            "a crash",
            DDP + "step(model, optimizer)\nif rank: os.kill(os.getpid(), 9)\nstep(model, optimizer)",
            "rank 1 was killed by SIGKILL", "The process of rank 1 died",
        ),
        failure("a crash before training", "os._exit(3)", "exited with code 3"),
        failure(
            "uneven data under DDP", DDP + "for _ in range(2 + rank): step(model, optimizer)",
            "The ranks hang", "Rank 1 was in step 2, in the backward phase", "`loss.backward()`",
        ),
        failure("a hang before training", "time.sleep(600)", "has slept on one line", "`time.sleep(600)`"),
    ],
)  # fmt: skip
def test_a_failure_leaves_a_report_with_the_line(script, command, monkeypatch, source, words):
    monkeypatch.setattr(job, "DEADLOCK_SECONDS", 2.0)
    code, printed = command(f"--ranks 2 --device cpu --timeout 3 --save-trace kept {script(source)}")
    report = " ".join(str(zl.diagnose(zl.load_trace("kept"))).split())
    assert code == 1
    assert [word for word in words if word not in printed or word not in report] == []
    assert "error [unfinished]" in printed
    assert "unfinished" in Path("report.html").read_text()
    assert "zmoe_lab/scripts" not in printed


def test_a_rank_that_was_last_seen_in_the_launcher_has_no_line():
    """Where a pulse finds a rank that dies at once is chance, so the stacks are made up."""
    launcher = torchrun.__file__, 65, "run_as_main"
    loader = "<frozen importlib._bootstrap_external>", 729, "get_data"
    assert failures.users_line(()) == failures.users_line((launcher,)) == ""
    assert failures.users_line((launcher, loader)) == ""
    assert failures.users_line((launcher, ("/job/train.py", 7, "<module>"), loader)) == "/job/train.py:7"
    installed = "/env/site-packages/trainer/main.py"
    assert failures.users_line((launcher, (installed, 9, "<module>"))) == f"{installed}:9"


@slow
def test_a_script_that_waits_for_a_busy_child_does_not_hang(script):
    source = """
import subprocess
subprocess.run([sys.executable, "-c", "import time\\nwhile time.process_time() < 2.5: pass"], check=True)
step(model, optimizer)
"""
    assert len(zl.run_script(script(DDP + source), device="cpu", timeout=1.5).trace.steps) == 1


@slow
def test_an_interrupt_leaves_a_report(script, command):
    def interrupt():
        while not Path("spinning").exists():
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)

    source = DDP + "step(model, optimizer); open('spinning', 'w')\nwhile True: len('spin')"
    path = script(source)
    threading.Thread(target=interrupt, daemon=True).start()
    code, printed = command(f"--device cpu {path}")
    assert (code, Path("report.html").exists()) == (130, True)
    assert "`while True: len('spin')`" in printed


def test_a_failure_carries_the_steps_before_it(script):
    with pytest.raises(zl.RankError, match="ZeroDivisionError") as caught:
        zl.run_script(script(DDP + "step(model, optimizer); 1 / 0"), device="cpu")
    assert len(caught.value.trace.steps) == 1


@pytest.mark.parametrize(
    "source", ["Net()(batch())", pytest.param("model = Net(); unused = adam(model); step(model)", marks=slow)]
)
def test_a_script_that_trains_nothing_gets_no_clean_bill(script, command, source):
    code, printed = command(f"--device cpu {script(source)}")
    assert (code, "no training was checked" in printed, "Errors: 0" in printed) == (2, True, False)


@slow
def test_updates_by_hand_are_named_and_stopped(script, command):
    source = """
        model = Net()
        for _ in range(5): step(model)  # these change no weight, so they are no steps
        for _ in range(50):
            step(model)
            for one in model.parameters(): one.data.add_(one.grad, alpha=-0.01)
            print("updated")
    """
    code, printed = command(f"--device cpu --steps 3 {script(source)}")
    assert (code, printed.count("updated")) == (2, 3)
    assert ("changed the weights by hand" in printed, "some argument" in printed) == (True, False)


@slow
def test_backward_with_no_step_is_not_blamed_on_an_argument(script, command):
    _, printed = command(f"--device cpu {script('model = Net(); unused = adam(model); step(model)')}")
    assert ("`optimizer.step()` never followed" in printed, "some argument" in printed) == (True, False)


def test_run_script_says_so_too(script):
    with pytest.warns(UserWarning, match="no training was checked"):
        run = zl.run_script(script(""), device="cpu")
    with pytest.raises(LookupError, match="no training was checked"):
        _ = run.trace


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "Name the script"),
        ("absent.py", "no script at absent.py"),
        ("--ranks 0 train.py", "at least 1"),
        ("--ranks 500 --device cpu train.py", "from 1 to 128"),
        ("--timeout 0 --device cpu train.py", "positive number of seconds"),
        ("--capacity lots train.py", "such as 24GB"),
        ("--profile z80 train.py", "a100"),
        ("--device cpu --strict train.py", "--strict is for virtual GPUs"),
        ("--device cuda --ranks 128 train.py", "a GPU for each rank"),
        ("--out train.py train.py", "would overwrite the input"),
        ("--save-trace train.py train.py", "is a file"),
    ],
)
def test_bad_input_is_refused_before_the_script_starts(script, command, arguments, words):
    script("open('ran', 'w')")
    code, printed = command(arguments)
    assert (code, words in printed, Path("ran").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("text", "nbytes"), [("24GB", 24 * 10**9), ("1.5gib", 3 * 2**29), ("2e6", 2 * 10**6)]
)
def test_sizes(text, nbytes):
    assert build_parser().parse_args(["run", "--capacity", text, "train.py"]).capacity == nbytes


def test_auto_takes_real_gpus_only_if_each_rank_gets_one(monkeypatch):
    monkeypatch.setattr(devices, "can_serve", lambda ranks: ranks <= 2)
    monkeypatch.setattr(devices, "check_virtual_cuda", lambda: None)
    assert devices.for_script("auto", 2) == "cuda"
    assert devices.for_script("auto", 3) == devices.for_script("lab", 2) == zl.Lab(cuda=True)
    assert devices.for_script(zl.Lab("t4"), 1) == zl.Lab("t4", cuda=True)


def test_a_gpu_build_of_torch_is_told_how_to_get_the_cpu_build(script, command, monkeypatch):
    monkeypatch.setattr("torch.version.cuda", "12.8")
    code, printed = command(f"--device virtual {script('')}")
    assert (code, "download.pytorch.org/whl/cpu" in printed) == (2, True)
