"""No label overlaps or is cut off, whatever the trace."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.views.reading import assert_readable, every_view, labels, texts, unreadable
from tests.views.synthetic import GATE, synthetic
from zmoe_lab import views
from zmoe_lab.tables.data import TraceData, conform
from zmoe_lab.tables.schema import FLOAT, SCHEMA
from zmoe_lab.tracing import load_trace
from zmoe_lab.views.drawing.sheet import Sheet

SHAPES = {
    "1 rank": {"ranks": 1, "ep": 1, "steps": 1, "micros": 1},
    "16 ranks": {"ranks": 16, "ep": 4, "layers": 2, "steps": 2},
    "32 ranks": {"ranks": 32, "ep": 8, "layers": 1, "steps": 1, "micros": 1, "kernels": 1},
    "dense": {"ep": None},
    "300 parameters": {"ranks": 2, "layers": 60, "steps": 2, "kernels": 1},
    "long names": {
        "name": "model.language_model.decoder" * 8,
        "expert_ratio": 1e-9,
        "norm_ratio": 1e9,
        "layers": 2,
    },
    "many steps": {"ranks": 2, "layers": 1, "steps": 1500, "micros": 1, "kernels": 1},
}
LARGE = {"32 ranks", "300 parameters", "many steps"}


def test_the_reader_notices_faults():
    sheet = Sheet()
    sheet.cut(640)
    sheet.text(100, 200, "one")
    sheet.text(110, 205, "other")
    sheet.text(990, 300, "outside")
    assert unreadable(sheet.figure) == ["cut off: outside", "overlap: one | other"]


def test_a_label_is_drawn_where_it_says(tmp_path):
    sheet = Sheet()
    sheet.cut(640)
    sheet.text(500, 300, "Ägyptology, 12 µs", size=20, align="center", bold=True)
    (tmp_path / "label.png").write_bytes(sheet.figure.png())
    rows, columns = np.nonzero(np.asarray(Image.open(tmp_path / "label.png").convert("L"))[::-1] < 128)
    ink = columns.min(), rows.min(), columns.max(), rows.max()
    assert ink == pytest.approx(labels(sheet.figure)[0].get_window_extent().extents, abs=5)


@pytest.mark.parametrize(
    "shape", [pytest.param(name, marks=pytest.mark.exhaustive if name in LARGE else ()) for name in SHAPES]
)
def test_made_up_runs(shape):
    trace = synthetic(**SHAPES[shape])
    assert_readable(trace, rank=trace.info.ranks[-1])


@pytest.mark.parametrize("options", [{"stall": True}, {"stage": 3, "offload": False}], ids=str)
def test_real_runs(real, options):
    assert_readable(real(**options))


@pytest.mark.parametrize("name", ["param_dlrm_8rank", "hta_a100_event_sync.json.gz"])
def test_gpu_profiles(shared_data, name):
    trace = load_trace(shared_data / "traces" / name)
    assert_readable(trace)
    assert "(measured)" in views.sync_timeline(trace).headline
    assert trace.info.lacks["scaling"] in texts(views.gradient_scaling(trace))


def test_every_option(healthy, broken):
    figures = [
        views.bucket_flushes(healthy, micro=0, upto=1, bucket=4),
        views.sync_timeline(healthy, zoom=(0.1, 0.1001), without=GATE),
        views.sync_timeline(healthy, zoom=(500, 600)),
        views.compare(healthy, broken, TraceData(), healthy),
        views.compare(TraceData(), TraceData(), names=["a" * 300, "b" * 300]),
    ]
    assert [unreadable(figure) for figure in figures] == [[]] * len(figures)


def test_side_by_side_only_the_longest_cells_of_a_table_are_cut(real):
    trace = real(stall=True)
    beside = views.sync_timeline(SimpleNamespace(broken=trace, fixed=trace))
    short = {text for text in texts(views.sync_timeline(trace)) if len(text) <= 15}
    cut = [text[:-1] for text in texts(beside) if text.endswith("…")]
    assert [text for text in cut if any(whole.startswith(text) for whole in short - {text})] == []
    assert unreadable(beside) == []


def test_an_empty_trace_says_why():
    for figure in every_view(TraceData()).values():
        assert "This trace is empty" in " ".join(texts(figure))
        assert unreadable(figure) == []


@pytest.mark.parametrize("value", [np.nan, np.inf, 0.0])
def test_numbers_that_are_not_there(value):
    whole = synthetic(ranks=2, layers=1, steps=2, micros=1)
    tables = {
        name: table.assign(**{column: value for column, kind in SCHEMA[name].items() if kind == FLOAT})
        for name, table in whole.tables.items()
    }
    assert_readable(TraceData(whole.info, tables))


def test_a_source_that_records_the_least():
    whole = synthetic(ranks=2, layers=1, steps=2, micros=1)
    keys = ["rank", "step", "micro", "bucket", "kind", "expert", "place"]
    assert_readable(TraceData(None, {name: table.filter(keys) for name, table in whole.tables.items()}))


@pytest.mark.parametrize(
    "table", ["parameters", "steps", "phases", "fills", "collectives", "kernels", "syncs"]
)
def test_a_missing_table(table):
    whole = synthetic(ranks=2, layers=1, steps=2, micros=1)
    for figure in every_view(TraceData(whole.info, whole.tables | {table: conform(table)})).values():
        assert unreadable(figure) == []
