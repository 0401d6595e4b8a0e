"""Train on real ranks, put their pieces back together, and hold the result against the reference."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests.engine import reference
from zmoe_lab import events

LR, DECAY, CLIP, STEPS = 0.01, 0.1, 0.05, 3
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def config(stage=2, offload="", accumulation=1, bucket=150, precision="fp32", **zero):
    """Small sizes throughout, because DeepSpeed's defaults would hide every mechanism."""
    zero = {
        "stage": stage,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": 100,
        "overlap_comm": True,
        "stage3_param_persistence_threshold": 7,
        "stage3_prefetch_bucket_size": 120,
        "stage3_max_reuse_distance": 0,
        **{f"offload_{what}": {"device": "cpu"} for what in offload.split("+") if what},
        **zero,
    }
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": CLIP,
        "optimizer": {"type": "AdamW", "params": {"lr": LR, "weight_decay": DECAY}},
        "zero_optimization": zero,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 10},
    }


def our_moe(ep_size, **options):
    options = {"k": 2, "min_capacity": 1, "use_rts": False, "top2_2nd_expert_sampling": False, **options}
    return partial(zl.MoE, ep_size=ep_size, **options)


def default_inputs(rank, step, micro):
    return (reference.batch(rank, step, micro),)


@dataclass
class Scenario:
    config: dict
    ours: Callable  # builds the model on a rank
    plain: Callable  # builds the reference's
    inputs: Callable = default_inputs
    precision: str = "fp32"
    options: dict = field(default_factory=dict)  # for `initialize`
    steps: int = STEPS

    @property
    def accumulation(self):
        return self.config["gradient_accumulation_steps"]


def moe_scenario(ep_size, moe=None, inputs=default_inputs, **settings):
    moe = moe or {}
    return Scenario(
        config(**settings),
        partial(reference.Net, our_moe(ep_size, **moe)),
        partial(reference.Net, partial(reference.PlainMoE, **moe)),
        inputs,
        settings.get("precision", "fp32"),
    )


def start(scenario):
    model = scenario.ours()
    model.load_state_dict(reference.distinct_weights(scenario.plain()), strict=False)
    return zl.initialize(model=model, config=scenario.config, **scenario.options)[0]


def micro_step(engine, args):
    with engine.accelerator.unobserved():
        args = [arg.to(engine.device) if torch.is_tensor(arg) else arg for arg in args]
    loss = engine(*args)
    engine.backward(loss)
    engine.step()
    return loss


def pieces(engine, attribute):
    with engine.accelerator.unobserved():
        return {
            name: (shard.shape, shard.start, getattr(shard, attribute).to("cpu", copy=True), shard.stop)
            for name, shard in engine.shards.items()
            if shard.master is not None
        }


def train(scenario, traced=True):
    """Runs on every rank. Returns what the rank held at each step, and which events it saw."""
    engine = start(scenario)
    steps, seen = [], []

    def listen(event):
        if isinstance(event, events.NormComputed):
            grads = pieces(engine, "grad")
            steps.append({"event": event, "grads": grads, "before": pieces(engine, "master")})
        elif isinstance(event, events.WeightsUpdated):
            steps[-1]["after"] = pieces(engine, "master")
        elif isinstance(event, events.BucketFlushed | events.ParameterReleased | events.ParameterGathered):
            seen.append(event)

    engine.hooks.subscribe(listen)
    with zl.trace(engine) if traced else nullcontext():
        for step in range(scenario.steps):
            for micro in range(scenario.accumulation):
                micro_step(engine, scenario.inputs(dist.get_rank(), step, micro))
    return {"steps": steps, "events": seen}


def assemble(per_rank):
    """Whole tensors. Replicas must agree to the bit, no element may be missing, and padding stays zero."""
    wholes = {}
    for held in per_rank:
        for name, (shape, start, piece, stop) in held.items():
            span = wholes.setdefault(name, torch.full(shape, torch.nan).double()).view(-1)[start:stop]
            assert not piece[stop - start :].any(), f"the padding of {name} is not zero"
            piece = piece[: stop - start].double()
            assert span.isnan().all() or torch.equal(span, piece), f"the replicas of {name} differ"
            span.copy_(piece)
    assert not any(whole.isnan().any() for whole in wholes.values())
    return wholes


def tolerance(precision, roundings):
    """Relative, per tensor and of the whole model.

    In 16 bits the reference runs the same 16-bit model, so what differs is a rounding of at most half an
    ulp per division and addition of the reduction, and a few from batching an expert's tokens. These are
    independent, so they add in quadrature. A scaling fault, 25% at the least, stays far outside.
    """
    if precision == "fp32":
        return 1e-5, 1e-7
    half_ulp = torch.finfo(DTYPES[precision]).eps / 2
    return half_ulp * (roundings + 16) ** 0.5, half_ulp


def assert_parity(scenario, results):
    """Gradients and the norm against plain PyTorch; updates against float64 Adam on the engine's gradient."""
    world, dtype = len(results), DTYPES[scenario.precision]
    relative, of_model = tolerance(scenario.precision, 2 * world * scenario.accumulation)
    plain, adam = scenario.plain(), reference.Adam64(LR, DECAY)
    initial = reference.distinct_weights(plain)
    for step in range(scenario.steps):
        held = [result["steps"][step] for result in results]
        event = held[0]["event"]
        assert all(rank["event"] == event for rank in held), f"the ranks' norms differ at step {step}"
        before, after = (assemble(rank[key] for rank in held) for key in ("before", "after"))
        grads = {n: g / event.loss_scale for n, g in assemble(rank["grads"] for rank in held).items()}
        if step == 0:
            for name, weight in before.items():
                assert torch.equal(weight, initial[name].to(dtype).double()), f"{name} changed before step 0"

        inputs = [scenario.inputs(r, step, m) for r in range(world) for m in range(scenario.accumulation)]
        expected = reference.gradients(plain, {**initial, **before}, inputs, dtype)
        true_norm = reference.norm(expected)
        assert grads.keys() == expected.keys()
        for name, grad in expected.items():
            error, allowed = (grads[name] - grad).norm(), relative * grad.norm() + of_model * true_norm
            assert error <= allowed, (
                f"the gradient of {name} at step {step}: off by {error / grad.norm():.2e}"
            )
        wrong_norm = f"the norm at step {step} is {event.norm}, not {true_norm}"
        assert abs(event.norm - true_norm) <= relative * true_norm, wrong_norm
        assert abs(event.norm - reference.norm(grads)) <= 1e-6 * true_norm, wrong_norm

        assert true_norm > 2 * CLIP, "clipping must trigger"
        clip = CLIP / (reference.norm(grads) + 1e-6)
        for name, change in adam.change(before, {n: g * clip for n, g in grads.items()}).items():
            rounding = torch.finfo(torch.float32).eps * before[name].norm()  # of the stored weight
            error, allowed = (after[name] - before[name] - change).norm(), 1e-5 * change.norm() + rounding
            assert error <= allowed, (
                f"the update of {name} at step {step}: off by {error / change.norm():.2e}"
            )
    return plain


def check(pool, scenario, traced=True):
    """Parity must hold, and `diagnose` must find no error in a run that has it.

    Tracing and diagnosing about double the cost, so a matrix asks for them in a sample of its cells.
    """
    run = pool.run(train, scenario, traced)
    plain = assert_parity(scenario, list(run))
    if traced:
        report = zl.diagnose(run.trace)
        assert not report.errors, report
    return list(run), plain


def of_type(result, kind):
    return [event for event in result["events"] if isinstance(event, kind)]
