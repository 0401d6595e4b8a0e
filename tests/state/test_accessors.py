"""The accessors read and write the true tensors in every layout. All of it runs in strict mode."""

import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests.engine import harness, reference
from tests.state import common

LAYOUTS = [
    (2, 1, 0, "", "bf16"),
    (2, 2, 1, "optimizer", "fp16"),
    (3, 1, 2, "", "fp32"),
    (4, 2, 3, "", "fp32"),
    (2, 1, 3, "optimizer+param", "bf16"),
    (2, 2, 3, "param", "fp32"),
    pytest.param(4, 2, 1, "optimizer", "fp16", marks=pytest.mark.exhaustive),
    pytest.param(3, 1, 3, "optimizer+param", "bf16", marks=pytest.mark.exhaustive),
]
every_layout = pytest.mark.parametrize(("world", "ep", "stage", "offload", "precision"), LAYOUTS)


def read_and_write(ep, settings):
    engine = common.start(ep, **settings)
    params, seen = dict(engine.module.named_parameters()), {}
    weights = [common.weights(seed) for seed in range(4)]
    assert all(zl.safe_get_shape(p) == weights[0][name].shape for name, p in params.items())

    for name, param in params.items():
        zl.safe_set_full_fp32_param(param, weights[1][name])
    seen["set"], seen["working"] = common.read(engine), common.working(engine)

    common.backward(engine)
    seen["grad"] = common.read(engine, zl.safe_get_full_grad)
    for name, param in params.items():
        zl.safe_set_full_grad(param, weights[2][name].round())  # exact in 16 bits
    engine.step()
    seen["stepped"] = common.read(engine)
    seen["exp_avg"] = common.read(engine, zl.safe_get_full_optimizer_state, "exp_avg")

    for name, param in params.items():
        zl.safe_set_full_optimizer_state(param, weights[3][name], "exp_avg")
    seen["new exp_avg"] = common.read(engine, zl.safe_get_full_optimizer_state, "exp_avg")
    return seen, engine.get_global_grad_norm()


@every_layout
def test_full_accessors(ranks, world, ep, stage, offload, precision):
    results = list(
        ranks(world).run(read_and_write, ep, {"stage": stage, "offload": offload, "precision": precision})
    )
    seen = {key: common.merged(result[0][key] for result in results) for key in results[0][0]}
    weights, dtype = common.weights(1), harness.DTYPES[precision]
    common.assert_equal(seen["set"], weights)
    common.assert_equal(seen["working"], {name: weight.to(dtype) for name, weight in weights.items()})
    common.assert_equal(seen["new exp_avg"], common.weights(3))

    inputs = [(reference.batch(rank, 0, 0),) for rank in range(world)]
    expected = reference.gradients(reference.Net(reference.PlainMoE), weights, inputs, dtype)
    relative, of_model = harness.tolerance(precision, 2 * world)
    for name, grad in expected.items():
        assert (seen["grad"][name] - grad).norm() <= relative * grad.norm() + of_model * reference.norm(
            expected
        )

    edited = {name: grad.round().double() for name, grad in common.weights(2).items()}
    assert results[0][1] == pytest.approx(reference.norm(edited), rel=1e-6)
    clipped = {name: grad * harness.CLIP / reference.norm(edited) for name, grad in edited.items()}
    for name, change in reference.Adam64(harness.LR, harness.DECAY).change(weights, clipped).items():
        torch.testing.assert_close(seen["stepped"][name], (weights[name] + change).float())
        torch.testing.assert_close(seen["exp_avg"][name], 0.1 * clipped[name].float(), rtol=1e-5, atol=0)


def double_locally(ep, settings):
    engine = common.start(ep, **settings)
    common.train(engine, 1)
    common.backward(engine)
    for kind, args in [("fp32_param", ()), ("grad", ()), ("optimizer_state", ("exp_avg_sq",))]:
        get_full, get, set_ = (
            getattr(zl, f"safe_{x}_{kind}") for x in ("get_full", "get_local", "set_local")
        )
        for name in ("head.weight", "head.bias", "second.gate.weight"):
            shard = engine.shards[name]
            full, local = get_full(shard.param, *args), get(shard.param, *args)
            length = shard.stop - shard.start
            assert local.shape == (shard.chunk_size,)
            assert torch.equal(local[:length], full.flatten()[shard.start : shard.stop])
            local[length:] = 7  # padding, which must not count
            set_(shard.param, 2 * local, *args)
            assert torch.equal(get_full(shard.param, *args), 2 * full)
            assert not get(shard.param, *args)[length:].any()
    dtype = engine.shards["head.weight"].dtype
    common.assert_equal(common.working(engine), {n: w.to(dtype) for n, w in common.read(engine).items()})


