"""`trace(folder=)` and `save` in a run that goes on."""

import json
import resource
import time
import warnings
from unittest import mock

import pandas as pd
import pytest
import torch
import torch.distributed as dist

import zmoe_lab as zl
from tests.tracing.runs import make_config, make_engine, train
from zmoe_lab.tables import limits
from zmoe_lab.tables.schema import SCHEMA
from zmoe_lab.tracing.live import records
from zmoe_lab.tracing.live.writer import LiveWriter


def small_engine():
    return make_engine(make_config(), ep=0)


def copy_while_running(folder):
    def slow(engine):
        while not any(
            b'"code":"time.sleep(0.05)"' in file.read_bytes() for file in folder.glob("run/*.live")
        ):
            time.sleep(0.05)

    engine = make_engine(make_config(accumulation=2))
    with zl.trace(engine, folder=folder / "run"):
        train(engine, 1, between=slow)
        train(engine, 2)
        dist.barrier()
        dist.barrier()
        for file in folder.glob(f"run/*rank{dist.get_rank()}*.live"):
            (folder / "copy" / file.name).write_bytes(file.read_bytes())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    (folder / "copy").mkdir()
    return folder


@pytest.fixture(scope="module")
def merged(ranks, folder):
    return ranks(2, "cpu").run(copy_while_running, folder).trace


def test_a_run_with_a_slow_step_ends_as_an_ordinary_save(merged, folder):
    assert [file.suffix for file in (folder / "run").iterdir()] == [".zip"] * 2
    saved = zl.load_trace(folder / "run")
    assert saved.info == merged.info
    assert list(saved.endings["how"]) == ["stopped"] * 2
    for name in SCHEMA:
        pd.testing.assert_frame_equal(saved.tables[name], merged.tables[name], obj=name)


def test_live_files_hold_every_row_so_far(merged, folder):
    live = zl.load_trace(folder / "copy")
    assert list(live.collectives.query("step == 3")["op"]) == ["barrier"] * 4
    assert list(live.endings["collective"]) == ["", ""]
    expected = merged.tables | {"collectives": merged.collectives.copy()}
    last = merged.collectives.groupby("rank").tail(1).index  # its times come with the rank's next move
    expected["collectives"].loc[last, ["start_us", "end_us"]] = float("nan")
    for name in SCHEMA.keys() - {"endings"}:
        pd.testing.assert_frame_equal(live.tables[name], expected[name], obj=name, check_exact=True)
    assert "still running" in live.info.notes[0]
    assert zl.diagnose(live).checks["unfinished"].status != "passed"


def edited(folder, target, change):
    for file in (folder / "copy").iterdir():
        (target / file.name).write_bytes(change(file.read_bytes()))
    return target


def with_header(data, **fields):
    header, rest = data.split(b"\n", 1)
    return json.dumps(json.loads(header) | fields).encode() + b"\n" + rest


def test_half_a_line_from_a_killed_process_is_left_out(merged, folder, tmp_path):
    def kill(data):
        return with_header(data, started=0)[: data.rindex(b'{"step":2') + 200]

    trace = zl.load_trace(edited(folder, tmp_path, kill))
    assert list(trace.steps["step"]) == [0, 1] * 2
    assert trace.endings[["how", "step"]].to_numpy().tolist() == [["killed", 2]] * 2
    assert zl.diagnose(trace).checks["unfinished"].status == "failed"


@pytest.mark.parametrize(("later_s", "how"), [(0, "running"), (3600, "killed")])
def test_a_rank_on_another_host_counts_as_killed_once_it_is_silent(merged, folder, tmp_path, later_s, how):
    edited(folder, tmp_path, lambda data: with_header(data, host="elsewhere"))
    written = next((folder / "copy").iterdir()).stat().st_mtime
    with mock.patch.object(records.time, "time", return_value=written + later_s):
        assert set(zl.load_trace(tmp_path).endings["how"]) == {how}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data.replace(b'{"step":1', b"\0\0\0"), "damaged"),
        (lambda data: data.replace(b'"<f8"', b'"O"'), "damaged"),
        (lambda data: data.split(b"\n")[0] + b"\n", "damaged"),
        (lambda data: with_header(data, version=99), "Upgrade"),
    ],
)
def test_a_bad_live_file_is_named(merged, folder, tmp_path, change, words):
    with pytest.raises(zl.TraceError, match=rf"rank0-of-2\.live.*{words}"):
        zl.load_trace(edited(folder, tmp_path, change))


