"""Run a notebook from a clean kernel, and note its time and memory."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import nbformat
import psutil
from nbclient import NotebookClient


@dataclass
class Executed:
    notebook: nbformat.NotebookNode
    seconds: float
    peak_bytes: int  # of the kernel and its ranks together, with shared pages counted once

    def texts(self):
        """Each output, as it was printed or in its plain form."""
        outputs = [output for cell in self.notebook.cells for output in cell.get("outputs", ())]
        return [output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs]

    def verdicts(self):
        return [text for text in self.texts() if text.startswith("Exercise ")]


def execute(path, folder):
    """Runs it in `folder`. A cell that raises is an error."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook, timeout=600, startup_timeout=120, resources={"metadata": {"path": folder}}
    )
    earlier, readings, done = set(psutil.Process().children(recursive=True)), [0], threading.Event()

    def watch():
        while not done.wait(1):
            readings.append(sum(map(_bytes, set(psutil.Process().children(recursive=True)) - earlier)))

    threading.Thread(target=watch, daemon=True).start()
    start = time.monotonic()
    try:
        client.execute()
    finally:
        done.set()
    return Executed(notebook, time.monotonic() - start, max(readings))


def _bytes(process):
    with suppress(psutil.Error):
        memory = process.memory_full_info()
        return getattr(memory, "pss", memory.uss)
    return 0
