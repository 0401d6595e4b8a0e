"""A trace reaches the parent while the ranks run, and outlives them."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl
from zmoe_lab.ranks import live


def start_engine():
    config = {"train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "Adam"}}
    engine, *_ = zl.initialize(model=torch.nn.Linear(4, 4), config=config)
    zl.trace(engine)  # never stopped: the end of the launch must do that
    return engine


def train(engine, steps, before_step=lambda step: None):
    for step in range(steps):
        engine.backward(engine(torch.ones(2, 4, device=engine.device)).sum())
        before_step(step)
        engine.step()


def finished(trace):
    steps = trace.steps
    return steps[~steps["unfinished"]].groupby("rank").size().to_dict()


@pytest.mark.parametrize(
    ("fault", "ending"),
    [
        (lambda: 1 / 0, "raised"),
        (lambda: time.sleep(600), "interrupted"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), None),
    ],
)
def test_the_trace_so_far_is_kept(fault, ending):
    def work():
        train(start_engine(), 9, lambda step: (dist.get_rank(), step) == (1, 3) and fault())

    with pytest.raises(zl.RankError) as caught:
        zl.launch(work, ranks=2, device="cpu", timeout=2)
    trace = caught.value.trace
    assert caught.value.rank == 1
    assert finished(trace) == {0: 3, 1: 3}
    endings = dict(zip(trace.endings["rank"], trace.endings["how"], strict=True))
    assert 0 in endings  # the rank that was left waiting handed its last step over too
    assert endings.get(1) == ending


def test_a_recording_goes_on_from_cell_to_cell():
    with zl.Ranks(2, device="cpu") as pair:
        pair.execute(f"from {__name__} import start_engine, train\nengine = start_engine()")
        pair.execute("train(engine, 2)")
        assert finished(pair.trace) == {0: 2, 1: 2}
        pair.execute("train(engine, 3)")
        assert finished(pair.trace) == {0: 5, 1: 5}


def test_the_live_dashboard_shows_only_steps_that_all_ranks_have_handed_over(ranks):
    trace = ranks(2).run(lambda: train(start_engine(), 3)).trace

    def with_steps(query):
        return live._finished_by_all(zl.Trace(trace.info, trace.tables | {"steps": trace.steps.query(query)}))

    assert with_steps("rank == 1") is None
    ahead = with_steps("rank == 1 or step < 2")
    assert finished(ahead) == {0: 2, 1: 2}
    assert ahead.norms.step.max() == 1
