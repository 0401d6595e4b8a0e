"""No way of changing a weight after `initialize` is silently undone by the old masters."""

import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests.engine import harness
from tests.state import common

PLACES = [(0, ""), (3, "optimizer+param")]
MORE_PLACES = [(2, "optimizer"), (3, "")]
every_place = pytest.mark.parametrize(
    ("stage", "offload"),
    [*PLACES, *(pytest.param(*place, marks=pytest.mark.exhaustive) for place in MORE_PLACES)],
)


def start(stage, offload, ep=1):
    """One step in, so that the masters have digits which bf16 lacks."""
    engine = common.start(ep, stage=stage, offload=offload, precision="bf16")
    common.train(engine, 1)
    return engine, common.read(engine)


def assert_holds(engine, expected):
    common.assert_equal(common.read(engine), expected)
    common.assert_equal(common.working(engine), {name: value.bfloat16() for name, value in expected.items()})
    common.train(engine, 1)
    for name, value in common.read(engine).items():
        assert (value - expected[name]).abs().max() < 3 * harness.LR


def edit_on_one_rank(stage, offload):
    engine, expected = start(stage, offload, ep=2)
    model, rank = engine.module, dist.get_rank()
    with zl.zero.GatheredParameters(model.parameters(), modifier_rank=3):
        if rank == 3:
            model.head.weight.data[5] = 9
            model.middle.weight.data = torch.ones_like(model.middle.weight)
            model.first.experts[2][0].weight.data[0] = 4
        if rank == 0:
            model.head.bias.data.zero_()  # not the modifier
    expected["head.weight"][5], expected["middle.weight"][:] = 9, 1
    if rank % 2:
        expected["first.experts.2.0.weight"][0] = 4
    assert_holds(engine, expected)


@every_place
def test_a_modifiers_edit_reaches_all_ranks_and_rounds_nothing_else(ranks, stage, offload):
    pool = ranks(4) if offload else ranks(4, device="cpu")  # `lab` adds most where tensors change places
    pool.run(edit_on_one_rank, stage, offload)


def edit_without_modifier(stage, offload):
    engine, expected = start(stage, offload)
    head = engine.module.head
    with zl.GatheredParameters(head.weight), torch.no_grad():
        head.weight[0] = 2
    expected["head.weight"][0] = 2
    with pytest.raises(RuntimeError, match=r"head\.weight differently.*modifier_rank"):  # noqa: SIM117
        with zl.GatheredParameters([head.weight, head.bias]):
            head.weight.data.add_(dist.get_rank())
    with zl.GatheredParameters(head.bias):
        zl.safe_set_full_fp32_param(head.bias, torch.full([13], 1.001))
        assert head.bias.tolist() == [1] * 13
    expected["head.bias"][:] = 1.001
    assert_holds(engine, expected)


@every_place
def test_without_a_modifier_an_edit_is_kept_or_refused(ranks, stage, offload):
    ranks(3 if (stage, offload) == (3, "") else 2).run(edit_without_modifier, stage, offload)


def load(stage, offload):
    engine, mine = start(stage, offload, ep=2)
    engine.module.load_state_dict(common.weights(5))
    assert_holds(engine, {name: common.weights(5)[name] for name in mine})
    engine.load_state_dict(
        {f"module.{name}": value for name, value in common.weights(6).items()}, assign=True
    )
    with pytest.raises(RuntimeError, match=r"head.bias: got \(2,\), the model has \(13,\)"):
        engine.module.load_state_dict({"head.bias": torch.ones(2)}, strict=False)
    if stage == 3:
        with pytest.raises(RuntimeError, match="placeholder with no values"):
            engine.module.head.load_state_dict(engine.module.head.state_dict())
    assert_holds(engine, {name: common.weights(6)[name] for name in mine})


@every_place
def test_load_state_dict_reaches_the_masters(ranks, stage, offload):
    """https://github.com/deepspeedai/DeepSpeed/pull/4141"""
    ranks(4 if (stage, offload) == (2, "optimizer") else 2).run(load, stage, offload)


def edit_in_place(stage, offload):
    engine, expected = start(stage, offload)
    model = engine.module
    torch.nn.init.constant_(model.head.bias, 3)
    model.middle.bias.data = torch.full_like(model.middle.bias, 5)
    common.backward(engine)
    torch.nn.init.constant_(model.between, 7)
    engine.step()
    after = common.read(engine)
    expected["head.bias"][:], expected["middle.bias"][:], expected["between"][:] = 3, 5, 7
    assert all((after[name] - value).abs().max() < 3 * harness.LR for name, value in expected.items())
    assert_holds(engine, after)

    if dist.get_rank() == 1:
        torch.nn.init.zeros_(model.head.bias)
    with pytest.raises(zl.RankMismatchError, match=r"rank 1: .* after editing 1 of the parameters in place"):
        common.backward(engine)


@pytest.mark.parametrize(("stage", "offload"), [(0, ""), (2, "optimizer")])
def test_an_edit_in_place_reaches_the_masters(ranks, stage, offload):
    ranks(2).run(edit_in_place, stage, offload)


def penalize():
    engine = common.start(stage=3)
    weight = engine.module.head.weight
    with zl.GatheredParameters(weight):
        penalty = weight.square().sum()
    engine.backward(penalty)
    assert torch.equal(zl.safe_get_full_grad(weight).cpu(), 2 * common.weights()["head.weight"])


def test_backward_flows_through_gathered_parameters(ranks):
    ranks(2).run(penalize)


def edit_during_forward():
    engine = common.start(stage=3)
    engine.module.head.register_forward_pre_hook(
        lambda head, args: (args[0] + head.bias.detach().zero_().sum(),)
    )
    with pytest.raises(RuntimeError, match=r"head\.bias was changed in place while ZeRO-3 had it gathered"):
        common.backward(engine)


def test_an_edit_of_a_gathered_copy_is_reported(ranks):
    ranks(2).run(edit_during_forward)
