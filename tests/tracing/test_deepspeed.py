"""Real DeepSpeed releases: their known faults are measured, and their healthy settings are clean."""

import copy
import sys
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests.peers import LATEST, deepspeed_path, import_deepspeed
from tests.tracing.runs import Net, batch, make_config, trace_all

pytestmark = pytest.mark.peer

MEASURED = ("gradient_scale", "gradient_direction", "accumulation", "clipping", "update", "master_weights")


def make_engine(version, config, ep=0, k=1):
    deepspeed = import_deepspeed(version)
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    deepspeed.init_distributed("gloo")
    torch.manual_seed(0)
    model = Net(ep and (lambda expert: MoE(10, expert, 4, ep, k=k, min_capacity=1, use_rts=False)))
    del model.unused
    torch.manual_seed(dist.get_rank() % max(ep, 1))
    for name, param in model.named_parameters():
        if "experts" in name:
            torch.nn.init.normal_(param, std=0.3)
    groups = {"params": list(model.parameters()), "name": "all"}
    groups = split(groups) if ep else [groups]
    config = copy.deepcopy(config) | {"zero_force_ds_cpu_optimizer": False}
    optimizer = torch.optim.AdamW(groups, **config.pop("optimizer")["params"])
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, steps=2, backward=lambda engine, loss: engine.backward(loss)):
    for number in range(steps * engine.gradient_accumulation_steps()):
        backward(engine, engine(batch(number)))
        with torch.no_grad():
            engine.step()


def scenario(version, config, loop=train, plant=lambda engine: None, **model):
    engine = make_engine(version, config, **model)
    plant(engine)
    with zl.trace(engine):
        loop(engine)


def traces_of(version, ranks, scenarios):
    deepspeed_path(version)
    bound = {name: partial(scenario, version, **options) for name, options in scenarios.items()}
    return trace_all(bound, ranks, timeout=280)


def edit_gradient(engine, loss):
    from deepspeed.utils import safe_get_full_grad, safe_set_full_grad

    engine.backward(loss)
    weight = engine.module.first.weight
    if engine.zero_optimization_stage():
        safe_set_full_grad(weight, safe_get_full_grad(weight).flip(0))
    else:
        weight.grad.clamp_(-1e-3, 1e-3)


def try_a_batch_first(engine):
    engine.backward(engine(batch(99)))
    engine.zero_grad()
    train(engine)


def step_once(engine):
    for number in range(2):
        engine.backward(engine(batch(number)))
    engine.step()


def use_a_bias_once(engine):
    for number in range(2):
        engine.backward(engine(batch(number)))
        engine.step()
        engine.module.first.forward = lambda hidden: hidden @ engine.module.first.weight.T


def rename_internals(engine):
    """Stand in for a future release: the same behaviour, with none of the known methods within reach."""
    real = engine.optimizer
    hidden = ("reduce_ipg_grads", "reduce_independent_p_g_buckets_and_remove_grads", "unscale_and_clip_grads")

    def only_for_itself(self, name):
        if name in hidden and "zmoe_lab" in sys._getframe(1).f_globals["__name__"]:
            raise AttributeError(name)
        return object.__getattribute__(self, name)

    real.__class__ = type("FutureOptimizer", (type(real),), {"__getattribute__": only_for_itself})


def with_zero(config, **settings):
    config["zero_optimization"] |= settings
    return config


FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
HEALTHY = {
    **{
        f"stage {stage}, offload {offload}": {"config": make_config(stage, 2, offload), "ep": 2}
        for stage in (1, 2)
        for offload in (False, True)
    },
    "stage 0, dense": {"config": make_config(0, 2)},
    "stage 0, no clipping": {"config": make_config(0, 2, clip=0), "ep": 2, "k": 2},
    "stage 3": {"config": make_config(3, 3)},
    "stage 3, offload, bf16": {"config": make_config(3, 2, True, dtype="bf16")},
    "stage 1, bf16, fp32 sums": {"config": make_config(1, 2, dtype="bf16", **FP32_SUMS)},
    "stage 2, bf16, top-3": {"config": make_config(2, 2, dtype="bf16"), "ep": 4, "k": 3},
    "round robin": {"config": with_zero(make_config(), round_robin_gradients=True)},
    "plain backward": {
        "config": make_config(2, 2),
        "loop": partial(train, backward=lambda _, loss: loss.backward()),
    },
    "caller divides": {
        "config": make_config(2, 2),
        "loop": partial(train, backward=lambda engine, loss: engine.backward(loss / 2, scale_wrt_gas=False)),
    },
    **{
        f"edited at stage {stage}": {
            "config": make_config(stage),
            "loop": partial(train, backward=edit_gradient),
        }
        for stage in (0, 2, 3)
    },
    "a trial batch": {"config": make_config(0, 2), "loop": try_a_batch_first},
    "unmanaged accumulation": {
        "config": make_config(0, 2, managed_gradient_accumulation=False),
        "loop": step_once,
    },
    "unknown internals": {"config": make_config(2, 2), "plant": rename_internals},
}
FAULTY = {
    "stage 0, MoE": {"config": make_config(0), "ep": 2},
    "stage 0, bf16": {"config": make_config(0, 2, dtype="bf16")},
    "stage 0, fp16": {"config": make_config(0, fp16={"enabled": True, "loss_scale": 128})},
    "stage 3, a trial batch": {"config": make_config(3), "loop": try_a_batch_first},
    "idle at the end": {"config": make_config(2, 2, True), "loop": use_a_bias_once},
    "a window that the config lacks": {"config": make_config(2), "loop": step_once},
    "stage 3, the scale grows": {
        "config": make_config(3, fp16={"enabled": True, "initial_scale_power": 8, "loss_scale_window": 1}),
        "loop": partial(train, steps=3),
    },
}


@cache
def latest():
    return traces_of(LATEST, 4, HEALTHY | FAULTY)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_settings_are_clean(name):
    report = zl.diagnose(latest()(name))
    assert not report.errors, str(report)
    assert [check for check in MEASURED if report.checks[check].status != "passed"] == [], str(report)


@pytest.mark.parametrize(
    "name", ["stage 2, offload True", "stage 0, no clipping", "stage 3", "stage 1, bf16, fp32 sums"]
)
def test_it_fills_the_same_tables(name):
    trace = latest()(name)
    assert set(trace.info.lacks) == {"syncs", "transfers"}
    for table in ("steps", "phases", "fills", "buckets", "collectives", "scaling", "norms", "memory"):
        assert len(trace.tables[table]), table
    assert trace.routing.empty == ("ep" not in HEALTHY[name])
    assert trace.info.ep_size == HEALTHY[name].get("ep")
    assert trace.buckets["end_us"].notna().all()
    flushed = trace.buckets.query("rank == 3 and step == 1 and micro == 1")["members"]
    assert sorted("\n".join(flushed).split("\n")) == sorted(trace.parameters.query("rank == 3")["parameter"])


def test_unknown_internals_keep_the_measured_checks_and_say_what_is_missing():
    trace = latest()("unknown internals")
    report = zl.diagnose(trace)
    assert {"buckets", "unclipped gradients"} <= set(trace.info.lacks)
    assert report.checks["bucket_contents"].status == "not checked"
    assert LATEST in report.checks["bucket_contents"].reason


def test_stage_0_averages_the_norms_of_different_experts():
    trace = latest()("stage 0, MoE")
    (finding,) = zl.diagnose(trace).errors
    assert (finding.check, finding.step) == ("norm", 0)
    assert "the mean of the ranks' norms" in finding.message
    norms = trace.norms.query("step == 0")
    factor = norms["true"].iloc[0] / ((norms["dense_sq"] + norms["expert_sq"]) ** 0.5).mean()
    assert f"{factor:.3g} times" in finding.message


def test_stage_0_in_bf16_counts_a_dummy_step():
    (finding,) = zl.diagnose(latest()("stage 0, bf16")).errors
    assert (finding.check, finding.step) == ("update", 0)
    assert "that of step 2, but this is update 1" in finding.message


@pytest.mark.parametrize(
    ("name", "check", "words"),
    [
        ("stage 0, fp16", "gradient_scale", "a loss scale that backward never put in"),
        ("stage 3, a trial batch", "gradient_direction", "thrown away with `zero_grad`"),
        ("idle at the end", "gradient_scale", "last micro-batch did not use them"),
        ("a window that the config lacks", "accumulation", "2 micro-batches where the config says 1"),
        ("stage 3, the scale grows", "norm", "the next step's loss scale, 512"),
    ],
)
def test_the_leading_finding_names_the_cause(name, check, words):
    report = zl.diagnose(latest()(name))
    assert report.errors[0].check == check, str(report)
    assert words in report.errors[0].message


