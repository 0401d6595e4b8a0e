"""Every control of every view, worked in a real JupyterLab. Set $ZMOE_SCREENSHOTS to keep pictures."""

import base64

import pytest

from tests.browser.notebook import Notebook
from zmoe_lab.apps.playground_run import LABELS
from zmoe_lab.views.catalog import VIEWS

pytestmark = pytest.mark.browser

HOSTILE = "<script>window.hacked=1</script><img src=x onerror=window.hacked=1>$x_1$"
SETUP = """import zmoe_lab as zl
from tests.views.runs import traced, train
from tests.views.synthetic import synthetic"""


def control(area, label):
    """The visible widget that has this label."""
    labelled = area.page.get_by_text(label, exact=True)
    return area.locator(".widget-inline-hbox:visible").filter(has=labelled)


def pick_another(area, label):
    """Choose a menu's last entry, or the one before if that is chosen already."""
    menu = control(area, label).locator("select")
    menu.select_option(index=menu.evaluate("m => m.length - (m.selectedIndex === m.length - 1 ? 2 : 1)"))


def drag(area, label, to):
    slider = control(area, label)
    slider.locator(".noUi-handle").last.hover()
    track, mouse = slider.locator(".noUi-base").bounding_box(), area.page.mouse
    mouse.down()
    mouse.move(track["x"] + to * track["width"], track["y"], steps=4)
    mouse.up()


def open_tab(notebook, area, title):
    tab = area.locator(".lm-TabBar-tab", has_text=title)
    if "lm-mod-current" not in tab.get_attribute("class"):
        with notebook.changes_picture():
            tab.click()


def work(notebook, area, spec):
    if spec.kind == "menu":
        # A menu's first entry is a rule, such as "the worst", that stands for one of the others.
        seen, menu = {notebook.wait_for_pictures()}, control(area, spec.label).locator("select")
        last = menu.locator("option").count() - 1
        for index in (last, last - 1):
            menu.select_option(index=index)
            notebook.settle()
            seen.add(notebook.wait_for_pictures())
        assert len(seen) > 1, spec.label
        return
    if spec.kind == "player":
        with notebook.changes_picture():
            area.locator(".widget-play button").first.click()
        with notebook.changes_picture():
            pass  # it plays on by itself
        area.locator(".widget-play button").first.click()
        notebook.settle()
    with notebook.changes_picture():
        drag(area, spec.label, 0.6)


def test_the_dashboard(notebook):
    run = "traced(experts=4, ep_size=2, width=32, context=32, bucket=10_000, stall=True, broken=True)"
    notebook.run(SETUP, run)
    area = notebook.output(1)
    notebook.wait_for_pictures()
    assert area.locator(".lm-mod-current").inner_text() == "Gradient scaling"  # where the error shows
    notebook.screenshot("light")

    for index, (name, view) in enumerate(VIEWS.items()):
        open_tab(notebook, area, view.title)
        with notebook.changes_picture():
            drag(area, "Step", 0.0 if index % 2 else 1.0)
        with notebook.changes_picture():
            pick_another(area, "Rank")
        for spec in view.controls:
            work(notebook, area, spec)
        notebook.screenshot(name)

    with notebook.changes_picture():
        area.get_by_role("button", name="Show").first.click()
    assert area.locator(".lm-mod-current").inner_text() == "Gradient scaling"
    assert control(area, "Step").locator(".widget-readout").inner_text() == "0"
    open_tab(notebook, area, "Sync timeline")
    notebook.use_theme("dark")
    notebook.screenshot("dark")


def test_a_live_dashboard_works_while_its_cell_runs(notebook, tmp_path):
    gate = tmp_path / "go on"
    notebook.start(
        f"{SETUP}\nimport os, time\n"
        f"def pause(done):\n    while done == 2 and not os.path.exists({str(gate)!r}): time.sleep(0.05)",
        "work = lambda: train(micros=1, width=16, context=8, after_step=pause)\n"
        "run = zl.launch(work, ranks=2, live=True)",
    )
    area = notebook.output(1)
    try:
        area.get_by_text("Following the run, now at step 1.").wait_for()
        first = notebook.wait_for_pictures()
        area.locator(".lm-TabBar-tab", has_text="Memory").click()
        notebook.wait_for_pictures(other_than=first)
        assert not control(area, "Rank").count()  # the busy kernel would not answer it
        notebook.screenshot("live")
    finally:
        gate.touch()
    notebook.finish()
    assert control(area, "Step").locator(".widget-readout").inner_text() == "2"
    with notebook.changes_picture():
        pick_another(area, "Rank")


def test_names_stay_text(notebook):
    notebook.run(
        f"{SETUP}\ntrace = synthetic(layers=1, expert_ratio=2, name={HOSTILE!r})\n"
        f"trace.info.notes.append({HOSTILE!r})",
        "zl.views.memory(trace)",
        "zl.views.widget('routing', trace)",
        "zl.views.dashboard(trace)",
        "import sys\nassert 'matplotlib.pyplot' not in sys.modules",
    )
    notebook.wait_for_pictures()
    assert notebook.output(1).locator("img").evaluate("image => image.naturalWidth") > 0
    assert "<script>window.hacked=1</script>" in control(notebook.output(2), "Layer").inner_text()
    assert HOSTILE in notebook.output(3).inner_text()
    with notebook.changes_picture():
        drag(notebook.output(2), "Step", 0.0)
    assert notebook.page.evaluate("window.hacked") is None
    assert notebook.page.locator(".jp-OutputArea mjx-container").count() == 0


def test_a_notebook_that_is_opened_again_shows_its_pictures(notebook, jupyterlab, chromium):
    notebook.run(f"{SETUP}\nzl.Trace((made := synthetic(layers=1, expert_ratio=2)).info, made.tables)")
    notebook.wait_for_pictures()
    assert notebook.output(0).locator("img:visible").count() == 1
    assert base64.b64decode(notebook.save().cells[0].outputs[-1].data["image/png"]).startswith(b"\x89PNG")

    again = Notebook(jupyterlab, chromium, copy_of=notebook.path)  # trusted, and with another kernel
    complaint = again.output(0).get_by_text("model not found")
    complaint.wait_for(state="attached")
    assert not complaint.is_visible()
    assert again.output(0).locator("img:visible").evaluate("image => image.naturalWidth") > 0
    assert again.output(0).get_by_text("2 times what they should be").is_visible()
    again.screenshot("reopened")
    again.close()


def test_the_playground(notebook):
    notebook.run("import zmoe_lab as zl\nzl.playground(ranks=2)")
    area = notebook.output(0)
    choices = {
        "stage": "3",
        "ep_size": "ep 1",
        "bucket_size": "3,000",
        "offload": "optimizer",
        "precision": "bf16",
        "ranks": "3",
    }
    assert set(choices) == set(LABELS)
    for name, choice in choices.items():
        with notebook.changes_picture():
            control(area, LABELS[name]).locator("select").select_option(value=choice)
    assert "failed" not in area.locator(".widget-html").first.inner_text()
    notebook.screenshot("playground")
