"""Figures, widgets and the report, without a browser."""

import base64
import json
import subprocess
import sys
import zlib
from dataclasses import asdict
from pathlib import Path

import matplotlib
import pytest
from IPython.core.formatters import DisplayFormatter

from tests.views.reading import texts
from tests.views.synthetic import GATE, synthetic
from zmoe_lab import diagnose, views
from zmoe_lab.tables.data import TraceData
from zmoe_lab.views.catalog import VIEWS
from zmoe_lab.views.widgets.terms import TERMS


def choose(widget, **change):
    """Say to the kernel what the browser says when the reader has changed something."""
    message = {"state": asdict(widget._state) | change, "version": widget._version, "why": "paused"}
    widget._board._handle_custom_msg(message, [])


def index_of(trace):
    """What the dashboard tells the browser about the steps, ranks and findings."""
    return json.loads(zlib.decompress(views.dashboard(trace)._board.index))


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
    buckets = views.widget("bucket_flushes", healthy, step=1, rank=2, micro=0, upto=3)
    assert buckets.figure.png() == views.bucket_flushes(healthy, 1, 2, micro=0, upto=3).png()
    timeline = views.widget("sync_timeline", healthy, without="gate.py:41")
    choose(timeline, zoom={"time": [1, 2]})
    assert timeline.figure.png() == views.sync_timeline(healthy, zoom=(1, 2), without=GATE).png()


def test_a_picked_parameter_chooses_its_bucket_and_its_path(healthy):
    name = "blocks.1.norm.bias"
    bucket = healthy.fills.query("parameter == @name").bucket.iloc[0]
    board = views.dashboard(healthy, view="bucket_flushes")
    assert f"Who owns bucket {bucket}" not in texts(board.figure)
    choose(board, picked={"parameter": [name]})
    assert f"Who owns bucket {bucket}" in texts(board.figure)
    board.show("gradient_scaling")
    assert f"Dense {name}" in texts(board.figure)


def test_a_figure_has_its_headline_as_alt_text(healthy):
    figure = views.memory(healthy)
    assert f'<img alt="{figure.headline}"' in DisplayFormatter().format(figure)[0]["text/html"]


def test_every_term_is_in_the_glossary():
    glossary = (Path(__file__).parents[2] / "docs" / "glossary.md").read_text().lower()
    assert [term for term in TERMS if f"| {term.lower()}" not in glossary] == []


def test_a_widget_refuses_what_its_function_refuses(healthy):
    with pytest.raises(ValueError, match="no view 'loss'"):
        views.widget("loss", healthy)
    with pytest.raises(ValueError, match="no MoE layer"):
        views.widget("routing", healthy, layer="nope")
    with pytest.raises(ValueError, match="no view in this widget"):
        views.widget("memory", healthy).show("routing")
    with pytest.raises(TypeError, match="colour"):
        views.widget("routing", healthy, colour="red")


def test_all_tabs_share_the_selection(healthy):
    board = views.dashboard(healthy, step=2, rank=3)
    for name in VIEWS:
        board.show(name)
        assert texts(board.figure)[-1].startswith(("step 2 · rank 3", "4 ranks"))


def test_the_dashboard_opens_on_the_first_error(real):
    board = views.dashboard(real(broken=True))
    assert (board.step, board.figure.headline[:16]) == (0, "Expert gradients")


def test_the_dashboard_lists_the_findings_of_the_tables_as_they_are_now(real):
    trace = TraceData(real(broken=True).info, real(broken=True).tables)
    assert diagnose(trace).errors
    trace.tables.update(real().tables)
    assert index_of(trace)["shown"] == index_of(real())["shown"]


def test_the_slider_offers_only_steps_that_ran(real):
    assert index_of(real())["steps"] == [0, 1]


def test_following_a_live_run():
    def after(steps, **options):
        return synthetic(ranks=2, layers=1, steps=steps, **options)

    board = views.dashboard(TraceData())
    board.update(after(2))
    assert board.step == 1
    assert "buckets" in board.figure.headline
    board.show("bucket_flushes", step=0, rank=1)
    choose(board, options={"upto": 4})
    board.update(after(3))
    assert (board.step, board.rank, board.figure.headline[:10]) == (0, 1, "Gradient 4")
    board.update(synthetic(ranks=1, ep=None, layers=1, steps=1))  # another run, with less of everything
    assert (board.rank, board.figure.headline[:13]) == (0, "The gradients")
