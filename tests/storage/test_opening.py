"""Files that are damaged, foreign, from the future or made to do harm."""

import io
import json
import os
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.storage.capped import assert_refused_under_a_memory_cap
from tests.storage.samples import assert_same, sample
from zmoe_lab.tables import TraceError, archive, limits
from zmoe_lab.tables.data import RunInfo, TraceData
from zmoe_lab.tables.storage import load, save

NAME = f"trace-{'0' * 16}.zip"
quick = settings(max_examples=30)


def parquet(columns, **options):
    stream = io.BytesIO()
    pq.write_table(pa.table(columns), stream, **{"compression": "none", "store_schema": False, **options})
    return stream.getvalue()


def craft(folder, syncs=None, text=None, **manifest):
    base = {"format": archive.FORMAT, "version": 1, "tables": ["syncs"] if syncs else [], "info": {}}
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / NAME, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("manifest.json", text or json.dumps(base | manifest))
        file.writestr("syncs.parquet", syncs or b"")
    return folder


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ({"version": 2, "info": "anything"}, "format 2.*Upgrade"),
        ({"format": "other"}, "not a zmoe_lab trace"),
        ({"text": "[]"}, "not a zmoe_lab trace"),
        ({"info": {"ranks": "all"}}, "damaged"),
        ({"info": {"ranks": [4], "world_size": 4}}, r"ranks \[4\] of a world of 4"),
        ({"tables": ["norms"]}, "damaged.*norms.parquet"),
        ({"syncs": parquet({"rank": ["zero"]})}, "rank of table syncs is not int64"),
        ({"syncs": parquet({"rank": [0]}, compression="zstd")}, "compressed twice"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, contents, words):
    with pytest.raises(TraceError, match=f"{NAME}.*{words}"):
        load(craft(tmp_path, **contents))


def test_tables_columns_and_fields_may_come_and_go_within_a_version(tmp_path):
    syncs = parquet({"rank": [3], "later": [1.5]})
    trace = load(craft(tmp_path, syncs, tables=["syncs", "../later"], info={"stage": 3, "later": 1}))
    assert trace.info == RunInfo(stage=3)
    assert trace.syncs[["rank", "step", "site"]].values.tolist() == [[3, -1, ""]]


def test_a_damaged_empty_or_misnamed_part_is_named(tmp_path):
    for rank in range(2):
        save(sample([rank], 2), tmp_path)
    first, second = sorted(tmp_path.iterdir())
    for contents, words in [
        (second.read_bytes()[:-100], "damaged or truncated"),
        (b"", "empty"),
        (first.read_bytes(), "does not hold rank 1"),
    ]:
        second.write_bytes(contents)
        with pytest.raises(TraceError, match=f"{second.name} .*{words}"):
            load(tmp_path)


def test_another_zip_file_is_called_foreign(tmp_path):
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as file:
        file.writestr("cat.jpg", "")
    with pytest.raises(TraceError, match=r"photos\.zip is not a zmoe_lab trace"):
        load(tmp_path / "photos.zip")


def test_no_trace_there(tmp_path):
    with pytest.raises(TraceError, match="holds no saved trace"):
        load(tmp_path)
    with pytest.raises(TraceError, match="does not exist"):
        load(tmp_path / "absent")


def test_a_link_out_of_the_folder_is_neither_read_nor_followed_by_a_save(tmp_path):
    outside = craft(tmp_path / "outside") / NAME
    before = outside.read_bytes()
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / NAME).symlink_to(outside)
    with pytest.raises(TraceError, match="leads out of its folder"):
        load(tmp_path / "theirs")
    save(sample(), tmp_path / "theirs")
    assert outside.read_bytes() == before


def test_a_pipe_does_not_block_the_reader(tmp_path):
    os.mkfifo(tmp_path / NAME)
    with pytest.raises(TraceError, match="not a regular file"):
        load(tmp_path)


def test_the_parts_share_one_allowance(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 200_000)
    save(sample([0], 16), tmp_path)
    assert load(tmp_path).info.ranks == [0]
    for rank in range(1, 16):
        save(sample([rank], 16), tmp_path)
    with pytest.raises(TraceError, match="unpacks to more than the limit"):
        load(tmp_path)


def test_input_past_the_limits_is_refused_under_a_memory_cap(tmp_path):
    many_rows = parquet({"by_engine": pa.repeat(False, 60_000_000)})
    long_text = parquet({"site": pa.DictionaryArray.from_arrays(np.zeros(20_000, "int32"), ["x" * 500_000])})
    large = craft(tmp_path / "large")
    os.truncate(large / NAME, limits.MAX_FILE_BYTES + 1)  # sparse
    assert_refused_under_a_memory_cap(
        "zmoe_lab.tables.storage:load",
        {
            large: "more than the limit of 4,096 MiB",
            craft(tmp_path / "rows", many_rows): "unpacks to more than the limit",
            craft(tmp_path / "text", long_text): "unpacks to more than the limit",
            craft(tmp_path / "manifest", text=" " * 2**25): "limit of 16 MiB",
            craft(tmp_path / "deep", text="[" * 10**6): "limit of 64 levels",
            craft(tmp_path / "ranks", info={"ranks": [0], "world_size": 10**12}): "limit of 131,072 ranks",
        },
    )


@quick
@given(
    st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), st.floats(), st.text(), st.booleans())), st.text()
)
def test_any_values_come_back_exactly(rows, note):
    syncs = pd.DataFrame(rows, columns=["step", "duration_us", "site", "by_engine"])
    trace = TraceData(RunInfo(notes=[note]), {"syncs": syncs})
    with tempfile.TemporaryDirectory() as folder:
        save(trace, folder)
        assert_same(load(folder), trace)


@quick
@given(st.integers(0, 10**6), st.integers(1, 255), st.booleans())
def test_a_changed_or_cut_file_is_refused_or_gives_the_same_trace(position, flip, cut):
    trace = TraceData(RunInfo(stage=1), {"syncs": sample().syncs})
    with tempfile.TemporaryDirectory() as folder:
        save(trace, folder)
        (file,) = Path(folder).iterdir()
        data = bytearray(file.read_bytes())
        data[position % len(data)] ^= flip
        file.write_bytes(data[: position % len(data)] if cut else data)
        try:
            opened = load(folder)
        except TraceError as error:
            opened = str(error)
        if isinstance(opened, str):
            assert file.name in opened
        else:  # such as a member's date
            assert not cut
            assert_same(opened, trace)
