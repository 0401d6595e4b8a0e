"""The MoE layer on its own, in this process."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import zmoe_lab as zl
from tests.engine import reference
from zmoe_lab.comm import Layout
from zmoe_lab.events import Hooks, Routed
from zmoe_lab.moe import gate
from zmoe_lab.moe.dispatcher import Dispatcher
from zmoe_lab.moe.router import Routing

WIDTH = reference.WIDTH


def layer(experts=4, seed=0, **options):
    options = {"min_capacity": 1, "use_rts": False, "top2_2nd_expert_sampling": False, **options}
    moe = zl.MoE(WIDTH, reference.feed_forward(), experts, **options)
    moe.load_state_dict(reference.distinct_weights(moe, seed))
    return moe


def routed(moe):
    seen, hooks = [], Hooks()
    hooks.subscribe(lambda event: isinstance(event, Routed) and seen.append(event))
    moe.attach("moe", hooks)
    return seen


def tokens(count, seed=0):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))


@given(
    count=st.integers(1, 24),
    experts=st.integers(1, 6),
    k=st.integers(1, 4),
    factor=st.sampled_from([0.25, 0.5, 1.0, 2.0, 8.0]),
    drop=st.booleans(),
    seed=st.integers(0, 100),
)
def test_routing_equals_one_token_at_a_time(count, experts, k, factor, drop, seed):
    options = {"k": min(k, experts), "capacity_factor": factor, "drop_tokens": drop}
    moe, plain = (
        layer(experts, seed, **options),
        reference.PlainMoE(WIDTH, reference.feed_forward(), experts, **options),
    )
    plain.load_state_dict(moe.state_dict())
    seen, x = routed(moe), tokens(count, seed)
    torch.testing.assert_close(moe(x), plain(x))
    (event,) = seen
    assert event.routed.sum() == count * options["k"]
    assert torch.equal(event.kept, event.routed.clamp(max=event.capacity) if drop else event.routed)


@pytest.mark.parametrize("drop", [True, False])
def test_any_leading_shape_and_no_tokens(drop):
    moe, x = layer(k=2, drop_tokens=drop), tokens(12)
    assert torch.equal(moe(x.view(2, 3, 2, WIDTH))[0], moe(x)[0].view(2, 3, 2, WIDTH))
    assert moe(x[0])[0].shape == (WIDTH,)
    output, l_aux, counts = moe(x[:0])
    assert (output.shape, l_aux.item(), counts.tolist()) == ((0, WIDTH), 0, [0] * 4)


def test_no_tensor_grows_faster_than_the_tokens():
    class Largest(TorchDispatchMode):
        numel = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.numel = max(self.numel, result.numel() if torch.is_tensor(result) else 0)
            return result

    sizes = []
    for count in (100, 1000):
        with Largest() as largest:
            layer(k=2)(tokens(count))[0].sum().backward()
        sizes.append(largest.numel)
    assert sizes[1] <= 10 * sizes[0]


def test_unused_tokens_take_no_slot():
    moe, x = layer(capacity_factor=0.5), tokens(16)
    used = torch.arange(16) >= 12
    output, _, counts = moe(x, used.float())
    assert counts.sum() == 4
    assert not output[:12].any()
    torch.testing.assert_close(output[12:], layer(capacity_factor=2.0)(x[12:])[0])


def test_evaluation_has_its_own_capacity():
    moe = layer(capacity_factor=1.1, eval_capacity_factor=3.0, min_capacity=4)
    seen = routed(moe)
    moe(tokens(400)), moe(tokens(4)), moe.eval()(tokens(400))
    assert [event.capacity for event in seen] == [110, 4, 300]


def test_random_token_selection_drops_evenly():
    torch.manual_seed(0)
    x = tokens(1).expand(8, -1)  # all want one expert, which has room for two
    assert layer()(x)[0].any(dim=1).tolist() == [True] * 2 + [False] * 6
    moe = layer(use_rts=True)
    kept = torch.stack([moe(x)[0].any(dim=1) for _ in range(400)]).float()
    assert (kept.sum(dim=1) == 2).all()
    assert (kept.mean(dim=0) - 0.25).abs().max() < 0.08


def test_sampled_experts_follow_the_softmax():
    torch.manual_seed(0)
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(20_000, -1)
    first = gate.sample_experts(logits, 1)[:, 0].bincount() / 20_000
    torch.testing.assert_close(first, torch.tensor([0.1, 0.4, 0.2, 0.3]), atol=0.015, rtol=0)
    best, second = gate.sample_experts(logits, 2).T
    assert (best == 1).all()
    torch.testing.assert_close(second.bincount() / 20_000, torch.tensor([1, 0, 2, 3]) / 6, atol=0.015, rtol=0)


@pytest.mark.parametrize("policy", ["Jitter", "RSample"])
def test_noise_applies_in_training_only(policy):
    torch.manual_seed(0)
    noisy, quiet, x = layer(noisy_gate_policy=policy), layer(), tokens(64)
    assert not torch.equal(noisy(x)[0], quiet(x)[0])
    assert torch.equal(noisy.eval()(x)[0], quiet.eval()(x)[0])


def test_the_residual_form_mixes_in_a_dense_layer():
    moe, x = layer(use_residual=True), tokens(9)
    alone = layer()
    alone.load_state_dict(moe.state_dict(), strict=False)
    mix = moe.coefficient(x).softmax(dim=1)
    torch.testing.assert_close(moe(x)[0], alone(x)[0] * mix[:, :1] + moe.mlp(x) * mix[:, 1:])


@pytest.mark.parametrize("reentrant", [False, True])
def test_routing_is_counted_once_under_activation_checkpointing(reentrant):
    moe = layer(k=2)
    seen = routed(moe)
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        checkpoint(moe, tokens(8).requires_grad_(), use_reentrant=reentrant)[0].sum().backward()
    assert len(seen) == 1
    copy.deepcopy(moe)(tokens(8))
    assert len(seen) == 1


def test_settings_can_be_changed_on_the_layer_and_on_its_copies():
    moe, x = layer(), tokens(16)
    settings = {"k": 2, "capacity_factor": 0.5}
    for other in (copy.deepcopy(moe), pickle.loads(pickle.dumps(moe))):
        other.k, other.capacity_factor = settings.values()
        assert (other.k, other.capacity_factor, moe.k) == (2, 0.5, 1)
        assert torch.equal(other(x)[0], layer(**settings)(x)[0])
        other.drop_tokens = False
        assert torch.equal(other(x)[0], layer(k=2, drop_tokens=False)(x)[0])


def test_the_gate_can_be_wrapped_as_an_adapter_would():
    moe, x = layer(k=2), tokens(16)
    moe.gate = nn.Sequential(moe.gate)
    assert torch.equal(moe(x)[0], layer(k=2)(x)[0])


def dispatch_to_stacked_experts():
    rank = torch.distributed.get_rank()
    stacked_EHH = tokens(4 * WIDTH, seed=9).view(4, WIDTH, WIDTH).to("lab")
    tokens_TH = tokens(5 + 3 * rank, seed=rank).to("lab").requires_grad_()
    weights_TK, experts_TK = tokens_TH[:, :3].softmax(dim=1).topk(2)  # expert 3 gets nothing

    dispatcher = Dispatcher(Routing(experts_TK, weights_TK), 4, Layout("expert", 2).ep_group(), "stacked")
    inputs = list(dispatcher.dispatch(tokens_TH))
    output = dispatcher.combine([rows @ stacked_EHH[2 * rank + e] for e, rows in enumerate(inputs)])

    expected = torch.einsum("th,tkhg,tk->tg", tokens_TH, stacked_EHH[experts_TK], weights_TK)
    torch.testing.assert_close(output, expected)
    gradients = [torch.autograd.grad(y.sum(), tokens_TH, retain_graph=True) for y in (output, expected)]
    torch.testing.assert_close(*gradients)
    return [len(rows) for rows in inputs], experts_TK.flatten().bincount(minlength=4)


def test_the_dispatcher_needs_neither_our_router_nor_our_experts(ranks):
    (low, chosen_0), (high, chosen_1) = ranks(2).run(dispatch_to_stacked_experts)
    assert low + high == (chosen_0 + chosen_1).tolist()


def expert_keys():
    moe = zl.MoE(4, nn.Linear(4, 4, bias=False), num_experts=4, ep_size=2)
    return [key for key in moe.state_dict() if "experts" in key]


def test_keys_carry_global_expert_indices(ranks):
    low, high = ["experts.0.weight", "experts.1.weight"], ["experts.2.weight", "experts.3.weight"]
    assert list(ranks(4).run(expert_keys)) == [low, high, low, high]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"k": 2.0}, "k is 2.0"),
        ({"ep_size": 1.0}, "ep_size is 1.0"),
        ({"min_capacity": 2.5}, "min_capacity is 2.5"),
        ({"eval_capacity_factor": float("inf")}, "eval_capacity_factor is inf.*drop_tokens=False"),
        ({"expert": nn.ModuleList([nn.Tanh()])}, "one nn.Module"),
        ({"expert": nn.Linear(WIDTH, 2 * WIDTH)}, "shaped like its input"),
        ({}, "5 tokens, but used_token has 1"),
    ],
)
def test_bad_input_is_named(options, words):
    used = torch.ones(5 if options else 1)
    with pytest.raises((TypeError, ValueError), match=words):
        zl.MoE(WIDTH, **{"expert": nn.Tanh(), "num_experts": 2, **options})(tokens(5), used)


def nested(outer, inner):
    def build(outer, inner):
        options = {"drop_tokens": False, "use_rts": False}
        return zl.MoE(WIDTH, zl.MoE(WIDTH, nn.Linear(WIDTH, WIDTH), 2, inner, **options), 2, outer, **options)

    whole, spread = build(1, 1), build(outer, inner)
    whole.load_state_dict(reference.distinct_weights(whole))
    spread.load_state_dict(whole.state_dict())
    config = {"optimizer": {"type": "SGD", "params": {"lr": 1}}, "gradient_clipping": 0}
    engine = zl.initialize(model=spread, config=config | {"zero_optimization": {"stage": 2}})[0]
    engine.backward(engine(tokens(12, engine.global_rank).to(engine.device))[0].sum())
    engine.step()
    (whole(torch.cat([tokens(12, 0), tokens(12, 1)]))[0].sum() / 2).backward()
    torch.testing.assert_close(engine.full_state_dict(), {n: p - p.grad for n, p in whole.named_parameters()})
    with pytest.raises(ValueError, match="ep_size=1 for one of them"):
        build(2, 2)


@pytest.mark.parametrize(("outer", "inner"), [(2, 1), (1, 2)])
def test_a_layer_may_be_the_expert_of_another(ranks, outer, inner):
    ranks(2).run(nested, outer, inner)


def test_every_inner_module_that_runs_returns_a_tensor_to_a_forward_hook():
    moe, outputs = layer(), []
    for module in list(moe.modules())[1:]:
        module.register_forward_hook(lambda module, args, output: outputs.append(output))
    moe(tokens(8))
    assert {type(output) for output in outputs} == {torch.Tensor}


def test_a_shallow_copy_has_its_own_settings():
    moe = layer(capacity_factor=1.0)
    copy.copy(moe).capacity_factor = 9
    assert vars(moe)["capacity_factor"] == 1.0
