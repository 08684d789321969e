"""Columns that are alike are read in one pass, and give what each gives by itself."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from rig import same

import gradpipe.torch as gt

WORDS = ["a", "é", "", "a longer word than most", "nul\0inside"]
FRAME = {
    "x": ["a", None, "unknown", "", "é", "a", None, "nul\0inside", "a", "é"],
    "y": [None, "é", "a longer word than most", "a", "a", "", "?", "é", None, "a"],
    "z": ["é"] * 10,
}
LARGE = pa.schema([("x", pa.large_string()), ("y", pa.string()), ("z", pa.binary())])
FORMS = {
    "lists": lambda: FRAME,
    "records": lambda: pa.table(FRAME).to_pylist(),
    "table": lambda: pa.table(FRAME),
    "mixed offsets": lambda: pa.table(FRAME).cast(LARGE).to_batches()[0],
    "slice": lambda: pa.table({n: ["?"] * 11 + c + [None] for n, c in FRAME.items()})[11:-1],
    "chunks": lambda: pa.concat_tables([pa.table(FRAME)[:3], pa.table(FRAME)[3:]]),
}


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_text_columns(form, static):
    layer = gt.DynamicFeatures(dict.fromkeys(FRAME, 1), default_row=True).eval()
    expected = []
    for number, (name, table) in enumerate(layer.tables.items()):
        rows = {word: 10.0 * number + place for place, word in enumerate(WORDS)}
        table.upsert(WORDS, np.c_[list(rows.values())])
        torch.nn.init.constant_(layer.get_submodule(name).default_row, -number)
        expected.append([rows.get(word, -number) for word in FRAME[name]])
    served = gt.to_static(layer) if static else layer
    same(served(FORMS[form]()).detach(), np.transpose(expected))


def test_damaged_offsets_are_refused_by_their_columns_name():
    offsets = pa.py_buffer(np.int32([0, 3, 1, 3]).tobytes())
    damaged = pa.Array.from_buffers(pa.string(), 3, [None, offsets, pa.py_buffer(b"abc")])
    with pytest.raises(ValueError, match=r"y.*damaged"):
        gt.DynamicFeatures({"x": 1, "y": 1})(pa.table({"x": ["a"] * 3, "y": damaged}))
