"""`make test-gpu` itself, as far as it can be tried with no GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.hardware import run, test_cuda

pytestmark = [pytest.mark.exhaustive, pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU")]

REPOSITORY = Path(__file__).parents[2]


def test_it_fails_with_no_gpu():
    make = ["make", "test-gpu", f"PYTHON={sys.executable}"]
    done = subprocess.run(make, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode
    assert "Run this on a machine with an NVIDIA GPU" in done.stderr


def test_it_needs_no_optional_package(monkeypatch, tmp_path, capfd):
    hidden = ("pydantic", "hypothesis", "ipywidgets", "cffi")
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({hidden}))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    assert run.run_pytest(["-k", "peak_bytes or parity"], limit_s=300) == 0
    output = capfd.readouterr().out
    assert "test_peak_bytes PASSED" in output
    assert "NOT RUN: this Python lacks pydantic" in output


def test_it_ends_in_time(capfd):
    assert run.run_pytest([], limit_s=0.5) == 1
    assert "stopped after" in capfd.readouterr().out


def test_a_wrong_answer_of_labs_is_named(gpu_ranks, monkeypatch):
    monkeypatch.setattr(test_cuda, "LINES", {"x.cpu()": "goes on", "x + 1": "waits", "x * 2": "goes on"})
    with pytest.raises(
        AssertionError, match=r"^x.cpu\(\): lab goes on; .* waits\n *x \+ 1: lab waits.*\nassert"
    ):
        test_cuda.test_waits(gpu_ranks)
    workload, nbytes = next(iter(test_cuda.PEAK_BYTES.items()))
    monkeypatch.setattr(test_cuda, "PEAK_BYTES", {workload: nbytes + 1})
    with pytest.raises(AssertionError, match=workload.__name__):
        test_cuda.test_peak_bytes(gpu_ranks)
