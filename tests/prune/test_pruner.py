"""Pruning during training: schedules, checkpoints, memory, errors and the picture."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zmoe_lab as zl
from tests.engine import harness
from tests.prune import models
from tests.state import common
from zmoe_lab import events

GRADUAL = {"sparsity": 0.6, "criterion": "snip_momentum", "pattern": "4x1", "schedule": [1, 3]}


def zeros(tensors):
    return {name: tensor == 0 for name, tensor in tensors.items() if name in models.PRUNED}


def train_gradually(folder):
    settings = {"stage": 3, "offload": "optimizer+param", "precision": "bf16"}
    engine = models.start(**settings)
    pruner = zl.Pruner(engine, **GRADUAL)
    common.train(engine, 2)
    engine.save_checkpoint(folder)
    early = engine.full_state_dict()
    common.train(engine, 1)
    late = engine.full_state_dict()
    common.train(engine, 1)
    final = engine.full_state_dict()
    common.assert_equal(zeros(final), zeros(late))
    working = zeros(common.working(engine))
    common.assert_equal(working, {name: zeros(final)[name] for name in working})
    assert pruner.sparsity() == {n: z.double().mean().item() for n, z in zeros(final).items()}

    resumed = models.start(**settings)
    zl.Pruner(resumed, **GRADUAL)
    resumed.load_checkpoint(folder)
    common.train(resumed, 2)
    common.assert_equal(resumed.full_state_dict(), final)
    return pruner.report(), early


@pytest.fixture(scope="module")
def gradual(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pruned")
    return folder, *ranks(2).run(train_gradually, folder)[0]


def test_a_schedule_follows_the_cubic_and_resumes_exactly(gradual):
    report = gradual[1]
    assert list(report.shapes) == models.PRUNED  # no router, embedding or tied head
    tiles = sum(torch.Size(shape).numel() for shape in report.shapes.values()) / 4
    rounds = [(one.step, sum(one.zeros.values())) for one in report.rounds]
    assert rounds == [(1, 4 * round(0.6 * 7 / 8 * tiles)), (3, 4 * round(0.6 * tiles))]


def resume_without_a_pruner(folder):
    engine = models.start(stage=1)
    engine.load_checkpoint(folder)
    common.train(engine, 1)
    return common.working(engine)


def test_masks_hold_on_another_layout_with_no_pruner(ranks, gradual):
    folder, _, saved = gradual
    after = common.merged(ranks(3).run(resume_without_a_pruner, folder))
    common.assert_equal(zeros(after), zeros(saved))
    assert not torch.equal(after["linear.weight"], saved["linear.weight"])


def test_the_view(gradual):
    report = gradual[1]
    assert zl.views.pruning(report).headline.startswith("60% of 496 weights are pruned")
    assert zl.views.pruning(report, "flipped").png().startswith(b"\x89PNG")
    assert report.masks["flipped.weight"].shape == (20, 12)
    for name, mask in report.masks.items():
        assert name == "conv.weight" or mask.sum() == report.rounds[-1].zeros[name]
    first, last = (sum(one.zeros.values()) // 4 for one in report.rounds)
    bins = [(edges, count) for counts in report.scores.values() for edges, count in counts.items()]
    limit = report.rounds[-1].thresholds["conv.weight"]
    assert sum(n for (_, high), n in bins if high <= limit) < last - first
    assert sum(n for (low, _), n in bins if low <= limit) >= last - first
    with pytest.raises(ValueError, match=r"no layer 'head\.weight'"):
        zl.views.pruning(report, "head")


def overflow_on_schedule():
    engine = models.start(precision="fp16")
    stale = zl.Pruner(engine, 0.9, schedule=[1])
    pruner = zl.Pruner(engine, 0.5, "snip", schedule=[1], exclude=["moe.experts.1", "*nv.weight"])
    common.backward(engine)
    zl.safe_set_full_grad(engine.module.linear.weight, torch.full((4, 20), torch.inf))
    with pytest.raises(RuntimeError, match=r"linear\.weight has weights or gradients that are not finite"):
        pruner.prune()
    engine.step()
    common.train(engine, 1)
    assert not stale.report().rounds
    return [(one.step, list(one.zeros)) for one in pruner.report().rounds]


def test_a_skipped_step_is_made_up_for_and_exclusions_hold(ranks):
    assert ranks(2).run(overflow_on_schedule)[1] == [(2, models.PRUNED[1:4])]


def misuse():
    engine = models.start(stage=3)
    before = common.read(engine)
    for options, words in [
        ({"sparsity": 1}, r"in \[0, 1\)"),
        ({"sparsity": -0.1}, r"in \[0, 1\)"),
        ({"sparsity": float("nan")}, r"in \[0, 1\)"),
        ({"sparsity": 0.6, "pattern": "2:4"}, "2:4 stops at 0.5"),
        ({"pattern": "8x1"}, r"conv\.weight has 12 outputs, which is no multiple of 8"),
        ({"pattern": "4:2"}, "keeps N of every M"),
        ({"pattern": "1x3", "exclude": ["conv", "linear", "*.0"]}, r"experts\.1\.weight has 4 inputs"),
        ({"criterion": "SNAP"}, "snip_momentum"),
        ({"exclude": "lineer"}, "match no layer"),
        ({"exclude": "*"}, "nothing to prune"),
        ({"schedule": [0]}, "from 1 up"),
        ({"schedule": 5}, "from 1 up"),
        ({"schedule": range(100, 10)}, "from 1 up"),
    ]:
        with pytest.raises(ValueError, match=words):
            zl.Pruner(engine, **options).prune()
    with pytest.raises(TypeError, match="exclude takes names"):
        zl.Pruner(engine, exclude=[engine.module.conv])
    with pytest.raises(zl.RankMismatchError, match="snip"):
        zl.Pruner(engine, criterion=["magnitude", "snip"][dist.get_rank()])
    with pytest.raises(RuntimeError, match="SNIP needs a gradient"):
        zl.Pruner(engine, criterion="snip").prune()
    common.assert_equal(common.read(engine), before)


def test_bad_input_names_its_cause_and_changes_nothing(ranks):
    ranks(2).run(misuse)


def roll_back(folder):
    engine = models.start(stage=2)
    pruner = zl.Pruner(engine, schedule=[1, 2])
    engine.save_checkpoint(folder)
    common.train(engine, 1)
    first = pruner.report().rounds
    engine.load_checkpoint(folder)
    common.train(engine, 1)
    assert sum(pruner.sparsity().values()) > 0
    assert pruner.report().rounds == first


def prune_in_torchs_modes(folder):
    engine = models.start(stage=3)
    with torch.device(engine.device), torch.inference_mode():
        zl.Pruner(engine, 0.2).prune()
    pruner = zl.Pruner(engine, 0.5, exclude=["conv", "moe.experts.1"] if dist.get_rank() else [])
    pruner.prune()
    assert list(pruner.sparsity()) == models.PRUNED[1:4]


def prune_computed_weights(folder):
    for norm in (nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm):
        model = nn.Sequential(nn.Linear(4, 4), norm(nn.Linear(4, 4)))
        engine = zl.initialize(model=model, config=harness.config(stage=3))[0]
        with pytest.raises(ValueError, match="'1' computes its weight"):
            zl.Pruner(engine)
        assert list(zl.Pruner(engine, exclude="1").sparsity()) == ["0.weight"]


@pytest.mark.parametrize("scenario", [roll_back, prune_in_torchs_modes, prune_computed_weights])
def test_less_usual_uses(ranks, tmp_path, scenario):
    ranks(2).run(scenario, tmp_path)


def measure(layers, width, pattern):
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
    engine = zl.initialize(model=model, config=harness.config(stage=3))[0]
    accelerator, moved = engine.accelerator, []
    gc.collect()  # an earlier engine that died during the measurement would hide some of the peak
    floor, _ = accelerator.allocated_bytes(), accelerator.take_peak_bytes()
    stop = engine.subscribe(lambda e: isinstance(e, events.CollectiveStarted) and moved.append(e))
    zl.Pruner(engine, pattern=pattern).prune()
    stop()
    assert [event.op for event in moved if event.group != "control"] == []
    shard_bytes = 4 * layers * width**2 / dist.get_world_size()
    return (accelerator.take_peak_bytes() - floor) / shard_bytes, len(moved)


@pytest.mark.parametrize("pattern", ["unstructured", "2:4"])
def test_global_pruning_gathers_nothing_and_its_memory_follows_the_shard(ranks, pattern):
    few, many = (ranks(4).run(measure, layers, 64, pattern)[0] for layers in (12, 24))
    assert few[0] < 2  # gathering the scores would take 4
    assert many[0] <= few[0]
    assert few[1] == many[1]  # collectives


def trace_pruning():
    engine = models.start(stage=2, precision="bf16")
    with zl.trace(engine):
        zl.Pruner(engine, **GRADUAL)
        common.train(engine, 4)


def test_a_pruned_run_is_diagnosed_as_healthy():
    trace = zl.launch(trace_pruning, ranks=2, device="cpu").trace
    assert set(trace.pruning.parameter) == set(models.PRUNED)
    assert [finding for finding in zl.diagnose(trace).findings if finding.severity == "error"] == []