def test_0_18_3_scales_inside_the_graph():
    def loop(share, **options):
        return partial(train, backward=lambda engine, loss: engine.backward(loss * share, **options))

    loops = {"plain": train, "loss made outside": loop(5), "caller divides": loop(1 / 3, scale_wrt_gas=False)}
    traces = traces_of(
        "0.18.3", 2, {name: {"config": make_config(2, 3), "loop": loops[name]} for name in loops}
    )
    assert not zl.diagnose(traces("plain")).errors + zl.diagnose(traces("loss made outside")).errors
    (finding,) = zl.diagnose(traces("caller divides")).errors
    assert "All dense gradients are 0.333 times" in finding.message


def test_0_17_6_loses_or_keeps_whole_gradients():
    traces = traces_of(
        "0.17.6",
        2,
        {
            "stage 2": {"config": make_config(2, 3)},
            "stage 0": {"config": make_config(0, dtype="bf16"), "ep": 2},
            "stage 1": {"config": make_config(1, dtype="bf16", **FP32_SUMS)},  # its wrapper shards nothing
        },
    )
    assert "weights 0, 0, 1" in zl.diagnose(traces("stage 2")).errors[0].message
    found = {finding.check: finding.message for finding in zl.diagnose(traces("stage 0")).errors}
    assert "times that of step 0" in found["accumulation"]
    assert "the dense gradients alone" in found["norm"]
    assert [finding.check for finding in zl.diagnose(traces("stage 1")).errors] == ["update"]


def test_0_18_9_loses_micro_batches_under_offload():
    settings = {"lossy": (4, True), "short window": (2, True), "no offload": (4, False)}
    traces = traces_of(
        "0.18.9", 2, {name: {"config": make_config(2, *one)} for name, one in settings.items()}
    )
    (finding,) = zl.diagnose(traces("lossy")).errors
    assert (finding.check, finding.step) == ("accumulation", 0)
    assert "weights 1, 0, 0, 1" in finding.message
    assert not zl.diagnose(traces("short window")).errors
    assert not zl.diagnose(traces("no offload")).errors


def test_0_12_6_divides_buckets_with_experts_twice():
    traces = traces_of("0.12.6", 4, {ep: {"config": make_config(bucket=10**6), "ep": ep} for ep in (1, 2, 4)})
    for ep, factor in ((1, 0.25), (2, 1), (4, 4)):
        trace = traces(ep)
        ratios = trace.scaling.groupby("kind")["ratio"]
        for extreme in (ratios.min(), ratios.max()):
            assert extreme.to_dict() == pytest.approx({"dense": 0.25, "expert": factor}, rel=1e-4)
        leading = zl.diagnose(trace).findings[0]
        assert (leading.check, leading.step) == ("gradient_scale", 0)
        assert "All dense gradients are 0.25 times" in leading.message
        assert (
            "expert gradients are right" if factor == 1 else f"expert gradients are {factor} times"
        ) in leading.message


def _leaves_no_trace(stage):
    def state(engine):
        things = [engine, engine.optimizer, *engine.module.modules(), *engine.module.parameters()]
        wrapped = [
            name for thing in things for name, value in vars(thing).items() if hasattr(value, "__wrapped__")
        ]
        hooks = [len(one._backward_hooks or ()) for one in engine.module.parameters()]
        hooks += [len(one._forward_hooks) for one in engine.module.modules()]
        return wrapped, hooks, len(engine.basic_optimizer._optimizer_step_pre_hooks)

    weights = []
    for traced in (False, True):
        engine = make_engine(LATEST, make_config(stage, 2), ep=2 if stage < 3 else 0)
        train(engine, 1)
        before = state(engine)
        recording = zl.trace(engine) if traced else None
        train(engine)
        if traced:
            assert state(engine) != before
            recording.stop()
            assert state(engine) == before
        train(engine, 1)
        whole = import_deepspeed().utils.safe_get_full_fp32_param if stage else torch.clone
        weights.append(torch.cat([whole(one).flatten() for one in engine.module.parameters()]))
    assert torch.equal(*weights)


def test_results_are_bit_identical_and_stop_restores_the_engine():
    deepspeed_path()
    zl.launch(lambda: [_leaves_no_trace(stage) for stage in (0, 2, 3)], ranks=2, device="cpu", timeout=280)
