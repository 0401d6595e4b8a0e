"""The memory bounds that docs/checkpoints.md and docs/moe.md state."""

import ctypes
import gc
import platform
import re
import tracemalloc
from pathlib import Path

import pytest
import torch

import zmoe_lab as zl
from tests.files import runs

LAYERS, WIDTH = 16, 512
PARAMETER = 4 * WIDTH**2
MODEL = LAYERS * PARAMETER
OVERHEAD = 4 * 2**20  # Python's own, whatever the model's size


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def growth(action):
    """By how many bytes the process grows at most."""
    action()  # the first call loads code
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    action()
    return resident("VmHWM") - before


def count_only_live_memory():
    """Otherwise the peak also holds freed blocks that malloc kept, and the unused rest of huge pages."""
    libc, m_mmap_threshold, pr_set_thp_disable = ctypes.CDLL(None), -3, 41
    libc.mallopt(m_mmap_threshold, 2**16)
    libc.prctl(pr_set_thp_disable, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def measure(folder):
    count_only_live_memory()
    layers = [torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)]
    engine = runs.start(torch.nn.Sequential(*layers), stage=3)
    runs.step(engine, WIDTH)
    return {
        "save": growth(lambda: engine.save_checkpoint(folder)),
        "load": growth(lambda: engine.load_checkpoint(folder)),
        "bin": growth(lambda: engine.save_16bit_model(folder)),
        "safetensors": growth(lambda: engine.save_16bit_model(folder, "model.safetensors")),
        "offline": growth(lambda: zl.get_fp32_state_dict_from_zero_checkpoint(folder)),
    }


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads the peak from /proc, after malloc_trim")
def test_saving_loading_and_exporting_need_one_copy(tmp_path):
    shard = 3 * MODEL // 2  # the weights and Adam's two moments, over two ranks
    for rank, grown in enumerate(zl.launch(measure, tmp_path, ranks=2, device="cpu")):
        export = MODEL * (rank == 0) + 2 * PARAMETER
        bounds = {
            "save": shard, "load": shard + PARAMETER, "bin": export, "safetensors": export,
            "offline": MODEL + PARAMETER,
        }  # fmt: skip
        assert {name: size for name, size in grown.items() if size > bounds[name] + OVERHEAD} == {}
        assert grown["save"] > shard / 2  # so the measurement does see tensors


@pytest.mark.parametrize(("ending", "times"), [("é", 5), ("語", 6), ("🙂", 8)])
def test_a_text_needs_at_most_eight_times_its_size_and_keeps_every_character(tmp_path, ending, times):
    content = "To be, or not to be.\n" * 200_000 + ending
    file = tmp_path / "text.txt"
    file.write_text(content, encoding="utf-8")
    tracemalloc.start()
    try:
        text = zl.models.Text(file)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < times * file.stat().st_size + 2 * OVERHEAD
    assert text.characters == "".join(sorted(set(content)))
    assert text.decode(text._ids[-100_000:]) == content[-100_000:]
