import errno
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_context

import pytest

from tests.storage.samples import assert_same, sample
from zmoe_lab.tables import TraceError, archive
from zmoe_lab.tables.data import TraceData
from zmoe_lab.tables.storage import holds_trace, load, save
from zmoe_lab.tables.words import spell_ranks


def save_parts(folder, run, ranks, world_size=4):
    for rank in ranks:
        save(sample([rank], world_size, run), folder)


@pytest.mark.parametrize("trace", [sample(range(3), 3), TraceData()], ids=["full", "empty"])
def test_a_trace_comes_back_as_it_was(tmp_path, trace):
    folder = tmp_path / "new" / "folder"
    save(trace, folder)
    assert holds_trace(folder)
    assert not holds_trace(tmp_path)
    assert_same(load(folder), trace)


def test_ranks_that_save_at_once_give_the_merged_trace_and_replace_the_last_run(tmp_path):
    save_parts(tmp_path, "old", range(12), 12)
    with ThreadPoolExecutor(11) as pool:  # more than ten, so that sorting as text would show
        list(pool.map(lambda rank: save_parts(tmp_path, "new", [rank], 11), range(11)))
    assert_same(load(tmp_path), sample(range(11), 11, "new"))
    assert len(list(tmp_path.iterdir())) == 11


def test_merged_saves_at_once_never_remove_each_other(tmp_path):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: save(sample(), tmp_path), range(6)))
    assert_same(load(tmp_path), sample())


def test_a_run_can_save_again_as_it_goes_on(tmp_path):
    save_parts(tmp_path, "a", range(2), 2)
    for rank in range(2):
        save(sample([rank], 2, "a", rows=5), tmp_path)
    assert_same(load(tmp_path), sample(range(2), 2, "a", rows=5))


def test_missing_ranks_are_named_once(tmp_path):
    save_parts(tmp_path / "parts", "a", [0, 3], 8)
    save(load(tmp_path / "parts"), tmp_path / "merged")
    for folder in ("parts", "merged"):
        trace = load(tmp_path / folder)
        assert trace.info.ranks == [0, 3]
        assert trace.info.notes == ["Missing ranks: 1, 2, 4-7. The trace holds 2 of 8."]
    assert spell_ranks([0, 2, 3, 4, 9]) == "0, 2-4, 9"
    assert spell_ranks(range(1, 128, 8)) == "1, 9 … 121"


def test_an_unfinished_save_neither_mixes_with_the_last_whole_one_nor_replaces_it(tmp_path):
    save_parts(tmp_path, "old", range(4))
    for file in tmp_path.iterdir():
        os.utime(file, (1, 1))
    save_parts(tmp_path, "new", [0, 1])
    with pytest.warns(UserWarning, match="only ranks 0, 1 of 4"):
        trace = load(tmp_path)
    note = trace.info.notes.pop()
    assert_same(trace, sample(range(4), 4, "old"))

    unfinished = load(tmp_path / note.split()[-1].rstrip("."))
    assert (unfinished.info.run_id, unfinished.info.ranks) == ("new", [0, 1])


def test_a_script_in_which_only_rank_0_saves_keeps_its_latest_run(tmp_path):
    save_parts(tmp_path, "old", [0])
    save_parts(tmp_path, "new", [0])
    assert load(tmp_path).info.run_id == "new"
    assert len(list(tmp_path.iterdir())) == 1


def test_only_our_own_files_are_removed(tmp_path):
    theirs = {tmp_path / name for name in ("trace.zip", "trace-notes.zip", "manifest.json", ".trace-x.draft")}
    running, abandoned = (tmp_path / f".trace-{digit * 16}.draft" for digit in "01")
    for file in {*theirs, running, abandoned}:
        file.write_text("keep")
    for file in {*theirs, abandoned}:
        os.utime(file, (1, 1))
    save(sample(run="old"), tmp_path)
    save(sample(run="new"), tmp_path)
    assert len(set(tmp_path.iterdir()) - theirs - {running}) == 1
    assert all(file.read_text() == "keep" for file in {*theirs, running})


def test_a_full_disk_leaves_the_last_trace_and_no_draft(tmp_path, monkeypatch):
    def fill_up(trace, stream):
        stream.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    save(sample(run="old"), tmp_path)
    before = list(tmp_path.iterdir())
    monkeypatch.setattr(archive, "write", fill_up)
    with pytest.raises(TraceError, match="No space left"):
        save(sample(run="new"), tmp_path)
    assert list(tmp_path.iterdir()) == before
    assert_same(load(tmp_path), sample(run="old"))


def save_until_killed(folder, fatal_call):
    """Dies just before its `fatal_call`th step on the file system."""
    calls = iter(range(100))

    def mortal(function):
        def call(*args, **kwargs):
            if next(calls) == fatal_call:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    os.fsync, os.replace, os.unlink = map(mortal, (os.fsync, os.replace, os.unlink))
    time.sleep(0.02)  # file times are coarse
    save_parts(folder, "new", range(2), 2)


@pytest.mark.filterwarnings("ignore:This is the last whole trace")
@pytest.mark.exhaustive
def test_a_kill_at_any_moment_leaves_one_whole_trace(tmp_path):
    context = get_context("fork")
    seen = []
    for fatal_call in range(100):
        folder = tmp_path / str(fatal_call)
        save_parts(folder, "old", range(2), 2)
        process = context.Process(target=save_until_killed, args=(folder, fatal_call))
        process.start()
        process.join()
        trace = load(folder)
        trace.info.notes.clear()
        seen.append(trace.info.run_id)
        assert_same(trace, sample(range(2), 2, seen[-1]))
        if process.exitcode != -signal.SIGKILL:
            break
    assert process.exitcode == 0
    assert seen == sorted(seen, reverse=True)
    assert min(seen.count("old"), seen.count("new")) >= 3


def test_saving_where_a_file_stands_names_the_cause(tmp_path):
    (tmp_path / "file").write_text("keep")
    with pytest.raises(TraceError, match=r"not saved in .*file: File exists"):
        save(sample(), tmp_path / "file")
