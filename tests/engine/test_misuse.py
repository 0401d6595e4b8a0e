"""Mistakes get an error that names the cause, and leave something usable behind."""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zmoe_lab as zl
from tests.engine import harness, reference
from zmoe_lab.zero.stage3.placeholder import ReleasedParameterError


def dense(**settings):
    return harness.start(harness.Scenario(harness.config(**settings), reference.Net, reference.Net))


def tokens(engine):
    return reference.batch(dist.get_rank(), 0, 0).to(engine.device)


def impossible_settings():
    def start(model=None, optimizer=None, **changes):
        return zl.initialize(
            None, model or reference.Net(), optimizer, config={**harness.config(), **changes}
        )

    with pytest.raises(ValueError, match=r"ep_size is 3.*ranks \(4\).*ep_size=2"):
        zl.MoE(8, nn.Linear(8, 8), num_experts=6, ep_size=3)
    with pytest.raises(ValueError, match=r"ep_size is 4.*num_experts \(6\).*ep_size=1 or ep_size=2\."):
        zl.MoE(8, nn.Linear(8, 8), num_experts=6, ep_size=4)
    with pytest.raises(ValueError, match=r"k is 3.*k=2"):
        zl.MoE(8, nn.Linear(8, 8), num_experts=2, k=3)
    with pytest.raises(zl.ConfigError, match=r"train_batch_size.*\b4\b"):
        start(train_batch_size=7)
    with pytest.raises(zl.ConfigError, match=r"stage.*3"):
        start(zero_optimization={"stage": 4})
    model = reference.Net()
    with pytest.raises(zl.ConfigError, match="Adafactor is not element-wise"):
        start(model, torch.optim.Adafactor(model.parameters()))
    with pytest.raises(zl.ConfigError, match="offload_optimizer"):
        start(model, zl.CPUAdam(model.parameters()))
    with pytest.raises(zl.ConfigError, match="not the model's"):
        start(model, torch.optim.SGD(reference.Net().parameters()))
    with pytest.raises(ValueError, match="1 is TorchScript"), warnings.catch_warnings(action="ignore"):
        start(nn.Sequential(model, torch.jit.script(nn.Linear(2, 2))))
    assert all(param.is_cpu and param.numel() for param in model.parameters())
    with pytest.raises(
        zl.RankMismatchError, match=r"rank 0, 1, 3: initializes a model of 2 tensors and 6 elem"
    ):
        start(nn.Linear(2, 3 if dist.get_rank() == 2 else 2))
    model = nn.Linear(2, 2)
    model.bias.requires_grad_(dist.get_rank() != 2)
    with pytest.raises(zl.RankMismatchError, match=r"rank 2: .*tensors at \[1\] frozen"):
        start(model)


def test_impossible_settings_fail_before_training(ranks):
    ranks(4).run(impossible_settings)


def different_paths(stage):
    engine = harness.start(harness.moe_scenario(2, stage=stage))
    x = torch.ones(3, reference.WIDTH).to(engine.device)
    net = engine.module
    first, second = (net.middle, net.head) if stage == 3 else (net.first, net.second)
    with pytest.raises(zl.RankMismatchError) as caught:
        (second if dist.get_rank() else first)(x)
    harness.micro_step(engine, (tokens(engine),))  # the ranks can carry on
    return str(caught.value)


def test_ranks_that_call_different_modules_are_told_which(ranks):
    message = ranks(2).run(different_paths, 2)[0]
    assert "rank 0: calls the MoE layer first" in message
    assert "rank 1: calls the MoE layer second" in message
    assert "rank 1: gathers head.weight to call head" in ranks(2).run(different_paths, 3)[0]


def moe_output_dropped_on_one_rank():
    engine = harness.start(harness.moe_scenario(2))
    output, l_aux, _ = engine.module.first(engine.module.embed(tokens(engine)))
    with pytest.raises(zl.RankMismatchError, match="rank 1: starts backward through 0 all-to-alls"):
        engine.backward(l_aux if dist.get_rank() else output.sum())


def test_an_all_to_all_missing_from_one_graph_is_an_error_not_a_hang(ranks):
    ranks(2).run(moe_output_dropped_on_one_rank)


def calls_out_of_order():
    engine = dense()
    with pytest.raises(RuntimeError, match=r"call engine\.backward"):
        engine.step()
    with pytest.raises(RuntimeError, match=r"not loss\.backward"):
        engine(tokens(engine)).backward()
    with pytest.raises(ValueError, match="gradients enabled"), torch.no_grad():
        engine.backward(engine(tokens(engine)))


def test_calls_out_of_order(ranks):
    ranks(1).run(calls_out_of_order)


def computing_with_a_placeholder():
    engine = dense(stage=3)
    engine.module.to(engine.device).zero_grad()
    weight = engine.module.middle.weight
    assert (weight.shape, weight.dtype, weight.grad) == ((0,), torch.float32, None)
    assert "middle.weight" in repr(weight)
    uses = [
        weight.sum,
        weight.tolist,
        lambda: weight.data.norm(),
        lambda: weight.detach().abs(),
        lambda: torch.cat([weight, weight]),
        lambda: nn.init.zeros_(weight),
        lambda: engine.module.state_dict()["middle.weight"] * 2,
        lambda: copy.deepcopy(weight),
        lambda: torch.save(weight, io.BytesIO()),
    ]
    for use in uses:
        with pytest.raises(ReleasedParameterError, match=r"middle\.weight.*safe_get_full_fp32_param"):
            use()


