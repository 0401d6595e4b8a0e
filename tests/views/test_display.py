"""Figures, widgets and the report, without a browser."""

import base64
import subprocess
import sys
from html.parser import HTMLParser

import matplotlib
import pytest
from IPython.core.formatters import DisplayFormatter

from tests.views.reading import every_view, texts
from tests.views.synthetic import GATE, synthetic
from zmoe_lab import views
from zmoe_lab.tables.data import RunInfo, TraceData
from zmoe_lab.views.catalog import VIEWS

HOSTILE = '<script>"$x_1$\\frac{'


def controls(widget):
    return {name: control.input for name, control in widget._panel().controls.items()}


def test_figures_and_widgets_carry_a_picture(healthy):
    for shown in (views.memory(healthy), views.widget(views.memory, healthy), views.dashboard(healthy)):
        data, _ = DisplayFormatter().format(shown)
        assert base64.b64decode(data["image/png"]).startswith(b"\x89PNG")
        assert "application/vnd.jupyter.widget-view+json" not in data  # JupyterLab would prefer it


@pytest.mark.exhaustive
def test_matplotlib_is_left_alone():
    script = (
        "import sys, matplotlib; before = [*dict.items(matplotlib.rcParams)];"
        "from zmoe_lab import views; from zmoe_lab.tables.data import TraceData;"
        "views.dashboard(TraceData());"
        "assert [*dict.items(matplotlib.rcParams)] == before and 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_the_users_matplotlib_style_changes_nothing(healthy):
    plain = views.norm_averaging(healthy).png()
    style = {
        "text.usetex": True,
        "font.size": 30,
        "figure.facecolor": "k",
        "figure.autolayout": True,
        "lines.marker": "x",
    }
    with matplotlib.rc_context(style):
        assert views.norm_averaging(healthy).png() == plain


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_savefig(healthy, tmp_path, suffix):
    views.memory(healthy).savefig(tmp_path / f"memory.{suffix}", bbox_inches="tight")
    assert (tmp_path / f"memory.{suffix}").stat().st_size > 10_000


def test_controls_draw_what_the_function_draws(healthy):
    buckets = views.widget("bucket_flushes", healthy, step=1, rank=2, micro=0)
    controls(buckets)["upto"].value = 3
    assert buckets.figure.png() == views.bucket_flushes(healthy, 1, 2, micro=0, upto=3).png()
    timeline = views.widget("sync_timeline", healthy, without="gate.py:41")
    controls(timeline)["zoom"].value = 1, 2
    assert timeline.figure.png() == views.sync_timeline(healthy, zoom=(1, 2), without=GATE).png()


def test_a_widget_refuses_what_its_function_refuses(healthy):
    with pytest.raises(ValueError, match="no view 'loss'"):
        views.widget("loss", healthy)
    with pytest.raises(ValueError, match="no MoE layer"):
        views.widget("routing", healthy, layer="nope")
    with pytest.raises(TypeError, match="colour"):
        views.widget("routing", healthy, colour="red")


def test_all_tabs_share_the_selection(healthy):
    board = views.dashboard(healthy, step=2, rank=3)
    for name in VIEWS:
        board.show(name)
        assert texts(board.figure)[-1].startswith(("step 2 · rank 3", "4 ranks"))


def test_a_finding_leads_to_its_view_and_step(real):
    board = views.dashboard(real(broken=True), step=1, view="gradient_scaling")
    controls(board)["expert"].value = 2
    board.show("memory")
    board._findings.children[0].children[1].click()
    assert (board.step, board.figure.headline[:16]) == (0, "Expert gradients")
    assert views.dashboard(real(broken=True)).figure.png() == board.figure.png()


def test_the_slider_offers_only_steps_that_ran(real):
    assert views.dashboard(real())._step.options == (0, 1)


def test_following_a_live_run():
    def after(steps, **options):
        return synthetic(ranks=2, layers=1, steps=steps, **options)

    board = views.dashboard(TraceData())
    board.update(after(2))
    assert board.step == 1
    assert "buckets" in board.figure.headline
    board.show("bucket_flushes", step=0, rank=1)
    controls(board)["upto"].value = 4
    board.update(after(3))
    assert (board.step, board.rank, controls(board)["upto"].value) == (0, 1, 4)
    board.update(synthetic(ranks=1, ep=None, layers=1, steps=1))  # another run, with less of everything
    assert (board.rank, controls(board)["upto"].value) == (0, 3)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_is_one_offline_file(real, tmp_path):
    views.to_html(real(broken=True), tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    links = [attributes.get("src") or attributes.get("href") for _, attributes in page.tags]
    assert all(link.startswith(("#", "data:image/png")) for link in filter(None, links))
    headlines = [attributes["alt"] for tag, attributes in page.tags if tag == "img"]
    assert headlines[0].startswith("Expert gradients got 1/4")
    assert {figure.headline for figure in every_view(real(broken=True)).values()} <= set(headlines)
    assert "2 times what they should be" in page.text


def test_names_stay_text(tmp_path):
    trace = synthetic(ranks=2, layers=1, steps=1, name=HOSTILE)
    trace.info.notes.append(HOSTILE)
    trace.syncs.loc[:, "site"] = f"/src/{HOSTILE[:14]}.py:1"
    assert f"{HOSTILE}.0.attention.qkv.weight" in texts(views.gradient_scaling(trace))
    assert f"{HOSTILE[:14]}.py:1" in texts(views.sync_timeline(trace))
    views.to_html(trace, tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert HOSTILE in page.text
    assert "script" not in [tag for tag, _ in page.tags]
    assert any(HOSTILE in attributes.get("alt", "") for _, attributes in page.tags)
    assert "<script>" not in views.dashboard(trace)._summary.value


@pytest.mark.parametrize(
    ("source", "stage", "clock", "run"),
    [("ddp", 0, "modelled", "DDP"), ("fsdp2", 3, "measured", "FSDP2"), ("zmoe_lab", 0, "modelled", "ZeRO-0")],
)
def test_the_report_says_what_ran_and_whether_the_gpus_were_real(tmp_path, source, stage, clock, run):
    info = RunInfo(source, device="cuda", hardware="a100", clock=clock, stage=stage)
    views.to_html(TraceData(info), tmp_path / "report.html")
    header, _, rest = (tmp_path / "report.html").read_text().partition("<nav>")
    assert (
        ("virtual GPUs" in header) == ("modelled, on the profile “a100”" in header) == (clock == "modelled")
    )
    assert f"· {run}, 0 steps" in rest
