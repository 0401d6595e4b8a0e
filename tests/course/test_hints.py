"""Every checker against the answers that students give. The solution notebooks hold one more right one."""

import random

import nbformat
import pytest

import zmoe_lab as zl
from notebooks.src import build
from tests.course.answers import RIGHT, WRONG
from zmoe_lab.course import bench
from zmoe_lab.course.exercises import EXERCISES


@pytest.fixture
def quick(ranks, monkeypatch):
    """The same draws each time, and ranks that are already running."""
    monkeypatch.setattr(bench, "seeds", random.Random(0))
    monkeypatch.setattr(bench, "launch", lambda *call, **given: ranks(given["ranks"]).run(*call))


def each(table):
    rows = [(name, number, row) for name, rows in table.items() for number, row in enumerate(rows)]
    return [pytest.param(name, row, id=f"{name}-{number}") for name, number, row in rows]


def test_every_exercise_has_five_wrong_answers_and_three_right_ones():
    enough = {name for name in WRONG if len(WRONG[name]) >= 5 and len(RIGHT[name]) >= 3}
    assert set(EXERCISES) - enough == {"mystery", "capstone"}  # which are below


@pytest.mark.notebook
@pytest.mark.parametrize(("exercise", "answer"), each(RIGHT))
def test_another_right_answer_passes(quick, exercise, answer):
    verdict = zl.course.check(exercise, answer)
    assert verdict.solved, verdict


@pytest.mark.notebook
@pytest.mark.parametrize(("exercise", "row"), each(WRONG))
def test_a_wrong_answer_gets_its_hint(quick, exercise, row):
    answer, hint = row
    verdict = zl.course.check(exercise, answer)
    assert verdict.status == "not right yet"
    assert hint in verdict.hint, verdict


@pytest.mark.notebook
def test_a_wrong_guess_points_to_the_evidence_without_naming_the_fault():
    mystery = zl.cases.mystery(2)
    name, title = mystery.case.name, mystery.case.title
    for guess in (f"#{name}", int(name), title, title.upper(), f"{name}: {title}"):
        assert zl.course.check("mystery", guess, mystery).solved
    assert "not a suspect" in zl.course.check("mystery", "experts", mystery).hint
    for guess in [other for other in mystery.suspects if other != name][:5]:
        verdict = zl.course.check("mystery", guess, mystery)
        assert not verdict.solved
        assert "the tab Gradient scaling" in verdict.hint
        assert name not in repr(verdict)


def capstone_script(solved):
    cells = nbformat.reads(build.render(build.lessons()[14], solved), 4).cells
    return next(cell.source for cell in cells if cell.source.startswith("%%writefile")).split("\n", 1)[1]


MEAN, BACKWARD = "(hidden > 0).float().mean()", "(loss / ACCUMULATION_STEPS).backward()"
SAMPLER = "data.DistributedSampler(dataset)"
OWN_SEED = "torch.Generator().manual_seed(dist.get_rank())"
# Changes to the mended script, and words from the hint. With none, the script is still right.
SCRIPTS = {
    "same data": ({SAMPLER: "data.RandomSampler(dataset)"}, "`same_data`"),
    "undivided": ({BACKWARD: "loss.backward()"}, "`loss_scaling`"),
    "another wait": ({MEAN: f"{MEAN}.cpu()"}, "`syncs`"),
    "a race": ({MEAN: f"{MEAN}.to('cpu', non_blocking=True)"}, "a race"),
    "two ranks only": ({SAMPLER: "data.DistributedSampler(dataset, 2, dist.get_rank() % 2)"}, "--ranks 3"),
    "no accumulation": ({"STEPS = 4": "STEPS = 1"}, "still accumulate"),
    "no training": ({"optimizer.step()": "pass"}, "after 0 steps"),
    "a seed for each rank": ({SAMPLER: f"data.RandomSampler(dataset, generator={OWN_SEED})"}, ""),
    "a slice for each rank": (
        {
            SAMPLER: "range(dist.get_rank(), 8192, dist.get_world_size())",
            BACKWARD: "(0.25 * loss).backward()",
        },
        "",
    ),
    "divided in place": (
        {
            BACKWARD: "loss /= ACCUMULATION_STEPS; loss.backward()",
            MEAN: "hidden.count_nonzero() / hidden.numel()",
        },
        "",
    ),
}


@pytest.mark.notebook
@pytest.mark.parametrize(("changes", "hint"), SCRIPTS.values(), ids=SCRIPTS)
def test_the_capstone_is_judged_by_what_the_script_does(tmp_path, changes, hint):
    script = capstone_script(solved=True)
    for old, new in changes.items():
        assert script.count(old) == 1
        script = script.replace(old, new)
    (tmp_path / "train.py").write_text(script)
    verdict = zl.course.check("capstone", tmp_path / "train.py")
    assert verdict.solved == (not hint), verdict
    assert hint in verdict.hint, verdict
