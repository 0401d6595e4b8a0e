import gzip
import json
import os
import pickle
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.profiler.events import event, training_step, write
from tests.storage.capped import assert_refused_under_a_memory_cap
from zmoe_lab.tables import TraceError, limits
from zmoe_lab.tracing.profiler import from_events, read_profiles, stream

WHOLE = json.dumps(
    {"schemaVersion": 1, "traceEvents": training_step(), "ok": [True, None, 1e-3, "é\\"]}
).encode()
PACKED = gzip.compress(WHOLE)
quick = settings(max_examples=30)

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", "is empty"),
        (b" \n", "is empty"),
        (gzip.compress(b""), "is empty"),
        (WHOLE[:900], "is truncated: its JSON"),
        (PACKED[:-20], "is truncated: its gzip"),
        (PACKED[:-8] + bytes(8), "damaged gzip"),
        (WHOLE.replace(b'"gemm"', b"\ngemm"), "damaged.*line 2"),
        (WHOLE + WHOLE, "more text after the end"),
        (pickle.dumps({"weights": 1}), "not a PyTorch profiler trace: it is not JSON"),
        (b'{"train_batch_size": 8}', 'no "traceEvents"'),
        (b"[1, 2, 3]", "other than trace events"),
        (b'{"traceEvents": []}', "empty of operators"),
        (json.dumps([event("v8", "a browser's trace", 0, 1)]).encode(), "empty of operators"),
        (b'{"a": ' + b"[" * 70 + b"]" * 70 + b"}", "limit of 64 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_message_names_the_file_and_the_cause(tmp_path, contents, words):
    (tmp_path / "run.json").write_bytes(contents)
    for path in (tmp_path / "run.json", tmp_path):
        with pytest.raises(TraceError, match=f"run.json .*{words}"):
            read_profiles(path)


def test_no_profile_there(tmp_path):
    with pytest.raises(TraceError, match="It is empty"):
        read_profiles(tmp_path)
    with pytest.raises(TraceError, match="does not exist"):
        read_profiles(tmp_path / "absent")


def test_a_link_out_of_the_folder_is_not_read(tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "a.json").symlink_to(write(tmp_path / "mine.json", training_step()))
    with pytest.raises(TraceError, match="leads out of its folder"):
        read_profiles(tmp_path / "theirs")


def test_malformed_events_are_counted_and_the_rest_is_kept():
    trace = from_events(
        [*training_step(), event("kernel", "k", float("nan"), 1), event("kernel", "k", 0, None), 7]
    )
    assert len(trace.kernels) == 1
    assert trace.info.notes[-1].endswith("a time or a duration: 3.")


def test_input_past_the_limits_is_refused_under_a_memory_cap(tmp_path):
    files = {
        "bomb.gz": (gzip.compress(b" " * 2**24) * 600, "200 times its size"),
        "string.json": (b'{"a": "' + b"x" * 2**26, "limit of 16 MiB"),
        "space.json": (b"[" + b" " * 2**26, "limit of 16 MiB"),
        "deep.json": (b"[" * 10**6, "limit of 64 levels"),
        "large.json": (b"[", "limit of 4,096 MiB"),
    }
    for name, (contents, _) in files.items():
        (tmp_path / name).write_bytes(contents)
    os.truncate(tmp_path / "large.json", limits.MAX_FILE_BYTES + 1)  # sparse
    expected = {tmp_path / name: words for name, (_, words) in files.items()}
    expected[write(tmp_path / "ranks.json", training_step(), rank=0, world_size=10**30)] = "131,072 ranks"
    assert_refused_under_a_memory_cap("zmoe_lab.tracing.profiler:read_profiles", expected)


def test_the_unpacked_size_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", len(WHOLE) - 1)
    (tmp_path / "a.gz").write_bytes(PACKED)
    with pytest.raises(TraceError, match="unpacks to more than the limit"):
        read_profiles(tmp_path)


def test_a_cut_anywhere_is_called_truncated(tmp_path):
    for length in [*range(1, 300), *range(len(WHOLE) - 60, len(WHOLE))]:
        (tmp_path / "a.json").write_bytes(WHOLE[:length])
        with pytest.raises(TraceError, match="is truncated"):
            read_profiles(tmp_path / "a.json")


@quick
@given(st.lists(values, max_size=6), values, st.integers(1, 40), st.sampled_from([None, 2]))
def test_the_parser_agrees_with_json_wherever_chunks_end(events, info, chunk, indent):
    text = json.dumps({"other": info, "traceEvents": events, "distributedInfo": info}, indent=indent)
    header = {}
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(stream, "_CHUNK", chunk):
        (file := Path(folder, "a.json")).write_text(text)
        parsed = list(stream.read_events(file, header))
    assert json.dumps([parsed, header]) == json.dumps([events, {"distributedInfo": info}])


KEYS = ["name", "cat", "ts", "dur", "tid", "args", "correlation", "stream", "bytes", "Input Dims",
        "Input type", "Collective name", "dtype", "In msg nelems", "Process Group Ranks",
        "Group size"]  # fmt: skip


@quick
@given(st.dictionaries(st.sampled_from(KEYS), values, min_size=1, max_size=3), values)
def test_any_value_in_any_field_leaves_the_rest_readable(changes, config):
    odd = [{**one, "args": one["args"] | changes, **changes} for one in training_step(at=5000)]
    trace = from_events(training_step() + odd, {"pg_config": config})
    assert 186.5 in trace.syncs.duration_us.tolist()