def test_live_files_share_the_limit_on_memory(merged, folder, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 10_000)
    with pytest.raises(zl.TraceError, match="unpacks to"):
        zl.load_trace(folder / "copy")


def test_a_bad_folder_is_refused_before_any_hook_is_added(tmp_path):
    model, backward = torch.nn.Linear(2, 2), torch.autograd.backward
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    (tmp_path / "file").touch()
    with pytest.raises(zl.TraceError, match=r"is a file.*another folder"):
        zl.trace(model, optimizer=optimizer, folder=tmp_path / "file" / "trace")
    with pytest.raises(TypeError, match="must be a path"):
        zl.trace(model, optimizer=optimizer, folder=True)
    assert torch.autograd.backward is backward
    assert not optimizer._optimizer_step_pre_hooks


def fill_the_disk(folder):
    engine, usual = small_engine(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with zl.trace(engine, folder=folder), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        train(engine, 2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))
        try:
            train(engine, 2)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        cut_short = zl.load_trace(folder)
        train(engine, 3)
        return cut_short, zl.load_trace(folder), [str(one.message) for one in said]


def test_a_full_disk_is_reported_once_and_saving_resumes(ranks, tmp_path):
    cut_short, resumed, (warning,) = ranks(1, "cpu").run(fill_the_disk, tmp_path)[0]
    assert "File too large. Training goes on" in warning
    assert (len(cut_short.steps), len(cut_short.endings)) == (2, 0)
    assert "Saving failed" in cut_short.info.notes[0]
    assert len(resumed.steps) == 7


def long_run(folder):
    engine, sizes, rewritten, rewrite = small_engine(), [], [], LiveWriter._rewrite

    def counted(writer):
        rewrite(writer)
        rewritten.append(writer._size)

    with (
        mock.patch.object(LiveWriter, "_rewrite", counted),
        zl.trace(engine, folder=folder, max_bytes=100_000),
    ):
        for _ in range(120):
            train(engine, 1)
            sizes.append(next(folder.iterdir()).stat().st_size)
        return sizes, rewritten, zl.load_trace(folder).steps


@pytest.mark.exhaustive
def test_a_long_run_neither_fills_the_disk_nor_writes_its_past_again_and_again(ranks, tmp_path):
    sizes, rewritten, steps = ranks(1, "cpu").run(long_run, tmp_path)[0]
    appended = 120 * (sizes[2] - sizes[1])
    assert max(sizes) < appended / 2
    assert sum(rewritten) < appended
    assert list(steps["step"]) == list(range(120))
    assert steps["thinned"].any()
    assert not steps["thinned"].iloc[-1]


def two_lines(folder):
    engine = small_engine()
    recording = zl.trace(engine)
    train(engine)
    recording.save(folder / "clean")
    try:
        train(engine, 2, between=lambda engine: engine.global_steps == 3 and 1 / 0)
    except ZeroDivisionError:
        recording.save(folder / "crashed")


def test_a_save_with_no_stop_says_how_the_run_stood(ranks, tmp_path):
    ranks(2, "cpu").run(two_lines, tmp_path)
    assert zl.diagnose(zl.load_trace(tmp_path / "clean")).checks["unfinished"].status == "passed"
    (error,) = zl.diagnose(zl.load_trace(tmp_path / "crashed")).errors
    assert (error.check, error.step) == ("unfinished", 3)
    assert "1 / 0" in error.message
