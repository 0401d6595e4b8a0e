"""Small things that the tests of accessors, checkpoints and pruning share."""

from functools import cache

import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests.engine import harness, reference


def start(ep=1, **settings):
    return harness.start(harness.moe_scenario(ep, **settings))


def backward(engine, step=0, micro=0):
    loss = engine(reference.batch(dist.get_rank(), step, micro).to(engine.device))
    engine.backward(loss)
    return loss


def train(engine, steps):
    """Returns the losses."""
    losses = []
    for _ in range(steps * engine.gradient_accumulation_steps()):
        losses.append(backward(engine, engine.global_steps, engine.micro).item())
        engine.step()
    return losses


def read(engine, getter=None, *args):
    getter = getter or zl.safe_get_full_fp32_param
    return {name: getter(param, *args).cpu() for name, param in engine.module.named_parameters()}


def working(engine):
    with zl.GatheredParameters(engine.module.parameters()):
        return {name: param.detach().to("cpu", copy=True) for name, param in engine.module.named_parameters()}


def merged(per_rank):
    """One dict with every rank's experts. Ranks must agree on what they share."""
    whole = {}
    for tensors in per_rank:
        for name, tensor in tensors.items():
            assert torch.equal(whole.setdefault(name, tensor), tensor), f"the ranks differ on {name}"
    return whole


def assert_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert torch.equal(actual[name], tensor), name


def weights(seed=0):
    return {name: weight.clone() for name, weight in _weights(seed).items()}


@cache
def _weights(seed):
    return reference.distinct_weights(reference.Net(reference.PlainMoE), seed)
