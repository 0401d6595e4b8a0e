"""Gradients, norm and updates equal plain PyTorch's in every layout."""

import random
from itertools import combinations, product
from typing import NamedTuple

import pytest

import zmoe_lab as zl
from tests.engine import harness, reference
from zmoe_lab.events import BucketFlushed, ParameterGathered, ParameterReleased

LAYOUTS = [(1, 1), (2, 1), (2, 2), (3, 1), (4, 2), (4, 4)]
PLACEMENTS = [(stage, offload) for stage in range(4) for offload in ("", "optimizer")]
PLACEMENTS += [(3, "param"), (3, "optimizer+param")]
PRECISIONS = ("fp32", "bf16", "fp16")
BUCKETS = ONE_PARAMETER, SEVERAL, WHOLE_MODEL = 1, 150, 500_000_000


class Cell(NamedTuple):
    layout: tuple[int, int]  # the number of ranks, and ep_size
    stage: int
    offload: str
    precision: str
    accumulation: int
    bucket: int
    device: str = "lab"  # in strict mode
    traced: bool = False

    def factors(self):
        offloads = "optimizer" in self.offload, "param" in self.offload
        return self.layout, self.stage, *offloads, self.precision, self.accumulation, self.bucket

    def __str__(self):
        return (
            f"{self.device}-{self.precision}-W{self.layout[0]}-ep{self.layout[1]}-stage{self.stage}-"
            f"{self.offload or 'device'}-A{self.accumulation}-bucket{self.bucket}{'-traced' * self.traced}"
        )


def pairwise(seed=0, traced_every=4):
    """A few cells on `lab` in which any two settings meet in every combination that is possible."""
    settings = product(LAYOUTS, PLACEMENTS, PRECISIONS, (1, 3), BUCKETS)
    cells = [Cell(layout, *placement, *rest) for layout, placement, *rest in settings]
    random.Random(seed).shuffle(cells)  # or ties would all go to the first precision and bucket size
    pairs = {cell: set(combinations(enumerate(cell.factors()), 2)) for cell in cells}
    missing, chosen = set().union(*pairs.values()), []
    while missing:
        best = max(cells, key=lambda cell: len(pairs[cell] & missing))
        missing -= pairs[best]
        chosen.append(best._replace(traced=len(chosen) % traced_every == 0))
    return chosen


