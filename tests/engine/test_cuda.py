"""The parity check on real GPUs, with NCCL, the copy stream and pinned memory."""

import pytest
import torch

from tests.engine import harness
from tests.engine.test_parity import PLACEMENTS

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("stage", "offload"), PLACEMENTS)
@pytest.mark.parametrize("world", [1, 2])
def test_parity(ranks, world, stage, offload, precision):
    if torch.cuda.device_count() < world:
        pytest.skip(f"needs {world} GPU(s)")
    scenario = harness.moe_scenario(world, stage=stage, offload=offload, accumulation=3, precision=precision)
    harness.check(ranks(world, device="cuda"), scenario)
