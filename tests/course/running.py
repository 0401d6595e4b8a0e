"""Run a lesson's notebooks in a kernel of their own, and note what that took and opened."""

import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import dropwhile

import nbformat
import psutil
from nbformat.v4 import output_from_msg

from tests.kernels import running_kernel


@dataclass
class Executed:
    """Figures are for the kernel and all its processes together, read once a second."""

    outputs: list = field(default_factory=list)
    seconds: float = 0
    processor_seconds: float = 0
    peak_bytes: int = 0  # with shared pages counted once
    addresses: set = field(default_factory=set)  # that were listened on

    def texts(self):
        """Each output, as it was printed or in its plain form."""
        return [output.get("text") or output.get("data", {}).get("text/plain", "") for output in self.outputs]

    def verdicts(self):
        return [text for text in self.texts() if text.startswith("Exercise ")]


def code_cells(path):
    return [cell.source for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def execute(solution, student, folder):
    """Runs the solution in a clean kernel, and then those of the student's cells that it lacks.

    `test_sources.py` shows that the cells which both have do not depend on an answer. A file is the
    exception, so if a cell that writes one differs, all the later cells run again.
    """
    solved = code_cells(solution)
    unsolved = [cell for cell in code_cells(student) if cell not in solved]
    if unsolved and unsolved[0].startswith("%%writefile"):
        unsolved = list(dropwhile(unsolved[0].__ne__, code_cells(student)))
    with running_kernel(cwd=str(folder)) as (manager, client):
        results = []
        for cells in (solved, unsolved):
            with _watched(psutil.Process(manager.provisioner.pid)) as result:
                for cell in cells:
                    _run(client, cell, result.outputs)
            results.append(result)
        return results


def _run(client, source, outputs):
    def keep(message):
        if message["msg_type"] in ("stream", "display_data", "execute_result"):
            outputs.append(output_from_msg(message))

    reply = client.execute_interactive(source, output_hook=keep, timeout=240)["content"]
    assert reply["status"] == "ok", "\n".join([source, *reply.get("traceback", [])])


@contextmanager
def _watched(kernel):
    result, done = Executed(), threading.Event()

    def watch():
        while not done.wait(1):
            nbytes = seconds = 0
            for process in (kernel, *kernel.children(recursive=True)):
                with suppress(psutil.Error):
                    seconds += sum(process.cpu_times()[:4])  # its own, and that of children that have ended
                    memory = process.memory_full_info()
                    nbytes += getattr(memory, "pss", memory.uss)
                    result.addresses |= {
                        s.laddr.ip for s in process.net_connections() if s.status == "LISTEN"
                    }
            result.peak_bytes = max(result.peak_bytes, nbytes)
            result.processor_seconds = max(result.processor_seconds, seconds)

    watcher, start = threading.Thread(target=watch, daemon=True), time.monotonic()
    watcher.start()
    try:
        yield result
    finally:
        result.seconds = time.monotonic() - start
        done.set()
        watcher.join()
