"""A UUID is one id as an object, as bytes and as text."""

import io
import uuid

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import torch
from rig import make, same, zeros_table

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt
from gradpipe._command import main

IDS = sorted(uuid.UUID(bytes=np.random.default_rng(seed).bytes(16)) for seed in range(3))
ROWS = [[1.0], [2.0], [3.0]]
AS_BYTES = [id.bytes for id in IDS]
AS_ARROW = pa.chunked_array([pa.array(part, pa.uuid()) for part in (AS_BYTES[:1], AS_BYTES[1:])])
AS_TEXT = [str(IDS[0]), str(IDS[1]).upper(), IDS[2].hex]
FORMS = [IDS, AS_ARROW, AS_TEXT, AS_BYTES]


def layers_on(table):
    live = gt.DynamicEmbedding(1, table=table).eval(), gk.DynamicEmbedding(1, table=table)
    reloaded = gt.to_static(gt.DynamicEmbedding(1, kind=table.options.kind))
    reloaded.load_state_dict(gt.to_static(live[0]).state_dict())
    return [table.lookup, *live, gt.to_static(live[0]), gk.to_static(live[1]), reloaded]


def read(layer, ids):
    with torch.no_grad():
        return np.asarray(layer(ids))


@pytest.mark.parametrize(
    ("kind", "first"), [(None, IDS), (None, AS_ARROW), ("uuid", AS_TEXT), ("uuid", AS_BYTES)]
)
def test_every_form_finds_the_same_row(kind, first, tmp_path):
    saved = gp.Table(1, kind=kind)
    saved.upsert(first, ROWS)
    saved.save(tmp_path)
    table = gp.Table.load(tmp_path)
    assert table.keys().tolist() == IDS
    for layer in layers_on(table):
        for form in FORMS:
            same(read(layer, form), ROWS)
        same(read(layer, [IDS[1], None, uuid.UUID(int=5)]), [[2], [0], [0]])
        with pytest.raises(ValueError, match="'ann' is no UUID"):
            layer(["ann"])
    assert main(["export", str(tmp_path), str(tmp_path / "rows.npz")]) == 0
    assert np.load(tmp_path / "rows.npz")["ids"].tolist() == list(map(str, IDS))


def test_a_graph_reads_text_and_bytes():
    live = gk.DynamicEmbedding.from_pretrained(ROWS, IDS)
    for layer in (live, gk.to_static(live)):
        call = tf.function(lambda ids, layer=layer: layer(ids))
        same(call(tf.constant([*AS_TEXT, *AS_BYTES, ""])), [*ROWS, *ROWS, [0]])
        with pytest.raises(tf.errors.InvalidArgumentError, match="no UUID"):
            call(tf.constant([AS_TEXT[0].replace("-", "+")]))


@pytest.mark.parametrize("front", ["torch", "eager", "traced"])
def test_they_train_and_resume_in_a_window(front, tmp_path):
    def job():
        return make(front, [gp.Accumulate(2, "sum")], {"t": zeros_table(kind="uuid")})

    first, second = job(), job()
    first.step(t=(AS_TEXT, ROWS))
    first.checkpoints(tmp_path).save(1)
    second.checkpoints(tmp_path).restore()
    second.step(t=([id.hex for id in IDS], ROWS))
    same(second.rows("t", IDS), -2 * np.array(ROWS))


@pytest.mark.parametrize("front", [gt, gk])
def test_a_frames_uuids_fix_the_kind(front):
    features = front.DynamicFeatures({"user": 1})
    features({"user": IDS})
    features.tables["user"].upsert(AS_TEXT, ROWS)
    assert features.tables["user"].keys().tolist() == IDS


@pytest.mark.parametrize("kind", [None, "string"])
def test_a_table_that_was_saved_with_their_bytes_finds_them(kind, tmp_path):
    saved = gp.Table(1)
    saved.upsert(AS_BYTES, ROWS)
    saved.save(tmp_path)
    for layer in layers_on(gp.Table.load(tmp_path, kind=kind)):
        for form in (IDS, AS_ARROW, AS_BYTES):
            same(read(layer, form), ROWS)


@pytest.mark.parametrize("kind", [None, "string"])
def test_a_table_of_text_takes_them_only_if_it_is_declared(kind):
    table = gp.Table(1, kind=kind)
    table.upsert(list(map(str, IDS)), ROWS)
    for layer in layers_on(table):
        if kind is None:
            with pytest.raises(TypeError, match="kind="):
                layer(IDS)
        else:
            same(read(layer, [IDS[0], str(IDS[1]), IDS[2]]), ROWS)
            same(read(layer, AS_ARROW), ROWS)


def test_a_state_dict_keeps_the_kind():
    saved = io.BytesIO()
    torch.save(gt.DynamicEmbedding.from_pretrained(ROWS, IDS).state_dict(), saved)
    layer = gt.DynamicEmbedding(1)
    layer.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    assert layer.all_rows()[0].tolist() == gt.to_static(layer).all_rows()[0].tolist() == IDS
