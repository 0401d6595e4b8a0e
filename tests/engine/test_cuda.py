"""The parity check on real GPUs, with NCCL, the copy stream and pinned memory."""

import pytest

from tests.engine import harness
from tests.engine.habits import HABITS
from tests.engine.test_habits import assert_each_works_or_is_refused
from tests.engine.test_parity import PLACEMENTS
from tests.gpus import needs_gpu

pytestmark = needs_gpu


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(("stage", "offload"), PLACEMENTS)
@pytest.mark.parametrize(("world", "ep"), [(1, 1), (2, 2), (4, 2)])
def test_parity(gpu_ranks, world, ep, stage, offload, precision):
    scenario = harness.moe_scenario(ep, stage=stage, offload=offload, accumulation=3, precision=precision)
    scenario.steps = 2
    harness.check(gpu_ranks(world), scenario)


@pytest.mark.parametrize(("stage", "offload"), [(2, "optimizer"), (3, "optimizer+param")])
def test_habits(gpu_ranks, stage, offload):
    drawn = ("reset a layer", "draw through data")  # a GPU draws other random numbers than the reference
    assert_each_works_or_is_refused(
        gpu_ranks(2), stage, offload, [name for name in HABITS if name not in drawn]
    )