def test_a_released_parameter_refuses_to_compute(ranks):
    ranks(2).run(computing_with_a_placeholder)


def after_a_failure(stage, where, error):
    def fail(*_):
        raise error

    engine = dense(stage=stage, accumulation=2)
    if error:
        harness.micro_step(engine, (tokens(engine),)) if where == "backward" else None
        middle = engine.module.middle
        with (
            middle.weight.register_hook(fail)
            if where == "backward"
            else middle.register_forward_pre_hook(fail),
            pytest.raises(error),
        ):
            engine.backward(engine(tokens(engine)))
        assert not engine.zero.gathered_bytes()
    for _ in range(2):
        harness.micro_step(engine, (tokens(engine),))
    return engine.global_steps, engine.get_global_grad_norm()


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failed_pass_leaves_no_half_gradient(ranks, stage, where, error):
    assert (
        ranks(1).run(after_a_failure, stage, where, error)[0]
        == ranks(1).run(after_a_failure, stage, where, None)[0]
    )


def initialize_twice(first, second):
    old = dense(stage=first)
    harness.micro_step(old, (tokens(old),))
    with torch.no_grad():
        expected = old(tokens(old)).item()
    new = zl.initialize(model=old.module, config=harness.config(stage=second))[0]
    assert harness.micro_step(new, (tokens(new),)).item() == expected
    for use in (old.step, old.full_state_dict, lambda: zl.Pruner(old).prune()):
        with pytest.raises(RuntimeError, match="later call of initialize"):
            use()


@pytest.mark.parametrize(("first", "second"), [(3, 1), (2, 3), (3, 3)])
def test_a_cell_that_calls_initialize_can_run_twice(ranks, first, second):
    ranks(2).run(initialize_twice, first, second)


def different_seeds():
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.BatchNorm1d(4), zl.MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2))
    model[0].running_mean.normal_()
    zl.initialize(model=model, config=harness.config(stage=1))
    return model[1].gate.weight.data, model[0].running_mean, next(model[1].experts.parameters()).data


def test_holders_start_from_the_same_weights_and_buffers(ranks):
    gates, means, experts = zip(*ranks(4).run(different_seeds), strict=True)
    assert all(torch.equal(gate, gates[0]) for gate in gates)
    assert all(torch.equal(mean, means[0]) for mean in means)
    assert [torch.equal(expert, experts[0]) for expert in experts] == [True, False, True, False]


def evaluate(stage):
    config = {key: value for key, value in harness.config(stage=stage).items() if key != "optimizer"}
    scenario = harness.moe_scenario(2)
    scenario.config = config
    engine = harness.start(scenario).eval()
    with torch.inference_mode():
        first = engine(tokens(engine)).item()
    with torch.no_grad():
        assert engine(tokens(engine)).item() == first
    assert not engine.zero.gathered_bytes()
    with pytest.raises(RuntimeError, match="cannot train"):
        engine.step()
    return first


def test_evaluation_needs_no_optimizer(ranks):
    plain = harness.moe_scenario(2).plain()
    plain.load_state_dict(reference.distinct_weights(plain))
    assert ranks(2).run(evaluate, 3)[1] == pytest.approx(plain(reference.batch(1, 0, 0)).item(), rel=1e-6)


def crossed_all_to_alls():
    engine = harness.start(harness.moe_scenario(2))
    x = engine.module.embed(tokens(engine))
    outputs = [layer(x)[0] for layer in (engine.module.first, engine.module.second)]
    with pytest.raises(zl.RankMismatchError, match=r"rank 1: .*first combine second"):
        engine.backward(outputs[dist.get_rank()].sum())


def test_ranks_whose_losses_use_different_moe_layers(ranks):
    ranks(2).run(crossed_all_to_alls)


def between_forward_and_backward():
    engine = dense(stage=3, stage3_max_reuse_distance=10**9)
    loss = engine(tokens(engine))
    with pytest.raises(ReleasedParameterError):  # its memory is still there, but not for long
        engine.module.middle.weight.detach().sum()
    with torch.no_grad():
        engine(tokens(engine))
    with pytest.raises(ReleasedParameterError, match=r"not loss\.backward"):
        engine(tokens(engine)).backward()
    engine.backward(loss)


def test_parameters_kept_for_backward_are_guarded_too(ranks):
    ranks(2).run(between_forward_and_backward)


def stale_graph_and_thawed_parameter(stage):
    engine = dense(stage=stage)
    first, second = engine(tokens(engine)), engine(tokens(engine))
    engine.backward(first)
    engine.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(second)

    model = reference.Net()
    model.head.requires_grad_(False)
    engine = zl.initialize(model=model, config=harness.config(stage=stage))[0]
    model.head.requires_grad_(True)
    with pytest.raises(RuntimeError, match=r"head\.weight was frozen"):
        engine.backward(engine(tokens(engine)))


@pytest.mark.parametrize("stage", [1, 3])
def test_gradients_that_would_be_silently_wrong(ranks, stage):
    ranks(2).run(stale_graph_and_thawed_parameter, stage)


def norm_with_zero_grad(discards):
    engine = dense(accumulation=2)
    if discards:
        engine.backward(engine(tokens(engine)) * 5)
    for _ in range(2):
        if discards:
            engine.zero_grad()
        harness.micro_step(engine, (tokens(engine),))
    assert engine.was_step_applied()
    return engine.get_global_grad_norm()


def test_zero_grad_drops_only_a_gradient_that_was_not_stepped(ranks):
    assert ranks(1).run(norm_with_zero_grad, True)[0] == ranks(1).run(norm_with_zero_grad, False)[0]
