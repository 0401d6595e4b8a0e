"""Whatever an answer does, the student gets a verdict."""

import os
import threading

import pytest
import torch.distributed as dist

from zmoe_lab import course
from zmoe_lab.course import bench
from zmoe_lab.course.exercises import EXERCISES
from zmoe_lab.course.verdict import Trial, Verdict


@pytest.mark.parametrize("exercise", EXERCISES)
def test_an_untouched_exercise_starts_no_rank(exercise, monkeypatch):
    def stub(*arguments):
        """A docstring."""
        raise NotImplementedError

    monkeypatch.setattr("zmoe_lab.ranks.world.World.start", None)
    for answer in (stub, None):
        assert course.check(exercise, answer).status == "not yet solved"


def test_a_raise_left_behind_the_answer_does_no_harm():
    def answer(norm, limit):
        return min(1, limit / norm)
        raise NotImplementedError

    verdict = course.check("clip_factor", answer)
    assert verdict.solved
    assert len(verdict.trials) == 5


def test_an_exception_comes_back_with_its_line():
    def answer(filled, incoming, capacity):
        return filled / (capacity - capacity)

    verdict = course.check("bucket_rule", answer)
    assert verdict.status == "not right yet"
    assert "ZeroDivisionError" in verdict.details
    assert "return filled / (capacity - capacity)" in verdict.details
    assert "zmoe_lab/" not in verdict.details


def test_an_endless_loop_is_ended(monkeypatch):
    def answer(*arguments):
        while True:
            pass

    monkeypatch.setitem(bench.LIMITS, "processor", 0.2)
    assert "never ends" in course.check("bucket_rule", answer).hint


def test_an_endless_sleep_is_ended(monkeypatch):
    monkeypatch.setitem(bench.LIMITS, "clock", 0.2)
    assert "in time" in course.check("mean_over_ranks", lambda x: threading.Event().wait()).hint


def test_a_crash_is_reported():
    assert "exited with code 3" in course.check("bucket_rule", lambda *_: os._exit(3)).details


@pytest.mark.notebook
def test_a_hang_is_explained():
    def answer(x):
        if dist.get_rank() == 0:
            dist.all_reduce(x)
        return x

    verdict = course.check("mean_over_ranks", answer)
    assert "same collective calls" in verdict.hint
    assert "never joined all_reduce" in verdict.details


def test_an_answer_of_the_wrong_kind_is_named():
    lock = threading.Lock()
    assert "without calling it" in course.check("divisor", 8).hint
    assert "cannot be sent" in course.check("divisor", lambda *_: lock).hint
    assert "`return` missing" in course.check("bucket_rule", lambda *_: None).hint
    assert "whole number" in course.check("bucket_size", "large").hint
    assert "as a dict" in course.check("make_it_fit", 2).hint


def test_a_verdict_never_shows_an_answers_text_as_html():
    html = Verdict("a", "not right yet", "`<i>`", (Trial("<i>", "<i>"),), "<i>")._repr_html_()
    assert "<i>" not in html
    assert "<code>&lt;i&gt;</code>" in html


@pytest.mark.parametrize(
    ("ratio", "words"),
    [
        (1.00001, "right"),
        (2, "twice too large"),
        (0.25, "4 times too small"),
        (0.9, "10% too small"),
        (0, "zero"),
    ],
)
def test_a_factor_in_words(ratio, words):
    assert bench.in_words(ratio) == words
