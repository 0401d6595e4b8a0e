"""Properties of resharding and of the JSON form, with no ranks."""

import json
import math
from collections import Counter

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from zmoe_lab.engine.checkpoint import codec, manifest
from zmoe_lab.engine.checkpoint.reader import Reader
from zmoe_lab.engine.checkpoint.save import write_file

SHARDS = "shards-" + "0" * 16


def chunks(flat, pieces):
    length = -(-len(flat) // pieces)
    return [flat[piece * length :][:length] for piece in range(pieces)]


@given(st.lists(st.integers(0, 7), max_size=3), st.integers(1, 12), st.integers(1, 2), st.integers(1, 16))
def test_any_cut_can_be_read_from_any_other(tmp_path_factory, shape, writers, ep, readers):
    folder, flat = tmp_path_factory.mktemp("cut"), torch.arange(math.prod(shape))
    tensors = [{} for _ in range(writers * ep)]
    for piece, chunk in enumerate(chunks(flat, writers)):
        tensors[ep - 1 + piece * ep]["weights/w"] = chunk.clone()
    entry = {"shape": shape, "first": ep - 1, "stride": ep, "pieces": writers}
    content = {
        "shards": SHARDS,
        "files": [write_file(folder / manifest.file_name(SHARDS, r), t, None) for r, t in enumerate(tensors)],
        "parameters": {"w": entry | {"slots": ["weights"], "aliases": [], "group": 0}},
        "buffers": {},
    }
    (folder / manifest.NAME).write_text(manifest.to_text(content))

    reader, start = Reader(folder), 0
    for chunk in chunks(flat, readers):
        assert torch.equal(reader.elements("w", "weights", start, start + len(chunk)), chunk)
        start += len(chunk)


KEYS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("a{") | st.binary()
VALUES = st.recursive(
    KEYS | st.sets(KEYS, max_size=1) | st.lists(st.integers()).map(Counter),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


def round_trip(value):
    tensors = {}
    return codec.decode(json.loads(json.dumps(codec.encode(value, tensors), allow_nan=False)), tensors.get)


@given(VALUES)
def test_plain_values_come_back_with_their_types(value):
    assert repr(round_trip(value)) == repr(value)


def test_tensors_and_arrays_come_back():
    value = {"tensor": [torch.eye(2).bfloat16().T, np.arange(3, dtype=np.uint32)], "tuple": math.nan}
    assert repr(round_trip(value)) == repr(value)
