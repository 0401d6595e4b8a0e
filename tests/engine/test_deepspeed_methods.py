"""Methods that DeepSpeed scripts call beside the three of the step."""

from contextlib import nullcontext

import pytest
import safetensors.torch
import torch

import zmoe_lab as zl
from tests.engine import harness, reference
from tests.state import common
from zmoe_lab.events import BucketFlushed


def two_passes_for_one_step(stage, held_back):
    engine, flushes = common.start(2, stage=stage), []
    engine.subscribe(lambda event: isinstance(event, BucketFlushed) and flushes.append(event))
    with zl.trace(engine):
        with engine.no_sync() if held_back else nullcontext():
            common.backward(engine, micro=0)
        early = len(flushes)
        if held_back and stage < 2:
            with pytest.raises(RuntimeError, match="outside no_sync"):
                engine.step()
        common.backward(engine, micro=1)
        grads = common.read(engine, zl.safe_get_full_grad)
        engine.step()
    return early, grads


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_no_sync_saves_a_reduction_and_changes_no_gradient(ranks, stage):
    pool = ranks(4 if stage == 1 else 2)
    run = pool.run(two_passes_for_one_step, stage, True)
    (early, grads), (usual, expected) = run[0], pool.run(two_passes_for_one_step, stage, False)[0]
    assert usual > 0
    assert early == (usual if stage == 2 else 0)
    torch.testing.assert_close(grads, expected)
    assert zl.diagnose(run.trace).errors == []


def save_for_others(folder):
    model = reference.Net(harness.our_moe(2))
    model.head.weight = model.embed.weight
    model.middle.bias.requires_grad_(False)
    config = harness.config(stage=3, offload="optimizer+param", precision="bf16")
    engine = zl.initialize(model=model, config=config)[0]
    common.train(engine, 1)
    assert engine.save_16bit_model(folder / "new")
    engine.save_16bit_model(folder / "new", "model.safetensors", exclude_frozen_parameters=True)
    with pytest.raises(zl.CheckpointError, match=r"Could not save pytorch_model\.bin"):
        engine.save_16bit_model(folder / "new" / "model.safetensors")
    return engine.full_state_dict()


def test_save_16bit_model_writes_every_expert_in_the_working_precision(ranks, tmp_path):
    expected = {name: t.bfloat16() for name, t in ranks(4).run(save_for_others, tmp_path)[0].items()}
    common.assert_equal(torch.load(tmp_path / "new" / "pytorch_model.bin", weights_only=True), expected)
    del expected["middle.bias"]
    common.assert_equal(safetensors.torch.load_file(tmp_path / "new" / "model.safetensors"), expected)
