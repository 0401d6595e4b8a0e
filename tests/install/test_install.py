"""Each way to install, tried from outside the checkout.

The new environments borrow this one's dependencies, so that torch is not downloaded again.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import urllib.error
import urllib.request
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
import psutil
import pytest

from tests.browser.board import Board
from tests.browser.conftest import open_chromium
from tests.gpus import needs_virtual_cuda

pytestmark = pytest.mark.install

REPOSITORY = Path(__file__).resolve().parents[2]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the source files as they are now, with nothing built."""
    folder = tmp_path_factory.mktemp("clone")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY)
    for name in names.split("\0"):
        if (REPOSITORY / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    for arguments in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
        run("git", *arguments.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sources(clone, tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", dist, clone)  # the wheel is built from the sdist
    return {
        "wheel": next(dist.glob("*.whl")),
        "sdist": next(dist.glob("*.gz")),
        "git": f"git+{clone.as_uri()}",
    }


class Installation:
    def __init__(self, folder, source, **variables):
        self.work = folder / "work"
        self.work.mkdir()
        self.prefix = folder / "env"
        venv.create(self.prefix)
        python = self.prefix / "bin" / "python"
        pip = [sys.executable, "-m", "pip", "--python", python]
        run(*pip, "install", "--no-deps", "--no-cache-dir", source, env=os.environ | variables)
        # A folder named in a .pth file does not have its own read, so the checkout stays out of reach.
        (next(self.prefix.glob("lib/*/site-packages")) / "borrowed.pth").write_text(
            sysconfig.get_path("purelib")
        )
        self.environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
            "JUPYTER_PATH": f"{sys.prefix}/share/jupyter",
            "JUPYTERLAB_DIR": f"{sys.prefix}/share/jupyter/lab",
            "JUPYTER_CONFIG_DIR": str(folder / "config"),
            "JUPYTER_RUNTIME_DIR": str(folder / "runtime"),
            "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
        }
        self.runtime = folder / "runtime"
        assert str(self.prefix) in self.run("python", "-c", "import zmoe_lab; print(zmoe_lab.__file__)")

    def run(self, program, *arguments):
        return run(self.prefix / "bin" / program, *arguments, cwd=self.work, env=self.environment)

    def demo(self):
        output = self.run("zmoe-lab", "demo", "--ranks=2", "--steps=3")
        assert "<html" in (self.work / "report.html").read_text()
        return output


@pytest.fixture(scope="module")
def installed(sources, tmp_path_factory):
    """Each installation with its demo's output. Two are made at once, since most of that uses one core."""

    def install(folder, source, **variables):
        installation = Installation(folder, source, **variables)
        return installation, installation.demo()

    with ThreadPoolExecutor(2) as pool:
        made = {kind: pool.submit(install, tmp_path_factory.mktemp(kind), sources[kind]) for kind in sources}
        folder = tmp_path_factory.mktemp("no_compiler")
        yield made | {"no compiler": pool.submit(install, folder, sources["sdist"], CC="no-such-compiler")}


def fetch(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://localhost:{port}{path}", timeout=30) as response:
        return response.read()


def wait_for_server(installation, server):
    """What Jupyter says of itself, once it listens."""
    while server.poll() is None:
        for file in installation.runtime.glob("jpserver-*.json"):
            if psutil.Process(server.pid).net_connections() and (text := file.read_text()):
                return json.loads(text)
        time.sleep(0.2)
    pytest.fail(f"JupyterLab ended with {server.returncode}")


def assert_a_view_answers_offline(url, token, folder):
    """With the page's own controls, in a notebook whose kernel is the installed package's."""
    code = "import zmoe_lab as zl\nassert 'site-packages' in zl.__file__\nzl.cases.mystery(5).trace"
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = [nbformat.v4.new_code_cell(code)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path := folder / "view.ipynb")
    with open_chromium() as browser:
        page = browser.new_page()
        page.route(re.compile(f"^(?!{url})"), lambda route: route.abort())
        page.goto(f"{url}lab/tree/view.ipynb?token={token}")
        page.get_by_text("| Idle").wait_for(timeout=120_000)
        page.locator(".jp-CodeCell .cm-content").click()
        page.keyboard.press("Shift+Enter")
        board = Board(page.locator(".jp-OutputArea").first)
        board.open("Gradient scaling")
        assert "gradients" in board.headline
    path.unlink()


def test_the_wheel_holds_every_file_of_the_package(clone, sources):
    tracked = run("git", "ls-files", "zmoe_lab", cwd=clone).splitlines()
    with zipfile.ZipFile(sources["wheel"]) as wheel:
        assert set(tracked) - set(wheel.namelist()) == set()


SCRIPT = """
import torch

model = torch.nn.Linear(4, 1).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    model(torch.randn(8, 4, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@needs_virtual_cuda
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_doctor_and_run_work_and_the_report_needs_no_network(installed, kind):
    installation, _ = installed[kind].result()
    (installation.work / "train.py").write_text(SCRIPT)
    with ThreadPoolExecutor(1) as pool:
        doctor = pool.submit(installation.run, "zmoe-lab", "doctor")
        said = installation.run("zmoe-lab", "run", "--ranks=1", "--out=run.html", "train.py")
        assert "Errors: 0. Warnings: 0." in said
        assert "zmoe-lab lab" in doctor.result()
    with open_chromium() as browser:
        page, asked = browser.new_page(offline=True), []
        page.on("request", lambda request: asked.append(request.url))
        page.goto((installation.work / "run.html").as_uri())
        board = Board(page.locator("body"))
        board.open("Norm averaging")
        assert "norm" in board.headline
        assert [url for url in asked if url.startswith("http")] == []


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_demo_and_the_lessons_run(installed, kind):
    installation, output = installed[kind].result()
    assert "CPUAdam: torch" not in output

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [installation.prefix / "bin" / "zmoe-lab", "lab", "course", "--no-browser", f"--port={port}"]
    with subprocess.Popen(command, cwd=installation.work, env=installation.environment) as server:
        try:
            about = wait_for_server(installation, server)
            port, token = about["port"], about["token"]
            listening = [s for s in psutil.Process(server.pid).net_connections() if s.status == "LISTEN"]
            assert {s.laddr.ip for s in listening} <= {"127.0.0.1", "::1"}
            with pytest.raises(urllib.error.HTTPError, match="403"):
                fetch(port, "/api/contents/01_tour.ipynb")
            assert json.loads(fetch(port, f"/api/contents/01_tour.ipynb?token={token}"))["content"]["cells"]
            assert b"jupyter-config-data" in fetch(port, f"/lab?token={token}")
            if kind != "sdist":
                assert_a_view_answers_offline(
                    f"http://localhost:{port}/", token, installation.work / "course"
                )
        finally:
            server.terminate()

    def notebooks(folder):
        return sorted(
            str(f.relative_to(folder))
            for p in ("*.ipynb", "*.md", "solutions/*.ipynb")
            for f in folder.glob(p)
        )

    assert notebooks(installation.work / "course") == notebooks(REPOSITORY / "notebooks")


def test_without_a_compiler_cpu_adam_falls_back_and_says_so(installed):
    _, output = installed["no compiler"].result()
    assert "CPUAdam: torch" in output
    assert output.count("C code is not built") == 1


@needs_virtual_cuda
def test_virtual_cuda_needs_the_compiled_guard_that_a_wheel_carries(installed):
    code = "from zmoe_lab import device; print(device.select('virtual').device)"
    assert "cuda:0" in installed["wheel"].result()[0].run("python", "-c", code)
    with pytest.raises(AssertionError, match="installed with no C compiler"):
        installed["no compiler"].result()[0].run("python", "-c", code)
