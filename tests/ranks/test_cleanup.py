"""Nothing stays behind."""

import gc
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

import zmoe_lab as zl
from zmoe_lab.ranks import forkserver


def survivors(processes, seconds=10):
    """A zombie is dead, and only waits for a container's first process to notice."""
    deadline = time.monotonic() + seconds
    while True:
        alive = []
        for process in processes:
            try:
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
            except psutil.NoSuchProcess:
                pass
        if not alive or time.monotonic() > deadline:
            return alive
        time.sleep(0.05)


def launch_200_times():
    def launch(times):
        for number in range(times):
            if number % 10:
                zl.launch(dist.barrier, ranks=1, device="cpu")
            else:
                with pytest.raises(zl.RankError):
                    zl.launch(lambda: 1 / 0, ranks=2, device="cpu")
        gc.collect()
        both = psutil.Process(), psutil.Process(forkserver._server[0].pid)
        return [(p.num_fds(), p.num_threads(), len(p.children()), own_bytes(p)) for p in both]

    def own_bytes(process):
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)  # pages of libraries come and go as the system likes

    for before, after in zip(launch(10), launch(200), strict=True):
        assert all(now <= then for now, then in zip(after[:3], before[:3], strict=True)), (before, after)
        assert after[3] - before[3] < 2 * 2**20, (before, after)


@pytest.mark.exhaustive
def test_200_launches_leak_nothing():
    """In a process of its own, so that the heap that other tests left behind does not count."""
    script = f"from {__name__} import launch_200_times; launch_200_times()"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def test_what_a_rank_started_ends_with_it():
    pid = zl.launch(lambda: subprocess.Popen(["sleep", "600"]).pid, ranks=1, device="cpu")[0]
    assert not (psutil.pid_exists(pid) and survivors([psutil.Process(pid)]))


def test_threads_can_launch_at_once():
    results = {}

    def launch(size):
        results[size] = list(zl.launch(lambda: dist.barrier() or dist.get_world_size(), ranks=size))

    threads = [threading.Thread(target=launch, args=(size,)) for size in (2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {2: [2, 2], 3: [3, 3, 3]}


@pytest.mark.exhaustive
def test_a_script_needs_no_main_guard_unless_the_ranks_import_it(tmp_path):
    (tmp_path / "library.py").write_text(
        "import zmoe_lab as zl\ndef work(): pass\nzl.launch(work, ranks=2, device='cpu')"
    )
    (tmp_path / "script.py").write_text(
        "import zmoe_lab as zl\nprint('top')\n"
        "def work(): return 5\nprint(list(zl.launch(work, ranks=2, device='cpu')))\n"
        "left_open = zl.Ranks(1, device='cpu')\nimport library"
    )
    environment = {**os.environ, "PYTHONPATH": os.path.dirname(zl.__path__[0])}
    result = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.stdout == "top\n[5, 5]\n"
    assert 'move it under `if __name__ == "__main__":`' in result.stderr
