"""A real JupyterLab, on loopback and behind its token, in a real Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.browser.notebook import Notebook

REPOSITORY = Path(__file__).resolve().parents[2]
SETTINGS = {
    "apputils-extension/themes": {"adaptive-theme": True},  # follow the browser's light or dark scheme
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # keep outputs in the page when scrolled away
}


class JupyterLab:
    """Keeps its notebooks, settings and log in `home`, so that nothing of the user's is read or changed."""

    def __init__(self, home):
        self.folder, self.token, self.log = home / "notebooks", secrets.token_hex(16), home / "server.log"
        self.folder.mkdir()
        for name, values in SETTINGS.items():
            file = home / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(values))
        places = {
            "JUPYTER_CONFIG_DIR": "config", "JUPYTER_DATA_DIR": "data",
            "JUPYTERLAB_SETTINGS_DIR": "settings", "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
            "IPYTHONDIR": "ipython",
        }  # fmt: skip
        environment = os.environ | {name: str(home / place) for name, place in places.items()}
        environment |= {"JUPYTER_TOKEN": self.token, "PYTHONPATH": str(REPOSITORY)}
        # Kernels talk over sockets in this folder, for the reasons in tests/kernels.py.
        self._runtime = tempfile.TemporaryDirectory()
        environment["JUPYTER_RUNTIME_DIR"] = self._runtime.name
        command = [
            sys.executable, "-m", "jupyterlab", "--no-browser", "--ip=127.0.0.1", "--port=0", "--allow-root",
            "--expose-app-in-browser", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            "--KernelManager.transport=ipc",
        ]  # fmt: skip
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)
        self._record = Path(self._runtime.name) / f"jpserver-{self.process.pid}.json"

    @property
    def url(self):
        deadline = time.monotonic() + 120
        while not (self._record.exists() and self._record.read_text().endswith("}")):
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.2)
        return json.loads(self._record.read_text())["url"]

    def close(self):
        self.process.terminate()  # the server stops its kernels
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
        self._runtime.cleanup()


@pytest.fixture(scope="module")
def jupyterlab(tmp_path_factory):
    server = JupyterLab(tmp_path_factory.mktemp("jupyterlab"))
    yield server
    server.close()


@contextmanager
def open_chromium():
    """The system's Chromium, or else the one that `playwright install chromium` fetched."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("chromium-browser")
        )
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def chromium():
    """Playwright keeps an event loop running in this thread, so it must end before other tests begin."""
    with open_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def shared_notebook(jupyterlab, chromium):
    notebook = Notebook(jupyterlab, chromium)
    yield notebook
    notebook.close()


@pytest.fixture
def notebook(shared_notebook):
    """One page and kernel for all tests. A test fails if the page, a cell or a callback reports an error."""
    yield shared_notebook
    assert not shared_notebook.take_problems()
