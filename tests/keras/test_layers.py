"""The layers, on whichever back end Keras has."""

import field_reference as reference
import keras
import numpy as np
import pytest
from keras import ops
from rig import close, same

import gradpipe as gp
import gradpipe.keras as gk

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
plain = ops.convert_to_numpy


@pytest.fixture(autouse=True)
def once_for_each_back_end(keras_front):
    if keras_front == "eager":
        pytest.skip("fit and predict are traced")


def features_model():
    features = gk.DynamicFeatures(reference.fields())
    for layer in features.field_layers:
        if layer.default_row is not None:
            layer.default_row.assign(np.full(2, reference.DEFAULT))
    inputs = features.inputs(reference.FRAME)
    return features, keras.Model(inputs, features(inputs))


def test_every_kind_of_field_reads_as_in_plain_python(tmp_path):
    features, model = features_model()
    expected = reference.expected(features.tables)
    tensors = features.tensors(reference.FRAME)
    close(plain(features(reference.FRAME, training=False)), expected)
    close(model.predict(tensors, 3, verbose=0), expected)
    close(gk.to_static(model).predict(tensors, verbose=0), expected)
    close(plain(gk.to_static(features, row_dtype="int8")(reference.FRAME)), expected, atol=0.05)
    model.save(tmp_path / "model.keras")
    close(
        plain(keras.saving.load_model(tmp_path / "model.keras")(tensors, training=False)), expected
    )
    copies = model.get_weights()
    features.tables["item"].remove([5])
    model.set_weights(copies)
    close(plain(model(tensors, training=False)), expected)


def test_every_kind_of_field_gets_its_gradient():
    features, model = features_model()
    upstream = np.random.default_rng(0).normal(size=(4, features.dim)).astype("f4")
    gradients = reference.numerical_gradients(features.tables, upstream)
    before = {
        name: (table.keys(), table.lookup(table.keys())) for name, table in features.tables.items()
    }
    model.compile(gk.Optimizer(keras.optimizers.SGD(4.0)), lambda y, rows: ops.sum(y * rows, 1))
    model.fit(features.tensors(reference.FRAME), upstream, verbose=0)
    for name, (ids, rows) in before.items():
        close(features.tables[name].lookup(ids), rows - gradients[name], atol=2e-3)
    assert "new" in features.tables["user"] and 0 not in features.tables["item"]


def test_single_layers_and_collections():
    ids = np.array([[5, 2**40 + 5], [0, 5]])
    layer = gk.DynamicEmbedding.from_pretrained(
        [[1.0], [3.0]], ids[0], padding_id=0, mask_padding=True
    )
    bag = gk.DynamicEmbeddingBag(1, table=layer.table, padding_id=0)
    pair = gk.DynamicEmbeddingCollection(["a", "b"], 1, tables={"a": layer.table, "b": layer.table})
    inputs = layer.inputs(ids)
    model = keras.Model(inputs, [keras.layers.GlobalAveragePooling1D()(layer(inputs)), bag(inputs)])
    for means in model.predict(layer.tensors(ids), verbose=0):
        same(means, [[2], [1]])
    same(plain(bag([[5, 2**40 + 5], []], weights=[[3.0, 1.0], []])), [[1.5], [0]])
    same(plain(pair(ids))[..., 0], [[1, 3], [0, 1]])
    frame = {"a": ids[:, 0], "b": ids[:, 1]}
    inputs = pair.inputs(frame)
    same(
        keras.Model(inputs, pair(inputs)).predict(pair.tensors(frame), verbose=0)[..., 0],
        [[1, 3], [0, 1]],
    )
    assert layer.count_params() == 2


def test_sequences_have_masks():
    features = gk.DynamicFeatures({"seen": gp.Field(1, max_len=3, default_row=True)}, output="dict")
    features.tables["seen"].upsert(["a"], [[2.0]])
    features.field_layers[0].default_row.assign([7.0])
    frame = {"seen": [["a", "?"], [], ["?", "a", "a", "a"]]}
    inputs = features.inputs(frame)
    model = keras.Model(inputs, [features(inputs)["seen"], features.masks(inputs)["seen"]])
    rows, mask = model.predict(features.tensors(frame), verbose=0)
    same(rows[..., 0], [[2, 7, 0], [0, 0, 0], [2, 2, 2]])
    same(mask, rows[..., 0] > 0)


@pytest.mark.skipif(ON_TENSORFLOW, reason="TensorFlow keeps 64 bits")
def test_ids_that_keras_may_have_narrowed_are_refused():
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.features = gk.DynamicFeatures({"item": 1})

        def call(self, frame):
            return self.features(frame)

    with pytest.raises(TypeError, match=r"layer\.tensors"):
        gk.DynamicEmbedding(1)(keras.Input((), dtype="int64"))
    with pytest.raises((TypeError, RuntimeError), match=r"layer\.tensors"):
        Subclassed().predict({"item": np.array([5, 2**40 + 5])}, verbose=0)
    with pytest.raises(ValueError, match="not ids of one kind"):
        gk.DynamicEmbedding(1)(np.full((2, 9), 7, np.uint8))


def test_retrieval_outside_of_graphs():
    layer = gk.DynamicEmbedding.from_pretrained([[1.0], [2.0], [3.0]], [7, 2**40, 9], padding_id=9)
    ids, rows = map(plain, layer.all_rows())
    assert (ids.tolist(), rows.tolist()) == ([7, 2**40], [[1], [2]])
    assert plain(layer.top_k([[1.0]], 1)[1]).tolist() == [[2**40]]
    assert set(plain(layer.sample(50)).tolist()) == {7, 2**40}


class Tied(keras.Model):
    def __init__(self):
        super().__init__()
        self.items = keras.layers.Embedding(12, 3, mask_zero=True)
        self.mean = keras.layers.GlobalAveragePooling1D()

    def call(self, ids):
        hidden = self.mean(self.items(ids))
        matrix = self.items.all_rows()[1] if hasattr(self.items, "table") else self.items.embeddings
        return hidden @ ops.transpose(matrix)


def test_a_converted_model_takes_plain_ids_and_trains_as_before(tmp_path):
    ids = np.random.default_rng(0).integers([1, 0], 12, (16, 2))
    stock, model = Tied(), Tied()
    stock(ids), model(ids)
    stock.save_weights(tmp_path / "stock.weights.h5")
    gk.convert(model).load_weights(tmp_path / "stock.weights.h5")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    for each, wrap in ((stock, lambda inner: inner), (model, gk.Optimizer)):
        each.compile(wrap(keras.optimizers.SGD(1.0, momentum=0.5)), loss)
        each.fit(ids, ids[:, 0], batch_size=4, epochs=2, shuffle=False, verbose=0)
    close(model.predict(ids, verbose=0), stock.predict(ids, verbose=0), atol=1e-4)
    close(plain(gk.to_static(model)(ids)), stock.predict(ids, verbose=0), atol=1e-4)
