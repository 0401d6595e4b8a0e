"""Gradients, norm and updates equal plain PyTorch's in every layout. All of it runs in strict mode."""

import itertools

import pytest

from tests.engine import harness, reference
from zmoe_lab.events import BucketFlushed, ParameterGathered, ParameterReleased

LAYOUTS = [(1, 1), (2, 1), (2, 2), (3, 1), (4, 2), (4, 4)]
PLACEMENTS = [(stage, offload) for stage in range(4) for offload in ("", "optimizer")]
PLACEMENTS += [(3, "param"), (3, "optimizer+param")]
ONE_PARAMETER, SEVERAL, WHOLE_MODEL = 1, 150, 500_000_000
HALF_PRECISION_TURNS = [("bf16", 1), ("fp16", 3), ("bf16", 3), ("fp16", 1)]


def tier(precision, layout, placement, accumulation):
    """The marks that say when a cell runs. Diagonals spread a sample over both layouts and placements."""
    diagonal = LAYOUTS.index(layout) + PLACEMENTS.index(placement)
    if precision == "fp32":
        return () if (diagonal + accumulation) % 5 == 0 else pytest.mark.exhaustive
    if (precision, accumulation) != HALF_PRECISION_TURNS[diagonal % 4]:
        return pytest.mark.beyond_ci
    return () if diagonal % 7 == 3 else pytest.mark.exhaustive


def matrix(precision):
    cells = itertools.product(LAYOUTS, PLACEMENTS, (1, 3))
    for number, (layout, placement, accumulation) in enumerate(cells):
        (world, ep), (stage, offload) = layout, placement
        bucket = (ONE_PARAMETER, SEVERAL, WHOLE_MODEL)[number % 3]  # 3 shares no factor with the cycles above
        name = (
            f"{precision}-W{world}-ep{ep}-stage{stage}-{offload or 'device'}-A{accumulation}-bucket{bucket}"
        )
        settings = {"stage": stage, "offload": offload, "accumulation": accumulation, "bucket": bucket}
        marks = tier(precision, layout, placement, accumulation)
        yield pytest.param(world, ep, {**settings, "precision": precision}, id=name, marks=marks)


@pytest.mark.parametrize(("world", "ep", "settings"), [*matrix("fp32"), *matrix("bf16"), *matrix("fp16")])
def test_parity(ranks, world, ep, settings):
    scenario = harness.moe_scenario(ep, **settings)
    if settings["accumulation"] > 1:
        scenario.steps = 2  # windows are slow, and the second shows what the first left behind
    results, plain = harness.check(ranks(world), scenario)
    assert plain.first.dropped > 0

    flushes = harness.of_type(results[0], BucketFlushed)
    trips = scenario.steps * (settings["accumulation"] if settings["stage"] >= 2 else 1)
    if settings["bucket"] == ONE_PARAMETER:
        assert all(len(flush.parameters) == 1 for flush in flushes)
    elif settings["bucket"] == WHOLE_MODEL:
        assert len(flushes) == 2 * trips  # one dense bucket and one of experts
    else:
        assert len(flushes) > 3 * trips
        assert max(flush.numel for flush in flushes) <= SEVERAL
    assert "end of backward" not in {flush.reason for flush in flushes}
    if settings["stage"] == 3:
        gathers = harness.of_type(results[0], ParameterGathered)
        assert len(harness.of_type(results[0], ParameterReleased)) == len(gathers)
        assert any(gather.prefetch for gather in gathers)


def rank_1_skips(rank, step, micro):
    return reference.batch(rank, step, micro), rank != 1


def one_micro_batch_skips(rank, step, micro):
    return reference.batch(rank, step, micro), (rank + step + micro) % 3 != 0


def nobody_uses_it(rank, step, micro):
    return reference.batch(rank, step, micro), step == 1


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize(
    ("inputs", "accumulation"),
    [
        (rank_1_skips, 1),
        pytest.param(one_micro_batch_skips, 3, marks=pytest.mark.exhaustive),
        pytest.param(nobody_uses_it, 1, marks=pytest.mark.exhaustive),
    ],
)
def test_a_parameter_between_two_moe_layers_may_go_unused(ranks, stage, inputs, accumulation):
    settings = {"stage": stage, "accumulation": accumulation, "bucket": 1, "overlap_comm": False}
    results, _ = harness.check(ranks(4), harness.moe_scenario(2, inputs=inputs, **settings))
    dense = [[f.parameters for f in harness.of_type(r, BucketFlushed) if f.kind == "dense"] for r in results]
    assert all(order == dense[0] for order in dense)


def unequal_tokens(rank, step, micro):
    return (reference.batch(rank, step, micro, tokens=[1, 9, 14, 30][rank]),)


@pytest.mark.parametrize("stage", [1, pytest.param(3, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("drop_tokens", [True, False])
@pytest.mark.parametrize("k", [1, 2, 3])
def test_every_gate_with_unequal_token_counts(ranks, stage, k, drop_tokens):
    moe = {"k": k, "drop_tokens": drop_tokens, "capacity_factor": 0.75}
    _, plain = harness.check(ranks(4), harness.moe_scenario(2, moe, unequal_tokens, stage=stage))
    assert (plain.first.dropped > 0) == drop_tokens


def one_token(rank, step, micro):
    return (reference.batch(rank, step, micro, tokens=1),)


@pytest.mark.parametrize("stage", [2, 3])
def test_experts_that_get_no_token(ranks, stage):
    scenario = harness.moe_scenario(2, {"k": 1, "drop_tokens": False}, one_token, stage=stage)
    results, _ = harness.check(ranks(2), scenario)
    grads = harness.assemble(result["steps"][0]["grads"] for result in results)
    assert sum(not grads[f"first.experts.{e}.0.weight"].any() for e in range(4)) >= 2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("stage", "offload"), [(0, ""), (1, ""), (2, "optimizer"), (3, "optimizer+param")])
def test_the_plain_cpu_path(ranks, stage, offload, precision):
    scenario = harness.moe_scenario(2, stage=stage, offload=offload, accumulation=3, precision=precision)
    harness.check(ranks(4, device="cpu"), scenario)


@pytest.mark.parametrize(
    "wrong",
    [
        {"divisor": lambda world, ep, steps, expert: world * steps / (ep if expert else 1)},
        {"norm": lambda shares, device: sum(share.squared for share in shares).sqrt() * 0 + 1},
        {"clip": lambda norm, limit: 1.0},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_the_parity_check_can_fail(ranks, wrong):
    scenario = harness.moe_scenario(2, precision="bf16")
    scenario.options = {"parts": harness.zl.Parts(**wrong)}
    with pytest.raises(AssertionError):
        harness.check(ranks(4), scenario)
