"""The README's example, from a cold kernel to its dashboard, beside an earlier commit."""

import argparse
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

from jupyter_client.manager import start_new_kernel

from tests.benchmarks import harness

REPOSITORY = Path(__file__).parents[2]


def installed(commit):
    """A folder with the package as it was then, with its C code built."""
    folder = REPOSITORY / "build" / "commits" / commit
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*pip, f"git+{REPOSITORY.as_uri()}@{commit}"], check=True)
    return folder


def first_picture(folder, cell, kernels):
    """Until the kernel has sent the dashboard. The browser's own drawing is in the `views` benchmark."""
    manager, client = start_new_kernel(cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)})
    kernels.append((manager, client))
    shown = []
    reply = client.execute_interactive(cell, output_hook=lambda message: shown.append(message["msg_type"]))
    assert reply["content"]["status"] == "ok", reply["content"]
    assert {"execute_result", "display_data"} & set(shown)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="895698a")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    cell = re.search(r"```python\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.DOTALL)[1]
    subprocess.run([sys.executable, "-m", "compileall", "-q", REPOSITORY / "zmoe_lab"], check=True)
    kernels = []

    def close_kernels():
        while kernels:
            manager, client = kernels.pop()
            client.stop_channels()
            manager.shutdown_kernel()

    folders = {"now": REPOSITORY, args.commit: installed(args.commit)}
    contenders = {name: partial(first_picture, folder, cell, kernels) for name, folder in folders.items()}
    print(harness.machine())
    timings = harness.interleave(contenders, args.rounds, warmup=1, before=close_kernels)
    close_kernels()
    harness.report("From a cold kernel to the dashboard", timings, "now")
    harness.verdict(f"Against {args.commit}", timings["now"].speedup_over(timings[args.commit]), 1.5)


if __name__ == "__main__":
    main()
