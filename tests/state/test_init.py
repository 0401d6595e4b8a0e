"""A model built under `Init` is never whole, and has the weights that it would have had anyway."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zmoe_lab as zl
from tests.engine import harness
from tests.state import common
from zmoe_lab import device
from zmoe_lab.models import GPT, GPTConfig
from zmoe_lab.zero.access import construction


class Awkward(nn.Module):
    """What constructors do: deep copies, tying, `apply`, kept views, many operands at once."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6, padding_idx=0)
        kept = self.embed.weight.data
        layer = nn.TransformerEncoderLayer(6, 2, 7, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(6, 11)
        self.head.weight = self.embed.weight
        self.apply(lambda module: isinstance(module, nn.Linear) and module.weight.data.normal_())
        self.mean = nn.Parameter(torch.stack([p for p in self.parameters() if p.shape == (6,)]).mean(0))
        kept.mul_(3)


def moe_gpt():
    return GPT(GPTConfig(vocab_size=11, width=8, heads=2, layers=2, experts=4, ep_size=2))


def hugging_face():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=11, n_positions=8, n_embd=8, n_layer=2, n_head=2))


def pretrained():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def build_both_ways(build, seed_by_rank):
    built = []
    for enabled in (False, True):
        torch.manual_seed(dist.get_rank() * seed_by_rank)
        with zl.zero.Init(enabled=enabled):
            model = build()
        if enabled:
            assert max(param.untyped_storage().nbytes() for param in unguarded(model)) <= 4
        built.append(common.read(zl.initialize(model=model, config=harness.config(stage=3))[0]))
    common.assert_equal(*built)


def unguarded(model):
    with torch._C.DisableTorchFunctionSubclass():
        return [param.data for param in model.parameters()]


@pytest.mark.parametrize(
    ("world", "build", "seed_by_rank"),
    [
        (3, Awkward, True),
        (4, moe_gpt, False),
        pytest.param(2, hugging_face, True, marks=pytest.mark.peer),
        pytest.param(2, pretrained, False, marks=pytest.mark.peer),
    ],
)
def test_the_weights_are_those_of_a_plain_build(ranks, world, build, seed_by_rank):
    ranks(world).run(build_both_ways, build, seed_by_rank)


def build_on_the_device(layers, width):
    accelerator = device.current()
    floor = accelerator.allocated_bytes()
    accelerator.take_peak_bytes()
    with zl.Init(), accelerator.device:
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
        model.apply(lambda module: [nn.init.eye_(param) for param in module.parameters(recurse=False)])
    building = accelerator.take_peak_bytes() - floor
    on_host = sum(
        construction._records[param].chunk.untyped_storage().nbytes() for param in model.parameters()
    )
    engine = zl.initialize(model=model, config=harness.config(stage=3))[0]
    peak = accelerator.take_peak_bytes() - floor
    assert engine(torch.ones(width, device=engine.device)).tolist() == [1] * width
    return building, on_host, peak


def test_a_rank_holds_its_shard_and_a_few_parameters(ranks):
    layers, one = 32, 64 * 64 * 4
    for building, on_host, peak in ranks(4).run(build_on_the_device, layers, 64):
        assert building <= 4 * one
        assert on_host == layers * one / 4
        assert peak <= (layers / 4 + 3) * one


def use_before_initialize():
    with zl.Init(dtype=torch.bfloat16):
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))
        with zl.GatheredParameters(model[0].weight, modifier_rank=1):
            if dist.get_rank() == 1:
                model[0].weight.data.fill_(2)
    if dist.get_rank() == 0:  # needs no other rank
        assert sum(param.numel() for param in model.parameters()) == 36
    model[1].load_state_dict({"weight": torch.eye(3), "bias": torch.ones(3)})
    with pytest.raises(zl.RankMismatchError, match="built under Init"):
        model[2 * dist.get_rank()].weight.sum()
    weights = common.read(zl.initialize(model=model, config=harness.config(stage=1))[0])
    assert weights["0.weight"].eq(2).all()
    assert torch.equal(weights["1.weight"], torch.eye(3))
    assert model[0].weight.dtype == torch.bfloat16


def test_the_model_can_be_edited_before_initialize(ranks):
    ranks(2).run(use_before_initialize)