def grid(layouts, turns, **options):
    """Every layout with every placement. The (precision, accumulation) `turns` run along the diagonals."""
    return [
        Cell(
            layout,
            *placement,
            *turns[(row + column) % len(turns)],
            BUCKETS[(row + column // 2) % 3],
            **options,
        )
        for (row, layout), (column, placement) in product(enumerate(layouts), enumerate(PLACEMENTS))
    ]


# `cpu` does the same arithmetic as `lab` in half the time, but sees no fault of placement or of timing.
DEFAULT = [
    *pairwise(),
    *grid([(2, 2)], [("fp32", 3), ("fp32", 1), ("bf16", 3)], device="cpu"),
    # Some faults need experts with several ranks in both of their groups, and offload too.
    Cell((4, 2), 2, "optimizer", "fp32", 1, SEVERAL),
]
EXHAUSTIVE = [*pairwise(seed=1, traced_every=1), *grid(LAYOUTS, [("fp32", 1), ("fp32", 3)], device="cpu")]
CELLS = [
    pytest.param(cell, id=str(cell), marks=() if cell in DEFAULT else pytest.mark.exhaustive)
    for cell in dict.fromkeys(DEFAULT + EXHAUSTIVE)
]


@pytest.mark.parametrize("cell", CELLS)
def test_parity(ranks, cell):
    world, ep = cell.layout
    settings = {
        name: getattr(cell, name) for name in ("stage", "offload", "precision", "accumulation", "bucket")
    }
    scenario = harness.moe_scenario(ep, **settings)
    if cell.accumulation > 1 or (cell.device == "lab" and not cell.traced):
        scenario.steps = 2  # these are slow, and the second step shows what the first left behind
    pool = ranks(world) if cell.device == "lab" else ranks(world, device=cell.device)
    results, plain = harness.check(pool, scenario, cell.traced)
    assert plain.first.dropped > 0

    flushes = harness.of_type(results[0], BucketFlushed)
    reductions = scenario.steps * (cell.accumulation if cell.stage >= 2 else 1)
    if cell.bucket == ONE_PARAMETER:
        assert all(len(flush.parameters) == 1 for flush in flushes)
    elif cell.bucket == WHOLE_MODEL:
        assert len(flushes) == 2 * reductions  # one dense bucket and one of experts
    else:
        assert len(flushes) > 3 * reductions
        assert max(flush.numel for flush in flushes) <= SEVERAL
        assert sum(flush.numel for flush in flushes) > len(flushes) * SEVERAL / 2, "buckets leave half empty"
    assert "end of backward" not in {flush.reason for flush in flushes}
    if cell.stage == 3:
        gathers = harness.of_type(results[0], ParameterGathered)
        assert len(harness.of_type(results[0], ParameterReleased)) == len(gathers)
        assert any(gather.prefetch for gather in gathers)


def rank_1_skips(rank, step, micro):
    return reference.batch(rank, step, micro), rank != 1


def one_micro_batch_skips(rank, step, micro):
    return reference.batch(rank, step, micro), (rank + step + micro) % 3 != 0


def nobody_uses_it(rank, step, micro):
    return reference.batch(rank, step, micro), step == 1


@pytest.mark.parametrize("stage", [2, *(pytest.param(s, marks=pytest.mark.exhaustive) for s in (0, 1, 3))])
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
    scenario = harness.moe_scenario(2, inputs=inputs, **settings)
    scenario.steps = 2 if accumulation > 1 else 3
    pool = ranks(4) if stage >= 2 else ranks(4, device="cpu")  # from stage 2 on, buckets leave in every pass
    results, _ = harness.check(pool, scenario, traced=stage == 2)
    dense = [[f.parameters for f in harness.of_type(r, BucketFlushed) if f.kind == "dense"] for r in results]
    assert all(order == dense[0] for order in dense)


def unequal_tokens(rank, step, micro):
    return (reference.batch(rank, step, micro, tokens=[1, 9, 14, 30][rank]),)


@pytest.mark.parametrize("stage", [1, pytest.param(3, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("drop_tokens", [True, False])
@pytest.mark.parametrize("k", [1, 2, 3])
def test_every_gate_with_unequal_token_counts(ranks, stage, k, drop_tokens):
    moe = {"k": k, "drop_tokens": drop_tokens, "capacity_factor": 0.75}
    scenario = harness.moe_scenario(2, moe, unequal_tokens, stage=stage)
    scenario.steps = 2
    _, plain = harness.check(ranks(4), scenario, traced=stage == 3)
    assert (plain.first.dropped > 0) == drop_tokens


def one_token(rank, step, micro):
    return (reference.batch(rank, step, micro, tokens=1),)


@pytest.mark.parametrize(("stage", "ep"), [(2, 2), (3, 2), (3, 1)])
def test_experts_that_get_no_token(ranks, stage, ep):
    """With ep 1, an expert may idle on one holder while the other needs its chunk."""
    scenario = harness.moe_scenario(ep, {"k": 1, "drop_tokens": False}, one_token, stage=stage)
    results, _ = harness.check(ranks(2), scenario, traced=ep == 2)
    grads = harness.assemble(result["steps"][0]["grads"] for result in results)
    assert sum(not grads[f"first.experts.{e}.0.weight"].any() for e in range(4)) >= 2


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (
            {"divisor": lambda world, ep, steps, expert: world * steps / (ep if expert else 1)},
            r"the gradient of first\.experts\.0\.0\.weight at step 0: off by (1\.0.e\+00|9\.9.e-01)",
        ),
        (
            {"norm": lambda shares, device: sum(share.squared for share in shares).sqrt() * 0 + 1},
            r"the norm at step 0 is 1\.0, not",
        ),
        ({"clip": lambda norm, limit: 1.0}, r"the update of \S+ at step [01]: off by"),
    ],
    ids=["divisor", "norm", "clip"],
)
def test_the_parity_check_can_fail(ranks, wrong, words):
    """In bf16, whose tolerance is the widest. test_planted_faults.py tries many more faults."""
    scenario = harness.moe_scenario(2, precision="bf16")
    scenario.options = {"parts": zl.Parts(**wrong)}
    with pytest.raises(AssertionError, match=words):
        harness.check(ranks(2, device="cpu"), scenario, traced=False)
