"""transformers' MoE models on our dispatcher, against the untouched model in one process."""

import json
from functools import partial

import pytest
import torch

import zmoe_lab as zl
from tests.moe import families
from tests.moe import spread_jobs as jobs
from tests.moe.spread_jobs import Setup
from tests.preloading import launcher_with

BIG_THREE = ("mixtral", "qwen3_moe", "deepseek_v3")
MATRIX = [(world, Setup(family, stage)) for world in (2, 4) for family in BIG_THREE for stage in (1, 2, 3)]
QUICK = [
    *((2, Setup(family, stage)) for family, stage in zip(BIG_THREE, (1, 2, 3), strict=True)),
    (4, Setup("mixtral", 3, offload="optimizer+param", how="checkpointing")),
]
RARE = [
    *(case for case in MATRIX if case not in QUICK),
    *((2, Setup(family, 3)) for family in ("llama4_text", "jetmoe", "dbrx", "qwen2_moe", "ergo")),
    (4, Setup("qwen3_moe", 3, how="LoRA")),
    (2, Setup("qwen3_moe", 1, how="LoRA afterwards")),
    (2, Setup("deepseek_v3", 2, how="idle rank")),
    (2, Setup("mixtral", 0, how="config")),
    (2, Setup("gpt_oss", 2, offload="optimizer", how="loaded on rank 0")),
    (4, Setup("mixtral", 2, ep_size=4)),
    (4, Setup("mixtral", 3, how="Init")),
    (4, Setup("qwen3_moe", 3, ep_size=4, how="LoRA afterwards")),
    (2, Setup("deepseek_v3", 3, how="reentrant checkpointing")),
]


@pytest.fixture(scope="module")
def launch():
    modules = (f"transformers.models.{family}.modeling_{family}" for family in BIG_THREE)
    with launcher_with(*modules, "peft") as launch:
        yield partial(launch, device=zl.Lab(strict=True), timeout=200)


