"""The tracer's profiler inside a job that does other things too. It is switched on by hand, on the CPU.

Each scenario runs in a rank, because a mistake here is a segmentation fault.
"""

import cProfile
import multiprocessing
import os
import pstats
import signal
import threading
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import _profiler_enabled, profiler
from torch.profiler import ProfilerActivity, profile, record_function, schedule

import zmoe_lab as zl
from tests.tracing.runs import batch, make_config, make_engine, train
from zmoe_lab.tracing import gpu_times, recorder
from zmoe_lab.tracing.gpu.session import Session, mark
from zmoe_lab.tracing.profiler.spans import earliest

CPU = [ProfilerActivity.CPU]
slow = pytest.mark.exhaustive


def operators(theirs):
    return sum(event.name == "aten::embedding" for event in theirs.events())


def scheduled(engine, wait=1):
    counts = []
    plan = schedule(wait=wait, warmup=1, active=2, repeat=1)
    theirs = profile(activities=CPU, schedule=plan, on_trace_ready=lambda it: counts.append(operators(it)))
    with theirs, zl.trace(engine) as trace:
        for _ in range(wait + 4):
            train(engine, 1)
            theirs.step()
        assert _profiler_enabled()  # the tracer has its turn again
    assert counts == [2]
    assert_noted(trace, "a profiler of its own")


def already_warming_up(engine):
    scheduled(engine, wait=0)


def opened_in_mid_step(engine):
    with zl.trace(engine):
        loss = engine(batch(0))
        assert _profiler_enabled()
        with profile(activities=CPU) as theirs:
            engine.backward(loss)
            engine.step()
            train(engine, 1)
    assert operators(theirs) == 1


def the_older_interfaces(engine):
    kinds = [profiler.profile, torch.autograd.profiler_legacy.profile]
    with zl.trace(engine):
        for kind in kinds + [profiler.emit_itt] * torch.profiler.itt.is_available():
            train(engine, 1)
            with kind() as theirs:
                train(engine, 1)
            assert kind is profiler.emit_itt or len(theirs.function_events) > 50


def opened_on_another_thread(engine, poll_s=0.01):
    def other():
        with profile(activities=CPU) as theirs:
            nn.Embedding(2, 2)(torch.tensor(0))
            started.set()
            done.wait()
        counts.append(operators(theirs))

    started, done, counts = threading.Event(), threading.Event(), []
    with zl.trace(engine):
        train(engine, 1)
        (thread := threading.Thread(target=other)).start()
        assert any(started.wait(poll_s) for _ in range(round(20 / poll_s)))
        assert _profiler_enabled() == (poll_s > 1)
        train(engine, 1)
        done.set()
        thread.join()
        train(engine, 1)
    assert counts == [1]


def opened_while_the_training_thread_is_blocked(engine):
    opened_on_another_thread(engine, poll_s=20)


def under_cprofile(engine):
    with cProfile.Profile() as theirs, zl.trace(engine):
        for _ in range(3):
            train(engine, 1)
    assert [row[0] for (*_, name), row in pstats.Stats(theirs).stats.items() if name == "batch"] == [3]


def under_nsight(engine):
    with mock.patch.dict(os.environ, NSYS_PROFILING_SESSION_ID="1"), zl.trace(engine):
        engine(batch(0))
        assert not _profiler_enabled()


def annotations_around_steps(engine):
    """Were one recorded, its end would write into the memory of a session that is gone."""
    with zl.trace(engine), profiles_read() as names:
        train(engine, 1)
        with record_function("one step"):
            train(engine, 1)
        train(engine, 1)
    assert "aten::embedding" in names[1]
    assert "one step" not in names[1]


def an_operator_around_a_step(engine):
    with zl.trace(engine) as trace:
        train(engine, 1)
        with mark("compiled region"):
            train(engine, 1)
            assert not _profiler_enabled()
    assert_noted(trace, "an operator was still running")


def the_gap_counts_to_the_next_step(engine):
    two_steps = mock.patch.object(gpu_times, "PROFILED_STEPS", 2)
    with two_steps, zl.trace(engine) as trace, profiles_read() as names:
        for _ in range(3):
            train(engine, 1)
            torch.eye(2)
            with trace._running[0].reading():
                torch.linspace(0, 1, 2)
        assert not _profiler_enabled()
    assert ["aten::eye" in step for step in names] == [False, True]
    assert "aten::linspace" not in names[1]  # the tracer's own reads


def the_two_clocks_agree(engine):
    def clock():
        return time.perf_counter() * 1e6

    session = Session(clock)
    time.sleep(0.01)
    before_us, _, after_us = clock(), torch.eye(2), clock()
    session.stop()
    events, start_us = session.read()
    eye = next(event for event in events if event.get("name") == "aten::eye")
    assert before_us - 1000 < start_us + eye["ts"] - earliest(events) < after_us + 1000


