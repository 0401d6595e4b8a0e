"""What must work on every torch that can be installed with. `test_oldest.py` runs this file."""

import importlib
import pkgutil

import numpy as np
import pytest
import torch

import zmoe_lab as zl
from tests.storage.make_stored_trace import folder_of
from tests.tracing.runs import make_config, make_engine, train
from zmoe_lab.cli import main


def test_every_module_imports():
    for module in pkgutil.walk_packages(zl.__path__, "zmoe_lab."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)


def traced(config, folder):
    engine = make_engine(config)
    with zl.trace(engine, folder=folder / "trace"):
        train(engine, 3)
    engine.save_checkpoint(folder)
    resumed = make_engine(config)
    resumed.load_checkpoint(folder)
    return resumed.global_steps


@pytest.mark.parametrize(("stage", "offload"), [(0, False), (2, True), (3, False)])
def test_the_engine_is_right_on_the_cpu(ranks, tmp_path, stage, offload):
    config = make_config(stage, 2, offload)
    config["optimizer"]["params"]["torch_adam"] = not offload
    assert list(ranks(2, "cpu").run(traced, config, tmp_path)) == [3, 3]
    trace = zl.load_trace(tmp_path / "trace")
    assert set(trace.hyperparameters["rule"]) == {"adamw"}
    assert np.allclose(trace.scaling["measured"], 1 / 4, rtol=1e-4)
    report = zl.diagnose(trace)
    assert not report.errors
    assert {report.checks[name].status for name in ("gradient_scale", "norm", "update")} == {"passed"}


def test_a_released_trace_becomes_a_report_with_its_views(tmp_path):
    assert main(["report", str(folder_of(1)), "--out", str(tmp_path / "report.html")]) == 0
    assert (tmp_path / "report.html").read_text().count("<img") >= 6


def test_lab_works_or_says_what_to_do():
    def square():
        return torch.full((1,), 3.0, device="lab").square().item()

    if torch.__version__ >= "2.13":
        assert zl.launch(square, ranks=1, device="lab")[0] == 9
    else:
        with pytest.raises(RuntimeError, match=r'lab does not work with torch .*device="cpu"'):
            zl.launch(square, ranks=1, device="lab")
