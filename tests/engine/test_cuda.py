"""The parity check on real GPUs, with NCCL, the copy stream and pinned memory."""

import pytest

from tests.engine import harness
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
