"""What can be held against the lessons without running them."""

import re
import shutil
import symtable
import tomllib
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest

import zmoe_lab as zl
from notebooks.src import build
from tests.course.running import code_cells
from zmoe_lab.course.excerpts import TOPICS
from zmoe_lab.course.exercises import EXERCISES
from zmoe_lab.course.predictions import predictions
from zmoe_lab.course.syllabus import LESSONS

each_lesson = pytest.mark.parametrize("lesson", build.lessons(), ids=lambda lesson: lesson.stem)


def named_in_lessons(function):
    return {
        name for path in build.lessons() for name in re.findall(rf'{function}\("(\w+)"', path.read_text())
    }


@each_lesson
@pytest.mark.parametrize("solved", [False, True], ids=["student", "solution"])
def test_the_notebook_is_what_its_source_builds(lesson, solved):
    committed = build.target(lesson, solved).read_text(encoding="utf-8")
    assert committed == build.render(lesson, solved), "Run `python notebooks/src/build.py`."


def test_the_glossary_and_the_questions_are_the_manuals():
    for path, text in build.pages().items():
        assert path.read_text(encoding="utf-8") == text, "Run `python notebooks/src/build.py`."


def test_the_lessons_are_those_of_the_syllabus_and_no_notebook_is_stray():
    assert [int(lesson.name[:2]) for lesson in build.lessons()] == list(LESSONS)
    built = {build.target(lesson, solved) for lesson in build.lessons() for solved in (False, True)}
    assert (
        set(build.SOURCES.parent.glob("[0-9]*.ipynb")) | set(build.SOURCES.parent.glob("solutions/*.ipynb"))
        == built
    )


@each_lesson
def test_a_lesson_has_the_usual_parts(lesson):
    text = lesson.read_text()
    for part in ("**Goal:**", "**Length:**", "course.predict(", "course.source("):
        assert part in text
    seeds = iter(re.findall(r"mystery\(seed=(\d+)\)", text))
    checks = re.findall(r'^course\.check\("(\w+)"', text, re.MULTILINE)
    names = [f"{name} {next(seeds)}" if name == "mystery" else name for name in checks]
    assert names == list(LESSONS[int(lesson.name[:2])].exercises)
    for link in re.findall(r"\]\((\w+\.ipynb)\)", text):
        assert (build.SOURCES.parent / link).is_file()


@each_lesson
def test_a_student_sees_no_solution(lesson):
    cells = nbformat.reads(build.render(lesson, solved=False), 4).cells
    for cell in cells:
        if cell.cell_type == "code" and re.search(r'course\.check\("(?!capstone)', cell.source):
            assert re.search(
                r'"""\n+    raise NotImplementedError.*\n\n\ncourse|^\w+ = None.*\ncourse', cell.source
            )


def global_symbols(cell):
    tables = [symtable.symtable(re.sub(r"(?ms)^%%writefile.*|^[%!].*?$", "", cell), "cell", "exec")]
    while tables:
        table = tables.pop()
        tables.extend(table.get_children())
        yield from (symbol for symbol in table.get_symbols() if symbol.is_global())


@each_lesson
def test_no_later_cell_depends_on_an_answer(lesson):
    """That is why the cells that both notebooks have are run only once."""
    student, answers = code_cells(build.target(lesson, solved=False)), set()
    for cell in code_cells(build.target(lesson, solved=True)):
        if cell in student:
            assert answers & {one.get_name() for one in global_symbols(cell) if one.is_referenced()} == set()
        else:
            answers |= {one.get_name() for one in global_symbols(cell) if one.is_local()}
    assert bool(answers) == ("SOLUTION" in lesson.read_text())


@each_lesson
def test_a_lesson_uses_only_public_names(lesson):
    text = lesson.read_text()
    assert set(re.findall(r"\bzl\.(\w+)", text)) <= set(zl.__all__)
    assert set(re.findall(r"\bzmoe_lab\.(\w+)", text)) <= {"models", "first_reading"}
    for module in ("views", "cases", "course"):
        assert set(re.findall(rf"\b{module}\.([a-z_]+)", text)) <= set(getattr(zl, module).__all__)


