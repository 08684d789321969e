"""What Keras does to ids between the data and the layer, and between a request and an export."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from rig import same

import gradpipe as gp
import gradpipe.tensorflow as gk


def compiled(inputs, outputs):
    model = keras.Model(inputs, outputs)
    model.compile(gk.Optimizer(keras.optimizers.SGD()), "mse")
    return model


def ids_after_fit(ids, dtype, change=lambda ids: ids):
    inputs, layer = keras.Input((), dtype=dtype), gk.DynamicEmbedding(1)
    compiled(inputs, layer(change(inputs))).fit(np.array(ids), np.ones(len(ids)), verbose=0)
    return layer.table.keys().tolist()


@pytest.mark.parametrize(
    ("ids", "dtype"),
    [([1e9, 1e9 + 1], "int64"), ([7.5], "int64"), ([np.nan], "int64"), ([2**32 + 5], "int32")],
)
def test_a_cast_that_may_change_ids_is_refused(ids, dtype):
    with pytest.raises(tf.errors.InvalidArgumentError, match="may have changed some"):
        ids_after_fit(ids, dtype)


def test_a_cast_that_changes_nothing_passes_and_so_does_the_users_own():
    assert ids_after_fit([-3.0, 2.0**24 - 1], "int64") == [-3, 2**24 - 1]
    assert ids_after_fit([-3, 2**31 - 1], "int32") == [-3, 2**31 - 1]
    assert ids_after_fit([[2**64 - 1]], "int64") == [2**64 - 1]
    assert ids_after_fit([7.5], "float32", lambda x: keras.ops.cast(x, "int64")) == [7]


def test_a_later_chunk_may_be_blank_or_unsigned():
    features = gk.DynamicFeatures({"user": 1, "coupon": 1, "seen": 1}, output="dict")
    first = {"user": [5], "coupon": ["x"], "seen": [[1, 2]]}
    inputs = features.inputs(first)
    rows = features(inputs)
    model = compiled(inputs, rows["user"] + rows["coupon"])
    for frame in (
        {"user": [None], "coupon": [None], "seen": [None]},
        first,
        {"user": [2**63 + 5], "coupon": [np.nan], "seen": [None]},
    ):
        model.train_on_batch(features.tensors(frame), np.ones(1))
    assert features.tables["user"].keys().tolist() == [5, 2**63 + 5]
    with pytest.raises(TypeError, match=r"user: .*kind="):
        features.tensors({**first, "user": ["A17"]})


def test_an_exported_model_takes_a_request_without_masks(tmp_path):
    fields = {"a.b": gp.Field(1, kind="string"), "seen": gp.Field(1, combiner="sum")}
    features = gk.DynamicFeatures(fields)
    features.tables["a.b"].upsert(["ann"], [[1.0]])
    features.tables["seen"].upsert([7, 8], [[7.0], [8.0]])
    inputs = features.inputs({"a.b": [None], "seen": [[7]]})
    gk.to_static(keras.Model(inputs, features(inputs))).export(tmp_path, verbose=False)
    served = tf.saved_model.load(tmp_path)
    request = {"a_dot_b": tf.constant(["ann"]), "seen": tf.constant([[7, 8]], tf.int64)}
    same(served.serve_without_masks(request), [[1, 15]])
    masks = {"a_dot_b.missing": [False], "seen.missing": [[False, True]]}
    same(served.serve(request | {name: tf.constant(x) for name, x in masks.items()}), [[1, 7]])
    assert {"serve", "serving_default", "serve_without_masks"} == set(served.signatures)