@pytest.mark.parametrize(
    ("world", "setup"),
    [*QUICK, *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in RARE)],
    ids=str,
)
def test_a_step_matches_the_untouched_model_and_each_rank_holds_only_its_experts(launch, world, setup):
    run = launch(jobs.one_step, setup, ranks=world)
    plain, before, norm = jobs.plain_step(setup, world)
    assert norm > jobs.CLIP, "clipping must trigger"
    assert run[0]["norm"] == pytest.approx(norm, rel=1e-5)
    exported, wanted = run[0]["state"], plain.state_dict()
    assert exported.keys() == wanted.keys()
    for name, weight in wanted.items():
        rounding = torch.finfo().eps * weight.norm()  # of the stored weight
        allowed = 1e-5 * (weight - before[name]).norm() + 1e-7 * jobs.CLIP + rounding
        assert (exported[name] - weight).norm() <= allowed, name

    stacked = [
        name
        for name, _ in plain.named_parameters()
        if name.endswith(("input_linear.weight", "output_linear.weight"))
        or (".experts." in name and setup.family != "jetmoe")
    ]
    assert stacked
    for result in run:
        for name, param in plain.named_parameters():
            share = setup.ep_size if name in stacked else 1
            assert torch.Size(result["held"][name]).numel() * share == param.numel(), name

    fresh, ids = jobs.plain_model(setup).eval(), families.batch(9)
    fresh.load_state_dict(exported)
    torch.testing.assert_close(fresh(ids).logits, plain.eval()(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["", "LoRA"])
def test_a_checkpoint_resumes_at_any_ep_size_and_exports_the_original_names(launch, tmp_path, how):
    resumed = [Setup(stage=3, ep_size=4, how=how), Setup(stage=1, ep_size=0, how=how)]
    results = launch(jobs.resume, tmp_path, Setup(how=how), resumed, ranks=4)[0]
    for setup in resumed:
        torch.testing.assert_close(results[setup], results["straight"], rtol=0, atol=2e-6)
    exported = zl.get_fp32_state_dict_from_zero_checkpoint(tmp_path)
    torch.testing.assert_close(exported, results["saved"], rtol=0, atol=0)
    assert json.loads(next(tmp_path.glob("*/manifest.json")).read_text())["format"] == 2
    if not how:
        model = families.build("mixtral")
        model.save_pretrained(tmp_path / "hub", state_dict=dict(exported))
        loaded = type(model).from_pretrained(tmp_path / "hub")
        torch.testing.assert_close(loaded.state_dict(), results["saved"], rtol=0, atol=0)


@pytest.mark.exhaustive
def test_a_checkpoint_of_the_untouched_model_resumes_spread(launch, tmp_path):
    results = launch(jobs.resume, tmp_path, Setup(ep_size=0), [Setup(stage=3)], ranks=4)[0]
    torch.testing.assert_close(results[Setup(stage=3)], results["straight"], rtol=0, atol=2e-6)
    assert json.loads(next(tmp_path.glob("*/manifest.json")).read_text())["format"] == 1


def test_a_spread_model_is_traced_expert_by_expert(launch):
    trace = launch(jobs.traced, Setup("deepseek_v3", 3, how="checkpointing"), ranks=2).trace
    report = zl.diagnose(trace)
    assert not report.errors, report
    assert report.checks["dispatch"].status == report.checks["tokens"].status == "passed"
    assert trace.info.ep_size == 2
    assert trace.routing.groupby("expert").expert_rank.unique().map(list).tolist() == [[0], [0], [1], [1]]
    assert len(trace.routing) == 2 * 2 * jobs.ACCUMULATION * families.EXPERTS
    assert sorted(trace.scaling.query("kind == 'expert'").expert.unique()) == [0, 1, 2, 3]


@pytest.mark.parametrize("ep_size", [2, pytest.param(0, marks=pytest.mark.exhaustive)])
def test_a_fault_in_one_expert_of_a_stack_names_that_expert(launch, ep_size):
    (error,) = zl.diagnose(launch(jobs.traced, Setup(ep_size=ep_size), 3, ranks=2).trace).errors
    assert error.check == "gradient_scale"
    assert "1 of 16 expert gradients (model.layers.1.mlp.experts.down_proj[3]) are 2 times" in error.message


def test_pruning_gives_the_same_masks_at_any_ep_size(launch):
    settings = {"sparsity": 0.3, "scope": "layer", "pattern": "2:4"}
    todo = {ep: partial(jobs.pruned, Setup(stage=3, ep_size=ep), **settings) for ep in (0, 2)}
    (whole, report), (spread, spread_report) = launch(jobs.run_all, todo, ranks=4)[0].values()
    torch.testing.assert_close(spread, whole, rtol=0, atol=0)
    zeros = sum(int((one == 0).sum()) for one in whole.values()) / sum(one.numel() for one in whole.values())
    assert report.model_sparsity == spread_report.model_sparsity == pytest.approx(zeros)
    assert (whole["model.layers.0.mlp.experts.down_proj"] == 0).float().mean() == pytest.approx(0.3, abs=0.01)


def test_misuse_is_named(launch):
    said = launch(jobs.misuse, ranks=2)[0]
    assert "ranks (2) and the number of experts (4). Use 1 or 2" in said["size"]
    assert said["left whole"]
    assert "no stacked experts in this Linear" in said["dense"]
    assert "a module for each expert" in said["listed"]
    assert "before initialize" in said["late"]
    assert "spread with ep_size 2 already" in said["again"]
    assert "only this rank's experts" in said["state_dict"]
    assert said["copies agree"]
    assert "Train a spread model with zl.initialize" in said["DDP"]
    assert said["DeepSpeed's helpers"] == ((True, families.EXPERTS), 4)


def test_a_saved_adapter_loads_into_a_model_that_is_spread_already(launch, tmp_path):
    plain = families.with_lora(families.build("mixtral"))
    with torch.no_grad():
        for param in plain.parameters():
            param.normal_() if param.requires_grad else None
    plain.save_pretrained(tmp_path)
    loaded = launch(jobs.load_adapter_after_spreading, tmp_path, ranks=2)[0]
    torch.testing.assert_close(loaded, dict(plain.state_dict()), rtol=0, atol=0)


def test_the_config_section_is_read_like_deepspeeds():
    def read(**section):
        return zl.read_config({"train_batch_size": 4, "expert_parallel": section})

    assert read(enabled=True, autoep_size=2, top_k="auto", use_grouped_mm=False).resolve(4).ep_size == 2
    assert read(enabled=False, autoep_size=2, top_k=3, unheard_of=1).resolve(4).ep_size is None
    for key, value in {"top_k": 3, "route_scale": 2.5, "expert_tensor_parallel_size": 2}.items():
        with pytest.raises(zl.ConfigError, match=f"expert_parallel.{key}: .* is not supported"):
            read(enabled=True, **{key: value}).resolve(4)
