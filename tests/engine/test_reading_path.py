"""A student who follows one step through the code meets few files, and only those of the stage."""

import ast
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import zmoe_lab as zl

PACKAGE = Path(zl.__file__).parent
# The device, the optimizer, and the launcher's own watch for hangs.
NOT_THE_ENGINE = ("device/", "optim/", "ranks/")


def files_of_two_steps(stage, extra):
    """The first step, which also plans the buckets, and a steady one."""
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.1,
        "optimizer": {"type": "AdamW"},
        "scheduler": {"type": "WarmupLR", "params": {}},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
    }
    engine, *_ = zl.initialize(model=model, config=config | extra)
    batch, files = torch.randn(2, 8).to(engine.device, model[0].weight.dtype), set()
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    try:
        for _ in range(4):
            engine.backward(engine(batch).square().mean())
            engine.step()
    finally:
        sys.setprofile(None)
    assert engine.global_steps == 2
    ours = (Path(file).relative_to(PACKAGE).as_posix() for file in files if PACKAGE in Path(file).parents)
    return {file for file in ours if not file.startswith(NOT_THE_ENGINE)}


@pytest.mark.parametrize("device", ["cpu", "lab"])
@pytest.mark.parametrize("extra", [{}, {"bf16": {"enabled": True}}], ids=["fp32", "bf16"])
def test_stage_0_runs_in_twelve_files_which_the_architecture_page_names(ranks, device, extra):
    files = set().union(*ranks(2, device).run(files_of_two_steps, 0, extra))
    assert "zero/core/reducer.py" in files
    assert len(files) <= 12, " ".join(sorted(files))
    page = (PACKAGE.parent / "docs" / "architecture.md").read_text()
    assert not [file for file in files if file not in page]


@pytest.mark.parametrize("stage", range(4))
def test_only_stage_3_enters_its_folder(ranks, stage):
    files = set().union(*ranks(2, "lab").run(files_of_two_steps, stage, {}))
    assert any(file.startswith("zero/stage3/") for file in files) == (stage == 3)


def test_zero_reads_a_stages_number_only_to_look_it_up():
    for file in (PACKAGE / "zero").rglob("*.py"):
        text = file.read_text()
        uses = [node for node in ast.walk(ast.parse(text)) if getattr(node, "attr", "") == "stage"]
        assert len(uses) == len(re.findall(r"STAGES\[\w+\.stage\]", text)), file
