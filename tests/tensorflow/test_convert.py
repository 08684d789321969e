"""Stock Keras models compute and train the same after `convert`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from rig import close, same

import gradpipe.tensorflow as gk

IDS = np.array([[1, 2, 0], [4, 0, 0], [3, 3, 9]])


class TwoTowers(keras.Model):
    """It scores all items, and learns which one comes next."""

    def __init__(self):
        super().__init__()
        self.users = layers.Embedding(20, 4)
        self.recent = keras.Sequential(
            [layers.Embedding(30, 4, mask_zero=True), layers.GlobalAveragePooling1D()]
        )
        self.hidden = layers.Dense(4, "tanh")
        self.items = layers.Embedding(30, 4)
        self.items.build()

    def call(self, ids):
        query = self.hidden(ops.concatenate([self.users(ids[:, 0]), self.recent(ids)], 1))
        matrix = self.items.all_rows()[1] if hasattr(self.items, "table") else self.items.embeddings
        return query @ ops.transpose(matrix)


class SummingAdamW(keras.optimizers.AdamW):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(tf.convert_to_tensor(gradient), variable, learning_rate)


@pytest.mark.slow
def test_a_two_tower_model_trains_to_the_stock_outputs(tmp_path):
    ids = np.random.default_rng(0).integers([1, 0, 0], [20, 30, 3], (160, 3))
    stock, model = TwoTowers(), TwoTowers()
    stock(ids), model(ids)
    stock.save_weights(tmp_path / "stock.weights.h5")
    gk.convert(model).load_weights(tmp_path / "stock.weights.h5")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    stock.compile(SummingAdamW(0.02, weight_decay=0.1), loss)
    model.compile(gk.Optimizer(keras.optimizers.AdamW(0.02, weight_decay=0.1)), loss)
    before = stock.predict(ids, verbose=0)
    for each in (stock, model):
        each.fit(ids, ids[:, 1], batch_size=8, epochs=2, shuffle=False, verbose=0)
    expected = stock.predict(ids, verbose=0)
    assert abs(expected - before).max() > 0.3
    close(model.predict(ids, verbose=0), expected, 0, 1e-3)
    close(gk.to_static(model)(ids), expected, 0, 1e-3)


def functional(dtype):
    ids = keras.Input((3,), dtype=dtype)
    shared = layers.Embedding(10, 4, mask_zero=True, name="shared")
    frozen = layers.Embedding(10, 4, trainable=False)
    rows = layers.GlobalAveragePooling1D()(shared(ids)) + shared(ids)[:, 2] + frozen(ids)[:, 0]
    return keras.Model(ids, layers.Dense(1)(rows))


def sequential(*first):
    rows = [layers.Embedding(10, 4, mask_zero=True), layers.GlobalAveragePooling1D()]
    return keras.Sequential([*first, *rows, layers.Dense(1)])


FORMS = {
    "functional": lambda: functional("int32"),
    "float inputs": lambda: functional("float32"),
    "sequential": lambda: sequential(keras.Input((3,), dtype="int64")),
    "no input": sequential,
    "nested": lambda: keras.Sequential([functional("int64")]),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_keras_model_converts(form, tmp_path):
    model = FORMS[form]()
    expected = model.predict(IDS, verbose=0)
    trained = len(model.trainable_weights)
    assert gk.convert(model) is model
    assert not any(isinstance(layer, layers.Embedding) for layer in model._flatten_layers())
    assert len(model.trainable_weights) == trained
    close(model.predict(IDS, verbose=0), expected)
    model.compile(gk.Optimizer(keras.optimizers.Adam(0.1)), "mse")
    model.fit(IDS, np.ones(3), verbose=0)
    after = model.predict(IDS, verbose=0)
    assert abs(after - expected).min() > 0.01
    model.save(tmp_path / "model.keras")
    close(keras.saving.load_model(tmp_path / "model.keras")(IDS), after)
    gk.to_static(model).export(tmp_path / "export", verbose=False)
    loaded = tf.saved_model.load(str(tmp_path / "export"))
    serve = loaded.serve
    close(serve(tf.cast(IDS, serve.concrete_functions[0].inputs[0].dtype)), after)


def test_float_ids_that_may_have_been_rounded_are_refused():
    layer = gk.convert(layers.Embedding(3, 1))
    same(layer(np.float32([2])), layer([2]))
    with pytest.raises(ValueError, match="rounded"):
        layer(np.float32([2**25]))


class Scaled(layers.Embedding):
    def call(self, ids):
        return 2 * super().call(ids)


@pytest.mark.parametrize(
    ("kind", "options", "remedy"),
    [
        (Scaled, {}, "DynamicEmbedding"),
        (layers.Embedding, {"embeddings_regularizer": "l2"}, "weight_decay"),
        (layers.Embedding, {"embeddings_constraint": "unit_norm"}, "max_norm"),
        (layers.Embedding, {"lora_rank": 1}, "plain model"),
        (layers.Embedding, {}, "all_rows"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_by_name(kind, options, remedy):
    model = layers.Layer()
    model.first = layers.Embedding(3, 2)
    model.odd = kind(3, 2, name="odd", **options)
    if remedy == "all_rows":
        model.odd.build()
        model.matrix = model.odd.embeddings
    with pytest.raises(ValueError, match=rf"'odd'.*{remedy}.*skip=\['odd'\]"):
        gk.convert(model)
    assert type(model.first) is layers.Embedding
    assert hasattr(gk.convert(model, skip=["odd"]).first, "table")


def test_errors_name_the_counterpart():
    model = gk.convert(functional("int32"))
    with pytest.raises(ValueError, match=r"shared/embeddings.*catch_up=False"):
        gk.Optimizer(keras.optimizers.RMSprop(), model=model).build(model.trainable_weights)
    with pytest.raises(Exception, match=r"all_rows\(\)"):
        ops.transpose(model.get_layer("shared").embeddings)
    for arguments, options, counterpart in [
        ((100, 4), {}, "vocabulary"),
        ((), {"input_dim": 9, "output_dim": 4}, "vocabulary"),
        ((4,), {"mask_zero": True}, "mask_padding"),
        ((4,), {"embeddings_initializer": "zeros"}, "Pass initializer"),
        ((4,), {"embeddings_regularizer": "l2"}, "weight_decay"),
    ]:
        with pytest.raises(TypeError, match=counterpart):
            gk.DynamicEmbedding(*arguments, **options)
