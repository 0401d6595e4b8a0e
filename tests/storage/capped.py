"""Open files in a process that may not grow by more than a fixed amount."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

_SCRIPT = """
import importlib, json, resource, sys, time
import psutil
module, name = sys.argv[1].split(":")
read = getattr(importlib.import_module(module), name)
cap = psutil.Process().memory_info().data + 2**30
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for path in sys.argv[2:]:
    try:
        read(path)
        message = "opened"
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
    print(json.dumps([message, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024]))
"""


def assert_refused_under_a_memory_cap(reader, expected, kind="TraceError"):
    """`expected` maps each path to words of its error."""
    if sys.platform != "linux":
        pytest.skip("only Linux enforces the cap")
    command = [sys.executable, "-c", _SCRIPT, reader, *map(str, expected)]
    root = Path(__file__).parents[2]
    lines = subprocess.run(
        command, capture_output=True, check=True, timeout=120, cwd=root
    ).stdout.splitlines()
    for words, (message, grown_mib) in zip(expected.values(), map(json.loads, lines), strict=True):
        assert message.startswith(kind), message
        assert words in message, message
        assert grown_mib < 200, message
