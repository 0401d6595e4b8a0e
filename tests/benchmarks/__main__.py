"""Runs every timing benchmark, or those named, each in a process of its own. Use a quiet machine."""

import subprocess
import sys

NAMES = [
    "cpu_adam",
    "step",
    "pipeline",
    "tracing",
    "launch",
    "first_picture",
    "lab_device",
    "views",
    "playground",
    "planner",
]

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"No benchmark is called {', '.join(unknown)}. Choose from {', '.join(NAMES)}.")
failed = []
for name in sys.argv[1:] or NAMES:
    print(f"\n## {name}\n", flush=True)
    if subprocess.run([sys.executable, "-m", f"tests.benchmarks.{name}"], check=False).returncode:
        failed.append(name)
sys.exit(f"Did not finish: {', '.join(failed)}" if failed else 0)
