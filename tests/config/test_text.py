"""Reading a file: the forms that people save, broken JSON, and the limits."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zmoe_lab.engine.config import ConfigError, read_config, text

PLAIN = '{\n  "train_batch_size": 6,\n  "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8}\n}\n'
MESSY = """```json
// café, "quoted", {
{
  # a comment with a " in it
  "train_batch_size": 6, /* over
  lines */ "_comment": "http://a/b # ,}", "_comment": "again",
  "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8, /* gone */ },
}
```"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_comments_commas_and_encodings(tmp_path, encoding, newline):
    path = tmp_path / "config.json"
    path.write_bytes(MESSY.replace("\n", newline).encode(encoding))
    assert read_config(path).honoured == {
        "train_batch_size": 6,
        "zero_optimization.stage": 2,
        "zero_optimization.reduce_bucket_size": 500_000_000,
    }
    assert read_config(str(path)).resolve(2) == read_config(PLAIN).resolve(2)


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        ('{\n /* two\n lines */ "a": 1\n  "b": 2}', "line 4, column 3: .*comma missing"),
        ('{"train_batch_size": BATCH}', "line 1, column 22: .*BATCH is neither"),
        ('{"fp16": {"enabled": True}}', "column 22: .*true, false, null"),
        ("{'a': 1}", "column 2: .*double quotes"),
        ('{"a": 1 /* never closed }', "column 9"),
        ('{"a": "never closed}', "column 7: Unterminated string"),
        ('{"a": 1}}', "column 9: Extra data"),
        ('{"a": {,}}', "column 8"),
        ('{"a": {"b": 1},\n "c": {"b": 1, "\\u0062": 2}}', 'line 2, column 16: The key "b" appears twice'),
        ('{"fp16.enabled": true, "fp16": {"enabled": false}}', "appears twice"),
        ("[1]\n", "one JSON object"),
        ("// nothing\n", "is empty"),
    ],
)
def test_broken_json_says_where(broken, message):
    with pytest.raises(ConfigError, match=message):
        read_config(broken)


def test_what_is_not_a_config(tmp_path):
    with pytest.raises(ConfigError, match=r"missing\.json: No such file"):
        read_config(tmp_path / "missing.json")
    with pytest.raises(ConfigError, match="Cannot read"):
        read_config(tmp_path)
    with pytest.raises(ConfigError, match="not a NoneType"):
        read_config(None)
    loop = {}
    loop["fp16"] = loop
    with pytest.raises(ConfigError, match="holds itself"):
        read_config(loop)


OVERSIZED = {
    "levels deep": "[" * 500_000,
    "2000 keys": json.dumps({f"key{index}": 0 for index in range(50_000)}),
    "thousands of digits": '{"a": ' + "9" * 500_000 + "}",
    "Expecting value": "/* " * 300_000,
    "Unterminated": '"' + '\\"' * 400_000,
}


@pytest.mark.timeout(30)  # a reader that is quadratic in the size would need hours
@pytest.mark.parametrize("message", OVERSIZED)
def test_input_past_the_limits_is_refused(message):
    with pytest.raises(ConfigError, match=message) as caught:
        text.parse(OVERSIZED[message], "config.json")
    assert len(str(caught.value)) < 500


def test_a_huge_file_is_refused_without_being_loaded(tmp_path):
    with open(tmp_path / "weights.json", "wb") as file:
        file.truncate(1 << 30)
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match="over 1,048,576 bytes"):
            read_config(tmp_path / "weights.json")
        assert tracemalloc.get_traced_memory()[1] < 4 * text.MAX_BYTES
    finally:
        tracemalloc.stop()


AWKWARD = st.text('ab"\\/*#,:{}[] \n', max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | AWKWARD,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(AWKWARD, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(AWKWARD, JSON, max_size=4), st.sampled_from(["", ' // ", {', " /* } \n */", " # ]"]))
def test_comments_and_trailing_commas_never_change_the_content(content, comment):
    lines = json.dumps(content, indent=1).split("\n")
    for index in range(len(lines) - 1):
        lines[index] += ("," if lines[index + 1].strip()[0] in "]}" else "") + comment
    assert text.parse("\n".join(lines), "config.json") == content


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(0, len(MESSY)), st.integers(0, 5), AWKWARD)
def test_damaged_text_gives_a_dict_or_a_config_error(start, removed, inserted):
    try:
        result = text.parse(MESSY[:start] + inserted + MESSY[start + removed :], "config.json")
    except ConfigError as error:
        result = str(error)
    assert isinstance(result, dict) or result.startswith("config.json")
