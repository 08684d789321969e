"""Sequences: their type follows the field, and `max_len` keeps the last ids."""

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import torch
from rig import same

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt

FRONTS = pytest.mark.parametrize("front", [gt, gk], ids=["torch", "keras"])


def history(front, **options):
    """Each id's row is its value, and a default row is 100."""
    field = gp.Field(1, max_len=3, kind="int64", padding_id=0, **options)
    features = front.DynamicFeatures({"seen": field}, output="dict")
    features.tables["seen"].upsert(range(1, 10), np.arange(1.0, 10)[:, None])
    if options.get("default_row") and front is gt:
        torch.nn.init.constant_(features.seen.default_row, 100)
    elif options.get("default_row"):
        features.field_layers[0].default_row.assign([100.0])
    return features.eval() if front is gt else features


def last_three(ids):
    ids = list(ids or [])
    while ids and ids[-1] == 0:
        ids.pop()
    return [id or 0 for id in [*ids[-3:], 0, 0, 0][:3]]


def check(layer, frame, expected):
    with torch.no_grad():
        same(np.asarray(layer(frame)["seen"])[..., 0], expected)
    same(np.asarray(layer.masks(frame)["seen"]), np.array(expected) != 0)


@FRONTS
@pytest.mark.parametrize("default_row", [False, True])
def test_the_last_ids_come_first_and_zeros_follow(front, default_row):
    rng = np.random.default_rng(0)
    lists = [rng.choice([0, None, *range(1, 10)], rng.integers(7)).tolist() for _ in range(60)]
    matrix = rng.integers(3, size=(40, 5))
    live = history(front, default_row=default_row)
    for layer in (live, front.to_static(live)):
        for given in (lists, [*lists, None], lists[:1], [None], [[]], [[1, 2], [3, 4]]):
            check(layer, {"seen": given}, list(map(last_three, given)))
        check(layer, {"seen": pa.array(lists)}, list(map(last_three, lists)))
        for width in (5, 2):
            tensor = (torch.tensor if front is gt else tf.constant)(matrix[:, :width])
            check(layer, {"seen": tensor}, list(map(last_three, matrix[:, :width].tolist())))
    if front is gk:
        ragged = tf.ragged.constant([[id or 0 for id in ids] for ids in lists], tf.int64)
        missing = tf.ragged.constant([[id is None for id in ids] for ids in lists], tf.bool)
        check(live, {"seen": ragged, "seen.missing": missing}, list(map(last_three, lists)))


@FRONTS
def test_text_is_split_first(front):
    check(
        history(front, separator=" "),
        {"seen": ["1 2 3 4", "", "5"]},
        [[2, 3, 4], [0] * 3, [5, 0, 0]],
    )
    with pytest.raises(ValueError, match="separator="):
        history(front)({"seen": ["1 2"]})
    with pytest.raises(ValueError, match="output='dict'"):
        front.DynamicFeatures({"seen": gp.Field(1, max_len=3)})


def test_ids_that_are_cut_off_get_no_row():
    features = gt.DynamicFeatures({"seen": gp.Field(1, max_len=2)}, output="dict")
    optimizer = gt.Optimizer(torch.optim.SGD(features.parameters()), model=features)
    features({"seen": [["a", "b", "c"], ["d"]]})["seen"].sum().backward()
    optimizer.step()
    assert features.tables["seen"].keys().tolist() == ["b", "c", "d"]


def test_an_exported_program_cuts_sequences():
    example = {"seen": torch.tensor([[1, 2, 3, 4, 0], [5, 0, 0, 0, 0]])}
    program = torch.export.export(gt.to_static(history(gt)), (example,), strict=False)
    assert program.module()(example)["seen"][..., 0].tolist() == [[2, 3, 4], [5, 0, 0]]


def test_a_functional_model_takes_the_masks_and_is_saved(tmp_path):
    features = history(gk, mask_padding=True)
    frame = {"seen": [[1, 2, 3, 4], [5], None]}
    inputs = features.inputs(frame)
    means = keras.layers.GlobalAveragePooling1D()(features(inputs)["seen"])
    model = keras.Model(inputs, [means, features.masks(inputs)["seen"]])
    model.save(tmp_path / "model.keras")
    for each in (model, keras.saving.load_model(tmp_path / "model.keras"), gk.to_static(model)):
        means, masks = each.predict(features.tensors(frame), verbose=0)
        assert means[:2, 0].tolist() == [3, 5]
        assert masks.sum(1).tolist() == [3, 1, 0]


@FRONTS
def test_another_max_len_does_not_load(front, tmp_path):
    front.Checkpoints(tmp_path, history(front)).save(1)
    field = gp.Field(1, max_len=4, padding_id=0)
    with pytest.raises(ValueError, match="max_len=3"):
        front.Checkpoints(tmp_path, front.DynamicFeatures({"seen": field}, output="dict")).restore()


@FRONTS
def test_lists_are_jagged_however_long_they_are(front):
    features = front.DynamicFeatures({"seen": 1}, output="dict")
    for lists in ([[1, 2, 3]], [[1], [2]], [[1], []]):
        rows = features({"seen": lists})["seen"]
        assert rows.is_nested if front is gt else isinstance(rows, tf.RaggedTensor)


def test_sequences_of_equal_lengths_can_be_joined_and_train():
    features = gt.DynamicFeatures({"items": 1, "kinds": 1}, output="dict", initializer=0.0)
    optimizer = gt.Optimizer(torch.optim.SGD(features.parameters(), 1.0), model=features)
    items, kinds = features({"items": [[1, 2, 3], [4]], "kinds": [[7, 7, 8], [9]]}).values()
    torch.cat([items, kinds], -1).to_padded_tensor(0.0).sum().backward()
    optimizer.step()
    same(features.tables["kinds"].lookup([7, 8, 9]), [[-2], [-1], [-1]])
