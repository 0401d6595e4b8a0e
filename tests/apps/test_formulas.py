"""The planner's figures against what the engine really holds and sends, on the `lab` device."""

import gc
from functools import cache
from typing import NamedTuple

import pytest
import torch
from torch import nn

import zmoe_lab as zl
from zmoe_lab import device
from zmoe_lab.zero.formulas import KINDS, PLACES

WIDTH, TOKENS = 64, 16
P = 2 * (WIDTH * WIDTH + WIDTH)


class Case(NamedTuple):
    stage: int
    precision: str = "bf16"
    accumulation: int = 1
    offload: str = ""  # "o" for the optimizer, "p" for the parameters
    ep_size: int = 0
    extra: str = ""


PAPER = [Case(stage) for stage in range(4)]
OTHERS = [
    *(Case(stage, accumulation=3) for stage in range(4)),
    *(Case(stage, "fp32", ep_size=2) for stage in range(4)),
    *(Case(stage, accumulation=2, offload="o", ep_size=2) for stage in range(4)),
    Case(1, "fp32", offload="o"),
    Case(2, "fp16", ep_size=4, extra="dropless"),
    Case(3, accumulation=2, offload="op"),
    Case(3, "fp32", offload="op"),
    Case(3, "fp32", offload="p"),
    Case(3, offload="o", extra="persistent"),
    Case(3, extra="frozen"),
    Case(1, extra="sgd"),
    Case(1, extra="fp32 sums"),
    Case(2, extra="fp32 sums"),
    Case(2, extra="fp32 wire"),
]


class Net(nn.Module):
    def __init__(self, case, ep_size):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.last.requires_grad_(case.extra != "frozen")
        expert, drop = nn.Linear(WIDTH, WIDTH), case.extra != "dropless"
        self.moe = zl.MoE(WIDTH, expert, 4, ep_size, k=2, drop_tokens=drop) if case.ep_size else None

    def forward(self, x):
        x = self.first(x)
        return self.last(self.moe(x)[0] if self.moe else x).float().square().mean()


def config_of(case):
    sgd = {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}
    return {
        "train_micro_batch_size_per_gpu": TOKENS,
        "gradient_accumulation_steps": case.accumulation,
        "optimizer": sgd if case.extra == "sgd" else {"type": "AdamW"},
        "bf16": {"enabled": case.precision == "bf16"},
        "fp16": {"enabled": case.precision == "fp16", "loss_scale": 8},
        **({"data_types": {"grad_accum_dtype": "fp32"}} if case.extra == "fp32 sums" else {}),
        **({"communication_data_type": "fp32"} if case.extra == "fp32 wire" else {}),
        "zero_optimization": {
            "stage": case.stage,
            "reduce_bucket_size": 5000,
            "offload_optimizer": {"device": "cpu" if "o" in case.offload else "none"},
            "offload_param": {"device": "cpu" if "p" in case.offload else "none"},
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": WIDTH if case.extra == "persistent" else 0,
        },
    }


def measure(case):
    """Bytes from the device's own account, and traffic from the collectives and copies of the second step."""
    gc.collect()
    before = device.current().allocated_bytes()
    engine, *_ = zl.initialize(model=Net(case, case.ep_size), config=config_of(case))
    x = torch.randn(TOKENS, WIDTH).to(engine.device, engine.settings.dtype)
    for _ in range(2):
        events = []
        unsubscribe = engine.subscribe(events.append)
        for _ in range(case.accumulation):
            engine.backward(engine(x))
            engine.step()
        unsubscribe()

    found = dict.fromkeys(["sent_elements", "sent_bytes", "to_host_bytes", "to_device_bytes"], 0)
    for event in events:
        if isinstance(event, zl.events.CollectiveStarted) and event.device != "cpu":
            size = len(event.group_ranks)
            laps = (2 if event.op == "all_reduce" else 1) * (size - 1) / size
            found["sent_elements"] += laps * event.numel
            found["sent_bytes"] += laps * event.nbytes
        elif isinstance(event, zl.events.Transferred):
            found[f"{event.direction}_bytes"] += event.nbytes
    events.clear()  # they hold tensors
    del x, event
    state = engine.memory()
    found["device_bytes"] = device.current().allocated_bytes() - before - state["device"].buffers
    found["buffers"] = state["device"].buffers
    found |= {f"{place}_{kind}": getattr(state[place], kind) for place in PLACES for kind in KINDS}
    return found


def measure_all(cases):
    return [measure(case) for case in cases]


@pytest.fixture(scope="module")
def measured(ranks):
    """`measured(n)[case]` has a dict of figures per rank."""

    @cache
    def on(n):
        cases = PAPER + (OTHERS if n == 4 else [])
        run = (
            ranks(n).run(measure_all, cases)
            if n < 8
            else zl.launch(measure_all, cases, ranks=n, device="lab")
        )
        return dict(zip(cases, zip(*run, strict=True), strict=True))

    return on


@pytest.mark.parametrize("N", [2, *(pytest.param(N, marks=pytest.mark.exhaustive) for N in (4, 8))])
def test_the_engine_matches_the_zero_paper(measured, N):
    memory = [16 * P, 4 * P + 12 * P / N, 2 * P + 14 * P / N, 16 * P / N]
    traffic = [2 * P, 2 * P, 2 * P, 3 * P]
    for case in PAPER:
        for found in measured(N)[case]:
            assert found["device_bytes"] == pytest.approx(memory[case.stage], rel=0.001), case
            assert found["sent_elements"] == pytest.approx(traffic[case.stage] * (N - 1) / N, rel=0.001), case
            assert found["buffers"] == 0


def test_accumulation_multiplies_traffic_from_stage_2_on(measured):
    A, N = 3, 4
    for stage, elements in enumerate([2 * P, 2 * P, (A + 1) * P, 3 * A * P]):
        found = measured(N)[Case(stage, accumulation=A)][0]
        assert found["sent_elements"] == pytest.approx(elements * (N - 1) / N, rel=0.001)


@pytest.mark.parametrize(
    "case", PAPER + OTHERS, ids=lambda case: "-".join(str(part) for part in case if part != "")
)
def test_the_plan_matches_the_engine(measured, case):
    experts = {"ep_size": case.ep_size, "tokens": TOKENS} if case.ep_size else {}
    planned = zl.plan(Net(case, ep_size=1), config_of(case), ranks=4, **experts).table.loc[case.stage]
    per_rank = measured(4)[case]
    for column in set(planned.index) & per_rank[0].keys():
        # The mean, because dropless ranks receive unequal numbers of tokens. Scalars, such as the norm
        # and step counts, are in no formula.
        mean = sum(found[column] for found in per_rank) / 4
        assert mean == pytest.approx(planned[column], abs=64), column


def count_when_sharded():
    from zmoe_lab.apps.parameter_counts import count_module

    case = Case(3, ep_size=2)
    engine, *_ = zl.initialize(model=Net(case, ep_size=2), config=config_of(case))
    return sum(sort.total for sort in count_module(engine))


def test_a_sharded_model_counts_as_the_whole_one(ranks):
    whole = sum(param.numel() for param in Net(Case(3, ep_size=2), ep_size=1).parameters())
    assert list(ranks(2).run(count_when_sharded)) == [whole, whole]
