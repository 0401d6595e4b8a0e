"""Objects that release 895698a stored with `torch.save` still load and work.

In `stored-895698a.pt`, `objects` is what `make` returned then, and `expected` what `use` gave there.
"""

from pathlib import Path

import torch
from torch import nn

import zmoe_lab as zl

CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "Adam"},
    "zero_optimization": {"stage": 2},
}


def train():
    torch.manual_seed(0)
    model = zl.MoE(4, nn.Linear(4, 4), num_experts=2, k=2, top2_2nd_expert_sampling=False)
    engine, *_ = zl.initialize(model=model, config=CONFIG)
    with zl.trace(engine):
        engine.backward(engine(torch.randn(6, 4))[0].sum())
        engine.step()
    return model


def make():
    run = zl.launch(train, ranks=1, device="cpu")
    return {"run": run, "parts": zl.Parts(), "plan": zl.plan(1e9, ranks=8), "config": zl.read_config(CONFIG)}


def use(run, parts, plan, config):
    trained = run[0]
    trained.load_state_dict(trained.state_dict())
    return {
        "output": trained(torch.linspace(-1, 1, 24).view(6, 4))[0].detach(),
        "norm": run.trace.norms["reported"].item(),
        "divisor": parts.divisor(4, 2, 3, True),
        "bytes": plan.table["device_bytes"].tolist(),
        "honoured": sorted(zl.read_config(config).honoured),
    }


def test_stored_objects_give_the_answers_that_they_gave():
    stored = torch.load(Path(__file__).with_name("stored-895698a.pt"), weights_only=False)
    got, expected = use(**stored["objects"]), stored["expected"]
    torch.testing.assert_close(got.pop("output"), expected.pop("output"))
    assert got == expected
