"""The profiler writes names into its JSON without escaping them."""

import json
from unittest import mock

import pytest

from tests.profiler.events import event, training_step
from zmoe_lab.tables import TraceError
from zmoe_lab.tracing.profiler import read_profiles, stream

NAMES = [
    r"C:\Users\me\x.py(3): f", "ends in \\", '{"a": "b"}(1): f', 'say "hi", "you": 1', 'x["k"]}', '"',
    'two "lines"\nof it', '{"name": "b", "c": "d"}',
]  # fmt: skip


def text_with(raw, indent, events=None):
    events = events or [
        *training_step(),
        event("python_function", "MARK", 1001, 1),
        *training_step(8, 3000.0),
    ]
    return json.dumps({"traceEvents": events, "traceName": "PATH"}, indent=indent).replace("MARK", raw)


def names_in(file):
    return [one["name"] for one in stream.read_events(file, {})]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("name", NAMES)
def test_a_bad_name_is_read_as_it_stands_and_changes_nothing_else(tmp_path, name, indent):
    (good := tmp_path / "good.json").write_text(text_with(json.dumps(name)[1:-1], indent))
    (bad := tmp_path / "bad.json").write_text(text_with(name, indent))
    assert list(stream.read_events(bad, {})) == list(stream.read_events(good, {}))
    assert any("read as they stand: 1." in note for note in read_profiles(bad).info.notes)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("raw", [r"C:\Users\me\x.py(3): f;C:\y.py", 'File "a.py"'])
def test_other_strings_may_be_bad_too(tmp_path, raw, indent):
    odd = event("cpu_op", 'a "valid"}, name', 1001, 1, **{"Call stack": "MARK", "more": 1})
    text = text_with(raw, indent, [odd, *training_step()]).replace("PATH", r"C:\Users\me\out.json")
    (file := tmp_path / "a.json").write_text(text)
    first, *_ = stream.read_events(file, {})
    assert first == odd | {"args": {"Call stack": raw, "more": 1}}


@pytest.mark.parametrize("chunk", [7, 1000, 2**20])
def test_many_bad_names_cost_one_repair_a_chunk_wherever_it_ends(tmp_path, chunk):
    events = [event("python_function", "MARK" if n % 2 else 'valid "}', n, 1) for n in range(3000)]
    (file := tmp_path / "a.json").write_text(text_with(NAMES[2], 2, events))
    with (
        mock.patch.object(stream, "_CHUNK", chunk),
        mock.patch.object(stream, "escape_names", wraps=stream.escape_names) as repairs,
    ):
        assert names_in(file) == ['valid "}', NAMES[2]] * 1500
    assert repairs.call_count < 20


def test_a_cut_file_with_a_bad_name_is_still_called_truncated(tmp_path):
    text = text_with(NAMES[2], 2)
    for length in range(len(text) - 300, len(text)):
        (tmp_path / "a.json").write_text(text[:length])
        with pytest.raises(TraceError, match="is truncated"):
            read_profiles(tmp_path / "a.json")
