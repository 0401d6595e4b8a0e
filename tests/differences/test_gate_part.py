"""Padding takes no slot, whatever rule a gate given through `Parts` drops by."""

import pytest
import torch

import zmoe_lab as zl
from zmoe_lab.moe.gate import top_k_gate


def most_probable_first(logits, k, capacity):
    weights, experts = logits.softmax(-1).topk(k, -1)
    ahead = (experts == experts.T) & (weights < weights.T)
    return experts, weights, ahead.sum(1, keepdim=True) < capacity


def run(gate, k, used, padded=True):
    """Experts have two slots each, with or without the padding."""
    torch.manual_seed(0)
    options = {"capacity_factor": 0.01, "min_capacity": 2, "top2_2nd_expert_sampling": False}
    layer = zl.MoE(4, torch.nn.Linear(4, 4), num_experts=3, k=k, use_rts=False, **options)
    config = {"optimizer": {"type": "SGD"}}
    engine = zl.initialize(model=layer, config=config, parts=zl.Parts(gate=gate))[0]
    tokens, used = torch.randn(16, 4).to(engine.device), used.to(engine.device)
    output, _, counts = engine(tokens, used) if padded else engine(tokens[used])
    engine.backward(output.square().sum())
    return output.detach(), counts, zl.safe_get_full_grad(layer.gate.weight)


USED = torch.arange(16) % 3 == 2


@pytest.mark.parametrize(("gate", "k"), [(top_k_gate, 1), (top_k_gate, 2), (most_probable_first, 1)])
def test_real_tokens_are_served_as_if_there_were_no_padding(ranks, gate, k):
    output, *rest = ranks(2).run(run, gate, k, USED)[0]
    expected, *expected_rest = ranks(2).run(run, gate, k, USED, False)[0]
    assert expected.any()
    assert not output[~USED].any()
    torch.testing.assert_close([output[USED], *rest], [expected, *expected_rest])


def test_a_batch_of_nothing_but_padding_is_served_with_zeros(ranks):
    results = ranks(2).run(run, most_probable_first, 1, torch.zeros(16, dtype=torch.bool))[0]
    assert not any(result.any() for result in results)
