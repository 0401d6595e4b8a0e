"""What a lesson's page does in a student's hands."""

import shutil

import pytest
from playwright.sync_api import expect

from notebooks.src import build
from tests.browser.notebook import Notebook

pytestmark = pytest.mark.browser

START = "import zmoe_lab as zl\nfrom zmoe_lab import course"


def test_a_result_is_hidden_until_the_student_has_chosen(notebook):
    notebook.run(START, 'course.predict("three_four")\nprint("It is five")')
    output = notebook.output(1)
    later = [output.get_by_text(words) for words in ("It is five", "Squares add", "Not quite.")]
    for text in later:
        expect(text).to_be_hidden()
    output.get_by_label("7").click()
    for text in later:
        expect(text).to_be_visible()


def test_an_error_is_not_hidden_behind_a_question(notebook):
    notebook.start(START, 'course.predict("three_four")\n1 / 0')
    expect(notebook.output(1).get_by_text("division by zero")).to_be_visible()
    notebook.page.evaluate("async () => { await running.catch(() => {}) }")
    assert len(notebook.take_problems()) >= 1


def test_two_diagrams_step_apart(notebook):
    draw = 'course.diagrams.collective("all_reduce", [[1], [2]], [[3], [3]])'
    notebook.run(START, draw, draw)
    first, second = (notebook.output(cell).locator(".zl-frame:visible") for cell in (1, 2))
    first.get_by_text("Next ›").click()
    expect(first).to_contain_text("2 of")
    expect(second).to_contain_text("1 of")
    first.get_by_text("Back").click()
    expect(first).to_contain_text("1 of")


def test_a_term_leads_to_its_entry_in_the_glossary(jupyterlab, chromium):
    shutil.copy(build.SOURCES.parent / "glossary.md", jupyterlab.folder)
    lesson = Notebook(jupyterlab, chromium, copy_of=build.target(build.lessons()[0], solved=False))
    link = lesson.page.get_by_role("link", name="reduce-scatter").first
    assert "sum" in link.get_attribute("title")
    link.click()
    expect(lesson.page.get_by_role("heading", name="reduce-scatter")).to_be_in_viewport()
    lesson.page.close()