def test_every_exercise_and_topic_is_in_a_lesson():
    assert named_in_lessons(r"course\.check") == set(EXERCISES)
    assert named_in_lessons(r"course\.source") == set(TOPICS)
    assert named_in_lessons(r"course\.predict") == set(predictions())


@each_lesson
def test_a_prediction_comes_before_all_that_its_cell_shows(lesson):
    cells = nbformat.reads(build.render(lesson, solved=False), 4).cells
    for before, cell in pairwise(cells):
        if found := re.search(r'course\.predict\("(\w+)', cell.source):
            asked = predictions()[found[1]]
            assert found.start() == 0
            assert asked.question in before.source  # for a reader with no kernel
            assert asked.options.count(asked.answer) == 1
            assert asked.reason not in repr(asked)
            assert ("course.say(" in cell.source) == ("jupyter" in cell.metadata)


def test_the_courses_styles_leave_the_views_alone():
    """A notebook is one page, so a class that both use would get both styles."""
    package = Path(zl.__file__).parent
    course, views = (
        {
            name
            for file in (package / folder).rglob("*.css")
            for name in re.findall(r"\.zl-\w+", file.read_text())
        }
        for folder in ("course", "views")
    )
    assert min(len(course), len(views)) > 5
    assert not course & views


def test_a_term_is_linked_once_and_only_in_prose():
    text = "## Rank\n`rank` is zero, and a share of the **ranks**. A rank runs ZeRO."
    linked = re.sub(r' "[^"]*"', "", build._link_terms(text, build.glossary(), ""))
    assert linked == (
        "## Rank\n`rank` is zero, and a share of the **[ranks](glossary.md#rank)**. "
        "A rank runs [ZeRO](glossary.md#zero)."
    )


def test_the_teaching_plans_respect_the_order_of_the_lessons():
    page = (build.SOURCES.parents[1] / "docs" / "teaching.md").read_text()
    plans = [section for section in page.split("\n## ") if "| At | What |" in section]
    assert len(plans) >= 3
    for plan in plans:
        cells = re.findall(r"^\| [\d:]+ \| Lessons? (\d+)(?: and (\d+))?", plan, re.MULTILINE)
        order = [int(number) for pair in cells for number in pair if number]
        assert len(order) >= 3
        for place, number in enumerate(order):
            assert set(LESSONS[number].needs) <= set(order[:place]), (plan.splitlines()[0], number)


def test_a_misspelt_marker_cannot_leak_a_solution(tmp_path):
    lesson = tmp_path / "01_slip.py"
    lesson.write_text("# %%\ndef answer():\n    # BEGIN SOLUTION\n    return 42\n    # END SOLUTON\n")
    with pytest.raises(ValueError, match="marker"):
        build.render(lesson, solved=False)


@pytest.mark.parametrize("topic", TOPICS)
def test_an_excerpt_is_the_code_at_the_place_that_it_names(topic):
    for place, code in zl.course.source(topic).pieces:
        path, first = place.split(":")
        lines = (build.SOURCES.parents[1] / path).read_text().splitlines()[int(first) - 1 :]
        assert 2 <= len(code.splitlines()) <= 30
        assert [line.strip() for line in code.splitlines()] == [
            line.strip() for line in lines[: code.count("\n") + 1]
        ]


def test_the_kernel_is_found_where_pip_installs_it(tmp_path, monkeypatch):
    in_clone = repr(zl.course.source("adam_kernel"))
    monkeypatch.setattr("zmoe_lab.course.excerpts._PACKAGE", tmp_path / "lib" / "site-packages" / "zmoe_lab")
    with pytest.raises(FileNotFoundError, match="Reinstall"):
        zl.course.source("adam_kernel")
    repository = build.SOURCES.parents[1]
    data_files = tomllib.loads((repository / "pyproject.toml").read_text())["tool"]["setuptools"][
        "data-files"
    ]
    for folder, patterns in data_files.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for file in (file for pattern in patterns for file in repository.glob(pattern)):
            shutil.copy(file, tmp_path / folder)
    assert repr(zl.course.source("adam_kernel")) == in_clone


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match="adam_kernel"):
        zl.course.source("kernel")
    with pytest.raises(ValueError, match="bucket_rule"):
        zl.course.check("buckets", 1)