def an_evaluation(engine):
    with zl.trace(engine) as trace:
        train(engine, 1)
        with torch.no_grad():
            for _ in range(gpu_times.MOST_PASSES + 1):
                engine(batch(0))
                assert not _profiler_enabled()
        engine(batch(0))
        assert _profiler_enabled()
    assert_noted(trace, "without gradients")


def an_evaluation_that_forgot_no_grad(engine):
    with zl.trace(engine) as trace:
        for number in range(gpu_times.MOST_PASSES + 2):
            engine(batch(0))
            assert _profiler_enabled() == (number < gpu_times.MOST_PASSES)
    assert_noted(trace, "passes of a step")


def work_until_it_pauses():
    began = time.thread_time()
    while _profiler_enabled():
        torch.ones(300, 300).matrix_power(2)
        assert time.thread_time() - began < 4


def work_that_the_engine_does_not_see(engine):
    with zl.trace(engine) as trace:
        train(engine, 1)
        time.sleep(2 * gpu_times.LONGEST_GAP_S)  # as for a slow data loader
        assert _profiler_enabled()
        work_until_it_pauses()
        train(engine, 1)
        assert _profiler_enabled()
    assert_noted(trace, "between two")


def a_pass_that_goes_on_and_on(engine):
    engine.module.register_forward_hook(lambda *_: work_until_it_pauses())
    with mock.patch.object(gpu_times, "LONGEST_PASS_S", 0.2), zl.trace(engine) as trace:
        train(engine, 1)
    assert_noted(trace, "in a pass")


def a_model_that_compiles(engine):
    engine.module.first.compile(backend="eager")
    with zl.trace(engine) as trace:
        train(engine, 2)
        assert _profiler_enabled()
    assert_noted(trace, "compiles")


def ctrl_c_as_it_pauses(engine):
    def stop(session):
        real_stop(session)
        signal.default_int_handler(signal.SIGINT, None)

    real_stop = Session.stop
    with zl.trace(engine):
        train(engine, 1)
        with mock.patch.object(Session, "stop", stop), pytest.raises(KeyboardInterrupt):
            work_until_it_pauses()


def a_forked_worker(engine):
    with zl.trace(engine):
        train(engine, 1)
        assert _profiler_enabled()
        worker = multiprocessing.get_context("fork").Process(target=lambda: os._exit(_profiler_enabled()))
        worker.start()
        worker.join()
    assert worker.exitcode == 0


def a_full_disk(engine):
    failing = mock.patch.object(profile, "export_chrome_trace", side_effect=OSError("No space left"))
    with failing, zl.trace(engine) as trace:
        train(engine, 2)
    assert len(trace.steps) == 2
    assert_noted(trace, "No space left")


def switched_off(engine):
    with zl.trace(engine, profile=False) as trace:
        train(engine, 1)
        engine(batch(0))
        assert not _profiler_enabled()
    assert "profile=False" in trace.info.lacks["syncs"]


def assert_noted(trace, words):
    assert any(words in note for note in trace.info.notes), trace.info.notes


@contextmanager
def profiles_read():
    """Gives the names of the events in each profile."""

    def read(session):
        events, start_us = real_read(session)
        names.append({event.get("name") for event in events})
        return events, start_us

    names, real_read = [], Session.read
    with mock.patch.object(Session, "read", read):
        yield names


def as_on_a_gpu(scenario):
    engine = make_engine(make_config(stage=0), ep=0)
    methods = dict(vars(profiler.profile))
    with (
        mock.patch.object(recorder, "is_real_gpu", return_value=True),
        mock.patch.object(engine.accelerator, "name", "cuda"),
    ):
        scenario(engine)
    assert not _profiler_enabled()
    assert dict(vars(profiler.profile)) == methods
    assert not any("timer" in thread.name for thread in threading.enumerate())


@pytest.mark.parametrize(
    "scenario",
    [
        scheduled,
        the_gap_counts_to_the_next_step,
        an_evaluation,
        switched_off,
        *(
            pytest.param(one, marks=slow)
            for one in (
                already_warming_up, the_older_interfaces, opened_on_another_thread, under_cprofile,
                under_nsight, annotations_around_steps, an_operator_around_a_step,
                an_evaluation_that_forgot_no_grad, work_that_the_engine_does_not_see,
                a_pass_that_goes_on_and_on, ctrl_c_as_it_pauses, a_forked_worker, a_full_disk,
                the_two_clocks_agree, opened_while_the_training_thread_is_blocked, opened_in_mid_step,
                a_model_that_compiles,
            )
        ),
    ],
)  # fmt: skip
def test_the_job_is_not_disturbed(ranks, scenario):
    ranks(1, "cpu").run(as_on_a_gpu, scenario)
