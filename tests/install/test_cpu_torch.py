"""`make` takes torch's CPU build where it can, and else goes on. The index is a mock on loopback."""

import io
import os
import socket
import subprocess
import sys
import threading
import time
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import cpu_torch
from tests.install.test_install import REPOSITORY

pytestmark = [
    pytest.mark.install,
    pytest.mark.skipif(
        sys.platform != "linux" or cpu_torch.has_nvidia_gpu(), reason="needs Linux and no GPU"
    ),
]

PINS = dict(line.split("==") for line in (REPOSITORY / "constraints.txt").read_text().splitlines()[1:])
PINNED = f"{PINS['torch']}+cpu"


def wheel(version):
    metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\nRequires-Dist: not-on-this-index\n"
    info = {"METADATA": metadata, "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n", "RECORD": ""}
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("torch/__init__.py", f"__version__ = {version!r}")
        for name, text in info.items():
            archive.writestr(f"torch-{version}.dist-info/{name}", text)
    return packed.getvalue()


def files_of(*versions):
    wheels = {f"torch-{version}-py3-none-any.whl": wheel(version) for version in versions}
    return {"": "".join(f'<a href="{name}">{name}</a>' for name in wheels).encode(), **wheels}


@contextmanager
def index(files):
    """Gives its URL, and the paths that were asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            body = files.get(self.path.rpartition("/")[2].replace("%2B", "+"))
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(body or b"")

        def log_message(self, *_):
            pass

    asked = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/whl/cpu", asked
        server.shutdown()


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder


@pytest.fixture
def make(venv):
    """Runs the Makefile's install without its other steps. Returns the version of torch afterwards."""

    def run(url, **variables):
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "MAKE"))}
        environment = kept | {"PIP_CONFIG_FILE": os.devnull, "no_proxy": "127.0.0.1"} | variables
        target, settings = venv / ".has-package", [f"VENV={venv}", f"TORCH_INDEX={url}", "INSTALL=true"]
        target.unlink(missing_ok=True)
        subprocess.run(["make", *settings, target], cwd=REPOSITORY, env=environment, check=True)
        version = [venv / "bin" / "python", "-I", "-c", "import torch; print(torch.__version__)"]
        return subprocess.run(version, capture_output=True, text=True).stdout.strip()

    yield run
    subprocess.run(["rm", "-rf", *venv.glob("lib/*/site-packages/torch*")], check=True)


def test_the_pinned_cpu_build_is_installed_once(make):
    with index(files_of(PINNED, "99.0.0+cpu")) as (url, asked):
        assert make(url) == PINNED
        asked.clear()
        assert (make(url), asked) == (PINNED, [])


def test_the_index_is_left_alone_beside_a_gpu_offline_or_on_request(make, tmp_path):
    (tmp_path / "nvidia-smi").touch(mode=0o755)
    with index(files_of(PINNED)) as (url, asked):
        assert make(url, PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}") == ""
        assert (make(url, PIP_NO_INDEX="1"), make(""), asked) == ("", "", [])


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"": b"Please log in"},
        files_of("99.0.0+cpu"),
        dict.fromkeys(files_of(PINNED), files_of(PINNED)[""]),
    ],
    ids=["not found", "a login page", "another version", "a damaged wheel"],
)
def test_an_index_that_cannot_help_does_not_fail_the_install(make, files):
    with index(files) as (url, _):
        assert make(url) == ""


@pytest.mark.parametrize("listens", [False, True], ids=["refuses", "never answers"])
def test_an_index_out_of_reach_costs_a_few_seconds_at_most(make, listens):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        began = time.monotonic()
        assert make(f"http://127.0.0.1:{server.getsockname()[1]}") == ""
        assert time.monotonic() - began < cpu_torch.PATIENCE_S + 7
