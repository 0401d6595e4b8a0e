"""Traces that earlier releases wrote must open for ever."""

import io
import zipfile

import pandas as pd
import pytest

import zmoe_lab as zl
from tests.storage.make_stored_trace import folder_of, train
from zmoe_lab.tables import archive


def assert_is_the_small_run(trace):
    info = trace.info
    assert (info.ranks, info.stage, info.ep_size, info.accumulation_steps, info.notes) == (
        [0, 1],
        2,
        2,
        2,
        [],
    )
    for name in ("buckets", "collectives", "norms", "syncs", "transfers", "routing", "memory"):
        assert set(trace.tables[name]["rank"]) == {0, 1}, name
    assert set(trace.scaling.kind) == {"dense", "expert"}
    assert trace.scaling.measured.tolist() == pytest.approx([1 / 4] * 14, rel=1e-4)
    assert not [found for found in zl.diagnose(trace).findings if found.severity == "error"]


@pytest.mark.parametrize("version", range(1, archive.VERSION + 1))
def test_the_stored_trace_of_each_version_opens_whole(version):
    trace = zl.load_trace(folder_of(version))
    assert_is_the_small_run(trace)
    for rank, file in enumerate(sorted(folder_of(version).iterdir())):
        with zipfile.ZipFile(file) as part:
            for member in set(part.namelist()) - {archive.MANIFEST}:
                stored = pd.read_parquet(io.BytesIO(part.read(member)))
                opened = trace.tables[member.removesuffix(".parquet")]
                if "rank" in stored:
                    # What needs all ranks is filled in on opening, so only what was recorded must be equal.
                    recorded = stored.dropna(axis="columns", how="all")
                    own = opened[opened["rank"] == rank].reset_index(drop=True)
                    pd.testing.assert_frame_equal(own[list(recorded)], recorded, check_exact=True, obj=member)


def test_ranks_that_each_save_give_the_trace_that_launch_merges(ranks, tmp_path):
    merged = ranks(2).run(train, tmp_path).trace
    opened = zl.load_trace(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    assert_is_the_small_run(opened)
    for name in ("scaling", "norms"):
        pd.testing.assert_frame_equal(opened.tables[name], merged.tables[name], obj=name)
