"""Start the process that forks the ranks. `ranks/forkserver.py` is its program.

It needs seconds to import torch. This file imports next to nothing, so that a notebook can start the server
first, and import torch itself meanwhile.
"""

import atexit
import json
import os
import socket
import subprocess
import sys

# The garbage collector would find nothing among the new modules, and looking takes a sixth of the time.
BOOT = (
    "import gc, json, sys; gc.disable(); sys.path[:] = json.loads(sys.argv[1]); "
    "import zmoe_lab.ranks.forkserver as s; s.serve()"
)

Server = tuple[subprocess.Popen[bytes], socket.socket]  # and the socket on which it takes requests

unclaimed: list[Server] = []


def start_server(boot: str) -> Server:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", boot, json.dumps([*map(str, sys.path)]), str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env={**os.environ, "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES"},  # for macOS
            start_new_session=True,  # Ctrl-C reaches the parent alone, which decides what to do
        )
    return process, ours


def stop_server(server: Server, patience_s: float = 0.0) -> None:
    process, requests = server
    requests.close()
    try:
        process.wait(patience_s)
    except subprocess.TimeoutExpired:  # it is still importing
        process.kill()
        process.wait()


def start_in_notebook() -> None:
    """Scripts, and ranks themselves, start a server only if they launch."""
    if "ipykernel.kernelapp" in sys.modules and hasattr(os, "fork") and not unclaimed:
        unclaimed.append(start_server(BOOT))
        atexit.register(_stop_unclaimed)


def _stop_unclaimed() -> None:
    for server in unclaimed:
        stop_server(server)
