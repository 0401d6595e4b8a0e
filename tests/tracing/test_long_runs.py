"""A long trace stays within its budget, and says what it let go."""

import tracemalloc
from dataclasses import replace

import pytest
import torch

import zmoe_lab as zl
from tests.tracing.runs import make_config, make_engine, train
from zmoe_lab.tracing import TraceBuilder
from zmoe_lab.tracing.assembly import chunk, outbox
from zmoe_lab.tracing.assembly.builder import RankLog

BUDGET = 2**20
PER_STEP = 1000  # bytes of summary, which is never dropped


def record():
    chunks = []
    outbox.set_sink(chunks.append)
    engine = make_engine(make_config())
    with zl.trace(engine, max_bytes=BUDGET):
        train(engine, 1)
    chunk.MAX_ROWS = 20
    outbox.set_sink(None)
    with zl.trace(engine) as evaluation, torch.no_grad():
        for _ in range(30):
            engine(torch.arange(8))
    return chunks[:2], evaluation


@pytest.fixture(scope="module")
def recorded():
    return zl.launch(record, ranks=1, device="cpu")[0]


def copies(step_chunk, steps):
    for step in range(steps):
        yield replace(
            step_chunk,
            step=step,
            summary=bytes(bytearray(step_chunk.summary)),
            detail=bytes(bytearray(step_chunk.detail)),
        )


def test_ten_thousand_steps_stay_within_the_stated_bound(recorded):
    (opening, step_chunk), _ = recorded
    builder = TraceBuilder()
    builder.add(opening)
    tracemalloc.start()
    for one in copies(step_chunk, 10_000):
        builder.add(one)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 10_000 * len(step_chunk.detail) > 50 * BUDGET
    assert peak < BUDGET + 10_000 * PER_STEP

    trace = builder.trace()
    assert len(trace.steps) == len(trace.norms) == 10_000
    kept = trace.steps.loc[~trace.steps["thinned"], "step"]
    assert set(kept) == set(trace.scaling["step"]) >= {0, 1, 2, 3, 9996, 9997, 9998, 9999}
    assert kept.diff().max() <= 1024
    assert "dropped the detail" in str(zl.diagnose(trace))


def test_ranks_with_steps_of_different_sizes_keep_the_same_steps(recorded):
    (_, step_chunk), _ = recorded
    kept = []
    for size in (10_000, 35_000):
        log = RankLog()
        for one in copies(replace(step_chunk, detail=bytes(size)), 1000):
            log.add(one)
        kept.append(log.detailed())
    assert kept[0] > kept[1]


def test_a_budget_below_one_step_keeps_the_summaries(recorded):
    (opening, step_chunk), _ = recorded
    builder = TraceBuilder()
    for one in (opening, *copies(replace(step_chunk, max_bytes=10), 3)):
        builder.add(one)
    report = zl.diagnose(builder.trace())
    assert (report.checks["norm"].status, report.checks["gradient_scale"].status) == ("passed", "not checked")


def test_a_step_that_never_ends_is_bounded_too(recorded):
    _, evaluation = recorded
    assert len(evaluation.routing) == 20
    assert any("`routing`" in note for note in evaluation.info.notes)
