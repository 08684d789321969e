"""An id without a row reads as its first value only where its table can learn."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from rig import close, contents, same

import gradpipe as gp
import gradpipe.tensorflow as gk
from gradpipe.tensorflow import v1

KNOWN, MIXED = np.array([1, 2]), np.array([1, 777])
REFUSED = (RuntimeError, tf.errors.InvalidArgumentError)
tf1 = tf.compat.v1


def layer_with_rows(**options):
    layer = gk.DynamicEmbedding(1, initializer=5.0, name="rows", **options)
    layer.table.upsert(KNOWN, [[1.0], [2.0]])
    return layer


def model_of(layer):
    return keras.Sequential([keras.Input((), dtype="int64"), layer])


def step(optimizer, weights, forward):
    with tf.GradientTape() as tape:
        rows = forward()
    optimizer.apply(tape.gradient(rows, weights), weights)
    return rows


def test_a_layer_and_a_model_of_it_give_one_value():
    layer = layer_with_rows()
    for function in (layer, model_of(layer), tf.function(layer)):
        same(function(tf.constant(MIXED)), [[1], [0]])
        same(function(tf.constant(MIXED), training=True), [[1], [5]])


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("how", ["trainable", "processor"])
def test_a_frozen_field_reads_zeros_in_training(how, traced):
    fields = gk.DynamicEmbeddingCollection(["a", "b"], 1, initializer=5.0, name="fields")
    fields.field_layers[0].trainable = how != "trainable"
    model = keras.Sequential([keras.Input((2,), dtype="int64"), fields])
    processors = [gp.Freeze("fields/a")] * (how == "processor")
    optimizer = gk.Optimizer(keras.optimizers.SGD(1.0), processors, model=model)

    def train():
        return step(
            optimizer, model.trainable_weights, lambda: model(tf.constant([[7, 7]]), training=True)
        )

    same((tf.function(train) if traced else train)(), [[[0], [5]]])
    same(model(np.array([[7, 7]])), [[[0], [4]]])


def test_a_frozen_layer_reads_zeros_in_training():
    same(layer_with_rows(trainable=False)(MIXED, training=True), [[1], [0]])


@pytest.mark.parametrize(
    "freeze", [lambda: gp.Freeze("rows"), lambda: v1.ScaleGradient(("rows.*", 0))]
)
def test_a_table_that_a_processor_freezes_in_graph_mode_reads_zeros(freeze):
    with tf.Graph().as_default(), tf1.Session() as session:
        rows, bias = layer_with_rows()(tf.constant(MIXED)), tf.Variable(0.0)
        sgd = v1.DynamicEmbeddingOptimizer(tf1.train.GradientDescentOptimizer(1.0))
        train = v1.apply_grad_processors(sgd, [freeze()]).minimize(tf.reduce_sum(rows + bias))
        session.run(tf1.global_variables_initializer())
        same(session.run([rows, train])[0], [[1], [0]])


def test_tfras_frozen_table_has_its_first_values_everywhere():
    table = v1.Variable(initializer=5.0, trainable=False)
    same([v1.embedding_lookup(table, [7]), table.lookup([7])], [[[5]]] * 2)


@pytest.mark.parametrize("eager", [False, True])
def test_fine_tuning_in_inference_mode_trains_rows_and_refuses_new_ids(eager):
    layer, ids = layer_with_rows(), keras.Input((), dtype="int64")
    head = keras.layers.Dense(1, kernel_initializer="ones", use_bias=False)
    model = keras.Model(ids, head(model_of(layer)(ids, training=False)))
    optimizer = gk.Optimizer(keras.optimizers.SGD(0.1), [gp.Accumulate(2)])
    model.compile(optimizer, "mse", run_eagerly=eager)
    model.train_on_batch(KNOWN, np.zeros(2))
    before = contents(layer.table), optimizer.saved_state.save()
    with pytest.raises(REFUSED, match=r"rows/embeddings was read in evaluation.*training=True"):
        model.train_on_batch(MIXED, np.ones(2))
    same(contents(layer.table), before[0])
    same(optimizer.saved_state.save(), before[1])
    model.train_on_batch(KNOWN, np.zeros(2))
    close(layer.table.lookup(layer.table.keys()), [[0.9], [1.8]])


FORWARDS = {
    "after a lookup in training": lambda layer: (
        layer(KNOWN, training=True) + layer(MIXED, training=False)
    ),
    "before one": lambda layer: layer(MIXED, training=False) + layer(KNOWN, training=True),
    "in a function": lambda layer: tf.function(lambda: layer(MIXED, training=False))(),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_the_refusal_survives_sums_and_functions(name):
    layer, optimizer = layer_with_rows(), gk.Optimizer(keras.optimizers.SGD(1.0))
    with pytest.raises(RuntimeError, match="was read in evaluation"):
        step(optimizer, layer.weights, lambda: FORWARDS[name](layer))
    same(layer.table.lookup(layer.table.keys()), [[1], [2]])


def test_graph_mode_refuses_it_too():
    with tf.Graph().as_default(), tf1.Session() as session:
        layer, bias = layer_with_rows(), tf.Variable(0.0)
        loss = tf.reduce_sum(layer(tf.constant(MIXED), training=False) + bias)
        train = v1.DynamicEmbeddingOptimizer(tf1.train.GradientDescentOptimizer(1.0)).minimize(loss)
        session.run(tf1.global_variables_initializer())
        with pytest.raises(REFUSED, match="was read in evaluation"):
            session.run(train)
        assert (session.run(bias), layer.table.lookup([1])) == (0, 1)


def test_a_gradient_that_is_not_applied_or_reaches_no_new_id_is_fine():
    layer, optimizer = layer_with_rows(), gk.Optimizer(keras.optimizers.SGD(1.0))
    with tf.GradientTape() as tape:
        rows = layer(MIXED, training=False)
    assert float(tf.reduce_sum(tape.gradient(rows, layer.weights[0]).values)) == 1
    step(optimizer, layer.weights, lambda: layer(MIXED, training=False)[:1])
    same(layer.table.lookup(layer.table.keys()), [[0], [2]])


def test_a_default_row_is_read_and_trained_at_an_ids_first_sighting():
    layer, optimizer = layer_with_rows(default_row=True), gk.Optimizer(keras.optimizers.SGD(1.0))
    same(step(optimizer, layer.weights, lambda: layer(MIXED, training=True)), [[1], [0]])
    same(layer(np.array([1, 777, 888])), [[0], [5], [-1]])
