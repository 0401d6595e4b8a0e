"""A Jupyter kernel for tests."""

import tempfile
from contextlib import contextmanager

from jupyter_client import KernelManager


@contextmanager
def running_kernel(**options):
    """Yields the kernel's manager and a client. `options` are those of `start_kernel`, such as `env`."""
    # Not TCP, since a parallel test's ranks could take a port between its being picked and opened.
    # Not under `tmp_path`, since a socket's path may have only about 100 characters.
    with tempfile.TemporaryDirectory() as folder:
        manager = KernelManager(transport="ipc", ip=f"{folder}/kernel")
        manager.start_kernel(**options)
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(120)
            yield manager, client
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
