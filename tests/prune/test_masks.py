"""Masks equal those of plain unsharded pruning, in every layout."""

import itertools

import numpy as np
import pytest
import torch

import zmoe_lab as zl
from tests.engine.harness import assemble
from tests.prune import models, reference
from tests.state import common

CRITERIA = ("magnitude", "snip", "snip_momentum")
SETTINGS = list(itertools.product(CRITERIA, ("unstructured", "4x1", "2x4", "2:4"), ("global", "layer")))
SPARSITIES = (0.2, 0.45)  # twice, since the second round must respect the first


def prune_every_way(stage, offload, ties, settings):
    """Given gradients, and a learning rate of 0, make the scores the same in every layout."""
    engine, results = models.start(ties, stage=stage, offload=offload), []
    engine.optimizer.param_groups[0]["lr"] = 0.0
    weights, grads = models.values(0, ties), [models.values(seed, ties) for seed in (1, 2)]
    shards = [engine.shards[name] for name in models.PRUNED if name in engine.shards]

    def give(grad):
        engine.backward(0 * engine.module.head(torch.ones(4, device=engine.device)).sum())
        for shard in shards:
            zl.safe_set_full_grad(shard.param, grad[shard.name])

    for criterion, pattern, scope in settings:
        pruner = zl.Pruner(engine, criterion=criterion, pattern=pattern, scope=scope, momentum=0.5)
        if criterion != "magnitude":
            give(grads[0])
            engine.step()
        pruner.prune(SPARSITIES[0])
        if criterion != "magnitude":
            give(grads[1])
        pruner.prune(SPARSITIES[1])
        results.append([pieces(shards), {s.name: zl.safe_get_full_fp32_param(s.param).cpu() for s in shards}])
        if criterion != "magnitude":
            engine.step()
        pruner.remove()
        for shard in shards:
            zl.safe_set_full_fp32_param(shard.param, weights[shard.name])
    return results


def pieces(shards):
    return {s.name: (s.shape, s.start, s.pruned.to("cpu", copy=True), s.stop) for s in shards}


def expected_masks(ties, criterion, pattern, scope):
    weights, first, second = ({n: models.values(s, ties)[n].numpy() for n in models.PRUNED} for s in range(3))
    scores = {n: abs(w if criterion == "magnitude" else w * first[n]) for n, w in weights.items()}
    masks = reference.masks(scores, models.INPUTS_FIRST, SPARSITIES[0], pattern, scope)
    if criterion != "magnitude":
        memory = np.float32(0.5 if criterion == "snip_momentum" else 0)
        scores = {n: abs(w * second[n]) + memory * scores[n] for n, w in weights.items()}
    return reference.masks(scores, models.INPUTS_FIRST, SPARSITIES[1], pattern, scope, masks), weights


def check(pool, stage, offload, ties, settings):
    per_rank = list(pool.run(prune_every_way, stage, offload, ties, settings))
    for setting, *results in zip(settings, *per_rank, strict=True):
        masks, after = assemble(r[0] for r in results), common.merged(r[1] for r in results)
        expected, weights = expected_masks(ties, *setting)
        assert masks.keys() == expected.keys()
        for name, mask in expected.items():
            assert np.array_equal(masks[name].numpy(), mask), (setting, name)
            assert np.array_equal(after[name].numpy(), weights[name] * ~mask), (setting, name)


LAYOUTS = list(itertools.product((1, 2, 4), range(4)))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("world", "stage"), LAYOUTS)
def test_every_setting_in_every_layout(ranks, world, stage):
    check(ranks(world, device="cpu"), stage, "", stage % 2 == 1, SETTINGS)


@pytest.mark.parametrize(("turn", "layout"), list(enumerate(LAYOUTS)), ids=str)
def test_every_setting_and_every_layout_on_the_device(ranks, turn, layout):
    world, stage = layout
    offload = ("", "optimizer", "optimizer+param" if stage == 3 else "")[turn % 3]
    check(ranks(world), stage, offload, turn % 2 == 1, [SETTINGS[turn], SETTINGS[-1 - turn]])


def test_ties_and_tiles_across_three_shards(ranks):
    check(ranks(3), 3, "", True, [setting for setting in SETTINGS[:8] if "global" in setting])
