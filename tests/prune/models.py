"""A model with every kind of layer that a pruner knows, in sizes whose tiles straddle shards."""

import torch
import torch.distributed as dist
from torch import nn

import zmoe_lab as zl
from tests.engine import harness, reference

PRUNED = ["conv.weight", "flipped.weight", "linear.weight", *(f"moe.experts.{e}.weight" for e in range(2))]
INPUTS_FIRST = {"flipped.weight"}


class Conv1D(nn.Module):
    """Stored as transformers stores its class of this name."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))

    def forward(self, x):
        return x @ self.weight


class Mixed(nn.Module):
    def __init__(self, ep):
        super().__init__()
        self.embed = nn.Embedding(reference.VOCABULARY, 4)
        self.conv = nn.Conv1d(4, 12, 3, padding=1)
        self.flipped = Conv1D(12, 20)
        self.linear = nn.Linear(20, 4)
        self.moe = harness.our_moe(ep)(4, nn.Linear(4, 4), 2)
        self.head = nn.Linear(4, reference.VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.conv(self.embed(tokens[:-1]).T).T.tanh()
        x = self.linear(self.flipped(x).tanh())
        return nn.functional.cross_entropy(self.head(x + self.moe(x)[0]).float(), tokens[1:])


def values(seed, ties=False):
    drawn = reference.distinct_weights(Mixed(1), seed)
    return {name: (4 * value).round() / 4 if ties else value for name, value in drawn.items()}


def start(ties=False, **settings):
    model = Mixed(1 if dist.get_world_size() % 2 else 2)
    model.load_state_dict(values(0, ties), strict=False)
    return zl.initialize(model=model, config=harness.config(**settings))[0]
