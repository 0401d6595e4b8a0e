import json
from itertools import combinations
from pathlib import Path

import pytest
import torch
from matplotlib.text import Text
from torch import nn

import zmoe_lab as zl

CONFIGS = Path(__file__).parents[3] / "shared" / "data" / "configs"


@pytest.mark.parametrize("model", [7.5e9, 7_500_000_000, "7.5B", "7,500 m", "7.5e9"])
def test_the_zero_papers_example(model):
    plan = zl.plan(model, ranks=64)
    assert (plan.table.device_bytes / 1e9).round(1).tolist() == [120, 31.4, 16.6, 1.9]


def test_it_displays_as_figure_and_table():
    plan = zl.plan("7.5B", ranks=64)
    drawn = {text.get_text() for text in plan.figure.findobj(Text)}
    page = plan._repr_html_()
    assert "<img" in page
    for size in ("120 GB", "31.4 GB", "16.6 GB", "1.9 GB"):
        assert size in drawn
        assert size in repr(plan)
        assert f"<td>{size}</td>" in page


def test_a_config_file_is_read_and_keywords_override_it(tmp_path):
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    config = {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
    (file := tmp_path / "ds.json").write_text(json.dumps(config))
    row = zl.plan(800, file, ranks=8).table.loc[2]  # fp32, and 4 micro-batches
    assert (row.device_bytes, row.host_bytes, row.sent_elements) == (4 * 800, 16 * 100, 5 * 700)
    overridden = zl.plan(800, file, ranks=8, precision="fp16", offload="none", accumulation_steps=1)
    assert overridden.table.equals(zl.plan(800, ranks=8).table)
    with pytest.raises(ValueError, match="DeepSpeed config goes second"):
        zl.plan(file, ranks=8)


@pytest.mark.skipif(not CONFIGS.exists(), reason=f"no configs in {CONFIGS}")
@pytest.mark.filterwarnings("ignore:Ignored in")
def test_every_real_config_that_the_engine_accepts_gives_a_plan():
    planned = 0
    for file in sorted(CONFIGS.glob("*.json")):
        try:
            zl.read_config(file).resolve(2)
        except zl.ConfigError:
            continue
        held = zl.plan(1e9, file, ranks=2).table
        assert held.device_bytes[0] + held.host_bytes[0] >= 16e9 > held.device_bytes[3], file
        planned += 1
    assert planned >= 15


def test_experts_are_sharded_over_their_own_holders():
    row = zl.plan(1000, ranks=8, expert_parameters=800, ep_size=4).table.loc[1]
    assert (row.device_parameters, row.device_optimizer) == (2 * (200 + 800 / 4), 12 * 1000 / 8)
    assert row.sent_elements == 2 * (200 * 7 / 8 + 200 * 1 / 2)


def test_a_model_needs_no_memory_and_tied_weights_count_once():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(10**6, 10**4), nn.Linear(10**4, 10**6, bias=False))
    model[1].weight = model[0].weight
    assert zl.plan(model, ranks=4096).table.equals(zl.plan(1e10, ranks=4096).table)


@pytest.mark.peer
def test_a_hugging_face_config_describes_the_model(tmp_path):
    pytest.importorskip("transformers")
    for name, parameters, experts in [
        ("Llama", 6_738_415_616, 0),
        ("Mixtral", 46_702_792_704, 45_097_156_608),
    ]:
        file = tmp_path / "config.json"  # transformers' defaults are Llama 2 7B and Mixtral 8x7B
        file.write_text(json.dumps({"model_type": name.lower(), "architectures": [f"{name}ForCausalLM"]}))
        held = zl.plan(file, ranks=8, ep_size=8 if experts else None).table.device_parameters[0]
        assert held == 2 * (parameters - experts * 7 / 8)


def test_the_headline_names_the_first_stage_that_fits():
    assert zl.plan("7.5B", ranks=64, device_gb=24).figure.headline.startswith(
        "Stage 2 is the first that fits"
    )
    assert zl.plan("1T", ranks=8, device_gb=80).figure.headline.startswith("No stage fits")
    assert "persistence threshold" in zl.plan(nn.Linear(8, 8), ranks=2).figure.headline


@pytest.mark.parametrize(
    "options",
    [
        {"model": 1, "ranks": 1},
        {"model": "7.5B", "ranks": 64, "device_gb": 120},
        {"model": "999.9T", "ranks": 2**20, "offload": "optimizer", "accumulation_steps": 999},
        {
            "model": "47B",
            "ranks": 3000,
            "expert_parameters": "45B",
            "ep_size": 8,
            "offload": "all",
            "device_gb": 80,
        },
    ],
)
def test_no_label_overlaps_or_is_cut_off(options):
    figure = zl.plan(**options).figure
    labels = [
        (text.get_text(), text.get_window_extent()) for text in figure.artists if isinstance(text, Text)
    ]
    assert len(labels) > 25
    for words, box in labels:
        assert "…" not in words
        assert figure.bbox.contains(*box.min), words
        assert figure.bbox.contains(*box.max), words
    assert not [(a, b) for (a, one), (b, other) in combinations(labels, 2) if one.overlaps(other)]


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("big", {}, "must be a count"),
        (float("nan"), {}, "must be a count"),
        (0, {}, "at least one"),
        (nn.ReLU(), {}, "no parameters"),
        (1e9, {"ranks": 0}, "ranks must be a whole number"),
        (1e9, {"accumulation_steps": 1.5}, "accumulation_steps must be a whole number"),
        (1e9, {"precision": "int8"}, "one of 'fp32'"),
        (1e9, {"offload": "nvme"}, "one of 'none'"),
        (1e9, {"device_gb": -1}, "positive number"),
        (1e9, {"ep_size": 2}, "needs experts"),
        (1e9, {"ep_size": 3, "expert_parameters": 5e8}, "must divide ranks"),
        (1e9, {"expert_parameters": 2e9}, "cannot be more"),
        (1e9, {"tokens": 100}, "zl.MoE layers"),
        (zl.MoE(4, nn.Linear(4, 4), 6), {"ep_size": 4}, "divide the number of experts"),
    ],
)
def test_bad_input_is_explained(model, options, words):
    with pytest.raises(ValueError, match=words):
        zl.plan(model, **{"ranks": 8, **options})
