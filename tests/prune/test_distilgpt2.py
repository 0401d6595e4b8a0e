"""A real model, unmodified, pruned under ZeRO-3."""

import pytest
import torch

import zmoe_lab as zl
from tests.benchmarks import pruning


def prune_half(folder):
    engine = pruning.start()
    pruner = zl.Pruner(engine, 0.5, "snip")
    ids = torch.arange(16)[None] + 100 * engine.global_rank
    engine.backward(engine(ids, labels=ids).loss)
    pruner.prune()
    engine.step()
    engine.save_checkpoint(folder)
    return pruner.report()


@pytest.mark.peer
def test_distilgpt2_is_pruned_to_half_and_loads_back(tmp_path):
    from transformers import AutoModelForCausalLM

    report = zl.launch(prune_half, tmp_path, ranks=2, device="cpu")[0]
    model = AutoModelForCausalLM.from_pretrained(pruning.MODEL)
    before = {name: param.detach().clone() for name, param in model.named_parameters()}
    model.load_state_dict(zl.get_fp32_state_dict_from_zero_checkpoint(tmp_path))

    changed = {name: param[param != before[name]] for name, param in model.named_parameters()}
    assert not any(values.any() for values in changed.values())
    assert {name for name, values in changed.items() if len(values)} == set(report.shapes)
    assert len(report.shapes) == 6 * 4
    weights = torch.cat([model.get_parameter(name).flatten() for name in report.shapes])
    assert 2 * (weights == 0).sum() == len(weights)
    assert zl.views.pruning(report).headline.startswith("50% of 42,467,328 weights")
