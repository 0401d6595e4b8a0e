"""Configs that other people wrote: each one trains a small model, or is refused for a named feature."""

import warnings
from pathlib import Path

import pytest
import torch

import zmoe_lab as zl

FOLDER = Path(__file__).parents[3] / "shared" / "data" / "configs"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="../shared/data/configs is absent")

AUTO = {"scheduler.params.total_num_steps": 100}

# Part of a file's name, and what its error must say. Every other file must train.
BROKEN = {"ccb2a34": "line 26, column 5", "gpt2_TEMPLATE": "line 2, column 24"}
REFUSED = {
    "small_tune": "autotuning",
    "bf16_full": "master weights in bf16",
    "bsz32k_lamb": "LAMB",
    "onebitlamb": "1-bit LAMB",
    "01adam": "0/1 Adam",
    "onebitadam": "1-bit Adam",
    "progressive_layer_drop": "progressive layer dropping",
    "hf_integration": "tensor parallelism",
    "autotp": "tensor parallelism",
    "nvme_aio": "NVMe",
    "stage_infinity": "NVMe",
    "zf_config": "ZenFlow",
    "eigenvalue_quantize": "quantised training",
    "func_bs4_6d60206": "clipping inside the optimizer",
}


def read(path):
    with warnings.catch_warnings(action="ignore"):  # some hold keys of other frameworks
        return zl.read_config(path, AUTO)


def find(part):
    (path,) = FOLDER.glob(f"*{part}*.json")
    return path


@pytest.mark.parametrize("part", BROKEN)
def test_a_broken_file_gets_its_line_and_column(part):
    with pytest.raises(zl.ConfigError, match=BROKEN[part]):
        read(find(part))


@pytest.mark.parametrize("part", REFUSED)
def test_a_file_is_read_and_then_refused_by_name(part):
    config = read(find(part))
    with pytest.raises(zl.ConfigError, match=REFUSED[part]):
        config.resolve(2)


def train_each(configs):
    """For each config, the loss before and after three optimizer steps that were not skipped."""
    losses = {}
    for name, config in configs.items():
        torch.manual_seed(0)
        model, inputs = torch.nn.Linear(8, 3, bias=False), torch.randn(16, 8)
        optimizer = None if "optimizer.type" in config.honoured else torch.optim.AdamW(model.parameters())
        engine, *_ = zl.initialize(model=model, optimizer=optimizer, config=config)
        # Measured on the fp32 weights: at the start of a warm-up, 16-bit ones do not move yet.
        weights = [zl.safe_get_full_fp32_param(model.weight).cpu().double()]
        batch, steps = inputs.to(engine.device, model.weight.dtype), 0
        while steps - engine.skipped_steps < 3:
            engine.backward(engine(batch).float().square().mean())
            steps += engine.is_gradient_accumulation_boundary()
            engine.step()
        weights.append(zl.safe_get_full_fp32_param(model.weight).cpu().double())
        losses[name] = [(inputs.double() @ weight.T).square().mean().item() for weight in weights]
    return losses


def test_every_other_file_trains():
    paths = set(FOLDER.glob("*.json")) - {find(part) for part in [*BROKEN, *REFUSED]}
    by_ranks = {1: {}, 2: {}}
    for path in sorted(paths):
        config = read(path)
        ranks = 2
        try:
            config.resolve(ranks)
        except zl.ConfigError:  # its batch sizes were written for one GPU
            ranks = 1
        by_ranks[ranks][path.name] = config
    losses = {}
    for ranks, configs in by_ranks.items():
        losses |= zl.launch(train_each, configs, ranks=ranks, device="lab")[0]
    assert len(losses) == len(paths) > 0
    assert [name for name, (before, after) in losses.items() if not after < before] == []