@every_layout
def test_local_accessors(ranks, world, ep, stage, offload, precision):
    ranks(world).run(double_locally, ep, {"stage": stage, "offload": offload, "precision": precision})


def misuse():
    engine = common.start(stage=1, accumulation=2)
    weight, before = engine.module.head.weight, common.read(engine)
    with pytest.raises(RuntimeError, match=r"after engine.backward\(loss\) and before"):
        zl.safe_get_full_grad(weight)
    common.backward(engine)
    with pytest.raises(RuntimeError, match="is_gradient_accumulation_boundary"):
        zl.safe_get_local_grad(weight)
    with pytest.raises(RuntimeError, match=r"first engine\.step"):
        zl.safe_get_full_optimizer_state(weight, "exp_avg")
    with pytest.raises(ValueError, match=r"head.weight needs the shape \(13, 10\), not \(10, 13\)"):
        zl.safe_set_full_fp32_param(weight, torch.ones(10, 13))
    with pytest.raises(zl.RankMismatchError, match=r"reads the weights of head\.weight"):
        zl.safe_get_full_fp32_param(engine.module.head.bias if dist.get_rank() else weight)
    common.assert_equal(common.read(engine), before)

    engine.step()
    common.backward(engine)
    engine.step()
    with pytest.raises(RuntimeError, match="no reduced gradient"):
        zl.safe_set_full_grad(weight, torch.ones(13, 10))
    with pytest.raises(ValueError, match=r"\['exp_avg', 'exp_avg_sq'\]"):
        zl.safe_get_full_optimizer_state(weight, "momentum")
    with pytest.raises(RuntimeError, match="safe_get_full_fp32_param"):
        common.start(stage=3).module.head.weight.abs().sum()


def test_a_wrong_call_says_what_would_be_right(ranks):
    ranks(2).run(misuse)


def set_by_rank(stage):
    engine = common.start(stage=stage)
    zl.safe_set_full_fp32_param(engine.module.head.bias, torch.full([13], float(dist.get_rank())))
    return common.working(engine)


@pytest.mark.parametrize("stage", [0, 2])
def test_ranks_that_set_different_values_still_agree(ranks, stage):
    common.merged(ranks(2).run(set_by_rank, stage))


def frozen(offload):
    model = reference.Net()
    weight = model.middle.weight.requires_grad_(False)
    engine = zl.initialize(model=model, config=harness.config(3, offload, precision="bf16"))[0]
    zl.safe_set_full_fp32_param(weight, torch.eye(10))
    common.backward(engine)
    assert zl.safe_get_full_grad(weight) is None
    engine.step()
    assert torch.equal(zl.safe_get_full_fp32_param(weight).cpu(), torch.eye(10))


@pytest.mark.parametrize("offload", ["", "optimizer+param"])
def test_a_frozen_parameter(ranks, offload):
    ranks(3).run(frozen, offload)


def test_a_plain_model():
    layer = torch.nn.Linear(3, 2).bfloat16()
    zl.safe_set_full_fp32_param(layer.weight, torch.ones(2, 3))
    zl.safe_get_full_fp32_param(layer.weight).zero_()  # a copy
    assert zl.safe_get_local_fp32_param(layer.weight).tolist() == [1] * 6
    with pytest.raises(RuntimeError, match="no gradient"):
        zl.safe_get_full_grad(layer.bias)
    layer(torch.ones(4, 3).bfloat16()).sum().backward()
    zl.safe_set_local_grad(layer.bias, zl.safe_get_full_grad(layer.bias) / 2)
    assert layer.bias.grad.tolist() == [2, 2]
    with zl.GatheredParameters(layer.parameters(), modifier_rank=0):
        assert zl.safe_get_shape(layer.weight) == (2, 3)
    with pytest.raises(ValueError, match=r"optimizer\.state"):
        zl.safe_get_full_optimizer_state(layer.weight, "exp_avg")
