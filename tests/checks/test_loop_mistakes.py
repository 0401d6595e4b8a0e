"""The checks of the user's loop, on our engine and on DeepSpeed's. `test_pytorch` has them with no engine."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests.peers import LATEST, deepspeed_path, import_deepspeed
from tests.tracing.loops import Model, batch, job
from tests.tracing.runs import trace_all

MISTAKES = {
    "frozen, reentrant": ("no_gradient", "warning", "use_reentrant=False"),
    "penalty detached": ("no_gradient", "warning", "penalty.detach()"),
    "never stepped": ("no_gradient", "warning", "no optimizer step"),
    "no sampler": ("same_data", "warning", "same to the bit"),
    "averaged twice": ("loss_scaling", "warning", "the engine divides it again"),
    "padding": ("token_weights", "note", "labels"),
    "schedule per micro-batch": ("learning_rate", "warning", "moves 4 times per update"),
    "config's schedule overrides": ("learning_rate", "warning", "set up with a rate of 5e-07"),
    "second group uses the first's rate": (
        "learning_rate",
        "error",
        "at a rate of 0.01, where their group says 0.02",
    ),
    "state reset": ("optimizer_state", "warning", "reset to zero"),
    "moments rounded": ("optimizer_state", "warning", "keep them in fp32"),
    "gradient stops": ("no_gradient", "warning", "in every step before step 2"),
}
HEALTHY = ["", "lora, checkpoint, stage 3", "penalty, tied", "config's schedule"]


class FirstRateForAll(torch.optim.AdamW):
    def _init_group(self, group, *tensors):
        self.saved = [*getattr(self, "saved", []), (group, group["lr"])]
        group["lr"] = 0.01
        return super()._init_group(group, *tensors)


def restore_rates(optimizer, *_):
    while optimizer.saved:
        group, rate = optimizer.saved.pop()
        group["lr"] = rate


def make_engine(release, one):
    api = zl
    if release:
        api = import_deepspeed(release)
        api.init_distributed("gloo")
    torch.manual_seed(0)
    model = Model(one)
    params = [param for param in model.parameters() if param.requires_grad]
    config = {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 3, "gradient_clipping": 0.2}
    config["zero_optimization"] = {"stage": 3 if "stage 3" in one else 2, "reduce_bucket_size": 2000}
    if "config's schedule" in one or "config's schedule overrides" in one:
        peak = {"warmup_max_lr": 5e-7} if "config's schedule" in one else {}
        config["optimizer"] = {"type": "AdamW", "params": {"lr": 5e-7, "torch_adam": True}}
        settings = {"warmup_num_steps": 2, "total_num_steps": 100} | peak
        config["scheduler"] = {"type": "WarmupDecayLR", "params": settings}
        return api.initialize(model=model, model_parameters=params, config=config)[0], None
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.02}]
    if "second group uses the first's rate" in one:
        optimizer = FirstRateForAll(groups, lr=0.01)
        optimizer.register_step_post_hook(restore_rates)
        config["zero_allow_untested_optimizer"] = True
        return api.initialize(model=model, optimizer=optimizer, config=config)[0], optimizer
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    schedule = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 - step / 50)
    return api.initialize(model=model, optimizer=optimizer, config=config, lr_scheduler=schedule)[
        0
    ], optimizer


def train(release, name):
    warnings.simplefilter("ignore")
    one = job("", name)
    engine, optimizer = make_engine(release, one)
    with zl.trace(engine):
        for number in range(15):
            if number == 6 and "gradient stops" in one:
                engine.module.job = job("", "detached")
            for state in optimizer.state.values() if number == 6 and optimizer else ():
                for moment in (state["exp_avg"], state["exp_avg_sq"]):
                    moment.mul_("state reset" not in one)
                    moment.copy_(moment.bfloat16() if "moments rounded" in one else moment)
            loss, penalty = engine(*batch(one, number, dist.get_rank())), engine.module.blocks[0].penalty
            if "penalty" in one or "penalty detached" in one:
                loss = loss + (penalty if "penalty" in one else penalty.detach())
            engine.backward(loss / 3 if "averaged twice" in one else loss)
            with torch.no_grad():
                if "never stepped" not in one:
                    engine.step()
            if "schedule per micro-batch" in one:
                engine.lr_scheduler.step()


def traces_of(release, names):
    if release:
        deepspeed_path(release)
    return trace_all({name: partial(train, release, name) for name in names}, ranks=2, timeout=280)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("", id="own", marks=pytest.mark.exhaustive),
        pytest.param(LATEST, marks=pytest.mark.peer),
    ],
)
def traces(request):
    return traces_of(request.param, [*MISTAKES, *HEALTHY])


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_leads_the_report(traces, name):
    check, severity, words = MISTAKES[name]
    report = zl.diagnose(traces(name))
    assert [(one.check, one.severity) for one in report.findings[:1]] == [(check, severity)], str(report)
    assert words in report.findings[0].message


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_twin_has_no_finding(traces, name):
    report = zl.diagnose(traces(name))
    assert (report.findings, report.coverage.share) == ([], 1), str(report)


@pytest.mark.peer
def test_a_term_that_bypasses_deepspeed_s_division_is_an_error():
    traces = traces_of("0.18.9", ["", "penalty"])
    (error,) = zl.diagnose(traces("penalty")).errors
    assert error.check == "loss_scaling"
    assert "weighs 3 times too much" in error.message
    bypassed = traces("penalty").backwards["bypassed"].iloc[0].split()
    assert "blocks.0.up.weight" in bypassed
    assert "blocks.1.up.weight" not in bypassed
    assert zl.diagnose(traces("")).findings == []


def test_a_vanishing_gradient_is_no_fault_of_the_norm():
    def tiny():
        config = {"optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 2}}
        engine = zl.initialize(model=torch.nn.Linear(8, 8), config=config)[0]
        with zl.trace(engine):
            engine.backward(engine(torch.randn(4, 8).to(engine.device)).square().mean() * 1e-25)
            engine.step()

    report = zl.diagnose(zl.launch(tiny, ranks=1, device="lab").trace)
    assert (report.errors, report.checks["norm"].status) == ([], "passed")
