"""Every control of every view, worked in a real JupyterLab. Set $ZMOE_SCREENSHOTS to keep pictures."""

import base64

import nbformat
import pytest

from tests.browser.notebook import PANEL
from zmoe_lab.apps.trial import LABELS
from zmoe_lab.views.catalog import VIEWS

pytestmark = [pytest.mark.browser, pytest.mark.timeout(600)]

HOSTILE = "<script>window.hacked=1</script><img src=x onerror=window.hacked=1>$x_1$"
SETUP = (
    "import zmoe_lab as zl\nfrom tests.views.runs import traced\nfrom tests.views.synthetic import synthetic"
)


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


def test_the_dashboard(open_notebook):
    run = "traced(experts=4, ep_size=2, width=32, context=32, bucket=10_000, stall=True, broken=True)"
    notebook = open_notebook(SETUP, run).run_all()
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


def test_names_stay_text_and_a_saved_notebook_keeps_its_pictures(open_notebook):
    notebook = open_notebook(
        f"{SETUP}\ntrace = synthetic(layers=1, expert_ratio=2, name={HOSTILE!r})\n"
        f"trace.info.notes.append({HOSTILE!r})",
        "zl.views.memory(trace)",
        "zl.views.widget('routing', trace)",
        "zl.views.dashboard(trace)",
        "import sys\nassert 'matplotlib.pyplot' not in sys.modules",
    ).run_all()
    notebook.wait_for_pictures()
    assert notebook.output(1).locator("img").evaluate("image => image.naturalWidth") > 0
    assert "<script>window.hacked=1</script>" in control(notebook.output(2), "Layer").inner_text()
    assert HOSTILE in notebook.output(3).inner_text()
    with notebook.changes_picture():
        drag(notebook.output(2), "Step", 0.0)
    assert notebook.page.evaluate("window.hacked") is None
    assert notebook.page.locator(".jp-OutputArea mjx-container").count() == 0

    notebook.page.evaluate(f"{PANEL}.context.save()")
    for cell in nbformat.read(notebook.path, 4).cells[1:4]:
        assert base64.b64decode(cell.outputs[0].data["image/png"]).startswith(b"\x89PNG")


def test_the_playground(open_notebook):
    notebook = open_notebook("import zmoe_lab as zl\nzl.playground(ranks=2)").run_all()
    area = notebook.output(0)
    choices = {
        "ranks": "4",
        "stage": "3",
        "ep_size": "ep 4",
        "bucket_size": "3,000",
        "offload": "optimizer",
        "precision": "bf16",
    }
    assert set(choices) == set(LABELS)
    for name, choice in choices.items():
        with notebook.changes_picture():
            control(area, LABELS[name]).locator("select").select_option(value=choice)
    assert "failed" not in area.locator(".widget-html").first.inner_text()
    notebook.screenshot("playground")
