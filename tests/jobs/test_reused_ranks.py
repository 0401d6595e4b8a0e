"""A run that has ended, well or badly, leaves no memory on its ranks."""

import gc

import pytest
import torch

import zmoe_lab as zl
from zmoe_lab.cases.case import train as train_case
from zmoe_lab.cases.catalog import get


def train(stage, fail):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "overlap_comm": True}
    engine = zl.initialize(model=model, config={"optimizer": {"type": "AdamW"}, "zero_optimization": zero})[0]
    with zl.trace(engine):
        for step in range(2):
            loss = engine(torch.ones(4, 64, device=engine.device)).sum()
            if step and fail == "after forward":
                raise ValueError(fail)
            engine.backward(loss)
            if step and fail == "after backward":
                raise ValueError(fail)
            engine.step()
    if fail == "at the end":
        return engine  # it cannot be sent back


def allocated():
    return zl.device.current().allocated_bytes()


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("fail", ["", "after forward", "after backward", "at the end"])
def test_nothing_is_left_on_the_device(ranks, stage, fail):
    pool = ranks(2)
    before = list(pool.run(lambda: (gc.collect(), allocated())[1]))
    if fail:
        with pytest.raises(zl.RankError, match=fail.replace("at the end", "cannot be sent back")):
            pool.run(train, stage, fail)
    else:
        pool.run(train, stage, fail)
    assert list(pool.run(allocated)) == before


def peaks(trace):
    return trace.memory.query("place == 'device'").groupby("rank").peak.max().tolist()


def test_twins_whose_fault_costs_no_memory_show_the_same_peak(ranks):
    case = get("5150")  # a wrong clip factor
    fixed, broken = (ranks(case.setup.ranks).run(train_case, case, flag).trace for flag in (False, True))
    assert peaks(broken) == peaks(fixed)


def test_an_engine_in_a_variable_stays_until_it_is_deleted():
    with zl.Ranks(1, device="lab") as pool:
        pool.execute("import colorsys, wave, torch, zmoe_lab as zl; model = torch.nn.Linear(64, 64)")
        before = pool.run(allocated)[0]
        pool.execute("engine = zl.initialize(model=model, config={'zero_optimization': {'stage': 3}})[0]")
        assert pool.run(allocated)[0] >= before + 64 * 64 * 4
        pool.execute("del engine, model")
        assert pool.run(allocated)[0] == before
