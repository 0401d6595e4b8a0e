"""Ranks in a real Jupyter kernel. The tests share one kernel, and the last one kills it."""

import os
import signal

import psutil
import pytest

import zmoe_lab as zl
from tests.kernels import running_kernel
from tests.ranks.test_cleanup import survivors


class Kernel:
    def __init__(self, manager, client, scratch):
        self.manager, self.client, self.scratch = manager, client, scratch
        self.process = psutil.Process(int(self.run("import os; print(os.getpid())")))
        self.run("import time, zmoe_lab as zl")

    def run(self, code, when_ready=None):
        """All that the cell shows. `when_ready` is called once it has printed `ready`."""
        shown = []

        def show(message):
            nonlocal when_ready
            content = message["content"]
            shown.append(content.get("text", "") + "\n".join(content.get("traceback", [])))
            if when_ready and "ready" in content.get("text", ""):
                action, when_ready = when_ready, None
                action()

        self.client.execute_interactive(code, output_hook=show, timeout=120, stop_on_error=False)
        return "".join(shown)

    def descendants(self):
        return self.process.children(recursive=True)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("kernel")
    environment = {**os.environ, "TMPDIR": str(scratch), "PYTHONPATH": os.path.dirname(zl.__path__[0])}
    with running_kernel(env=environment) as (manager, client):
        yield Kernel(manager, client, scratch)


def test_a_traceback_shows_the_cell_and_its_line(kernel):
    kernel.run("def work():\n    return [][7]  # too far")
    shown = kernel.run("zl.launch(work, ranks=2, device='cpu')")
    assert "return [][7]  # too far" in shown
    assert '"In[' in shown
    assert "pool.py" not in shown


def test_a_host_wait_has_the_line_of_its_cell(kernel):
    kernel.run(
        "def waits():\n"
        "    import torch, zmoe_lab.device\n"
        "    events = []\n"
        "    zmoe_lab.device.current().hooks.subscribe(events.append)\n"
        "    torch.ones(1, device='lab').item()\n"
        "    return [event.code for event in events if hasattr(event, 'code')]"
    )
    assert "torch.ones(1, device='lab').item()" in kernel.run(
        "print(zl.launch(waits, ranks=1, device='lab'))"
    )


def test_interrupting_a_launch_leaves_only_the_fork_server(kernel):
    cell = "zl.launch(lambda: (print('ready'), time.sleep(600)), ranks=2, device='cpu')"

    def launch_here_too_and_interrupt():
        assert len(zl.launch(int, ranks=2, device="cpu")) == 2  # as a second notebook would
        kernel.manager.interrupt_kernel()

    assert "KeyboardInterrupt" in kernel.run(cell, launch_here_too_and_interrupt)
    assert len(kernel.descendants()) == 1


@pytest.mark.exhaustive
def test_a_killed_fork_server_is_replaced(kernel):
    """Here, because this process's own server holds the ranks that other tests share."""
    cell = "zl.launch(lambda: (os.kill(os.getppid(), 9), time.sleep(600)), ranks=1, device='cpu')"
    assert "the process that forked it was killed" in kernel.run(cell)
    assert kernel.run("print(zl.launch(int, ranks=1, device='cpu'))") == "Run([0])\n"


def test_the_magic(kernel):
    kernel.run("solo = zl.Ranks(1, device='cpu')")
    for _ in range(2):
        kernel.run("pair = zl.Ranks(2, device='cpu')")
    assert len(kernel.descendants()) == 1 + 1 + 2
    assert kernel.run("%%ranks\nx = rank * 7\nx") == "[rank 0] 0\n[rank 1] 7\n"
    assert kernel.run("%%ranks solo\nworld_size") == "1\n"
    assert "not a variable that holds" in kernel.run("%%ranks time\n1")
    assert "line 3" in kernel.run("%%ranks\npass\n1 / 0")
    cell = "%%ranks\nimport time\nprint('ready')\ntime.sleep(600)"
    assert "KeyboardInterrupt" in kernel.run(cell, kernel.manager.interrupt_kernel)
    assert kernel.run("print(pair['x'])") == "[0, 7]\n"


def test_stopping_a_deadlock_names_the_rank_and_the_cell(kernel):
    kernel.run("%%ranks\nimport threading, torch.distributed as dist\nkept = 1")
    number = int(kernel.run("print(len(In))"))
    cell = (
        "%%ranks\nif rank == 0:\n    threading.Timer(0.5, print, ['ready']).start()\n    dist.barrier()\n"
        "else:\n    threading.Event().wait()"
    )
    shown = kernel.run(cell, kernel.manager.interrupt_kernel)
    assert "Stopped while rank 0 waited in a collective" in shown
    assert f"In[{number}]:4" in shown
    assert "zmoe_lab" not in shown
    assert "Run the earlier `%%ranks` cells again" in kernel.run("%%ranks\nkept")


def test_a_slow_rank_still_prints_first(kernel):
    cell = "%%ranks\nimport time\ntime.sleep(0.7 * (rank == 0))\nrank"
    assert kernel.run(cell) == "[rank 0] 0\n[rank 1] 1\n"


def test_a_killed_kernel_leaves_no_process_port_or_file(kernel):
    kernel.client.execute(
        "def stuck():\n"
        "    import torch.distributed as dist\n"
        "    dist.barrier() if dist.get_rank() else (print('ready'), time.sleep(600))\n"
        "zl.launch(stuck, ranks=2)"
    )
    while "ready" not in kernel.client.get_iopub_msg(timeout=120)["content"].get("text", ""):
        pass
    family = kernel.descendants()
    assert len(family) >= 3
    kernel.process.send_signal(signal.SIGKILL)
    assert not survivors(family)  # ports close with their processes
    assert [path.name for path in kernel.scratch.iterdir()] == []
