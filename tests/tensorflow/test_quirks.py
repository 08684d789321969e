"""The quirks that no test of a feature would miss."""

import keras
import pytest
import tensorflow as tf

import gradpipe.tensorflow as gk
from gradpipe.keras_base.quirks import call_counter
from gradpipe.tensorflow import quirks, v1


def test_the_call_counter_counts_calls_and_not_updates():
    weight = keras.Variable([1.0])
    optimizer = keras.optimizers.SGD(gradient_accumulation_steps=2)
    for _ in range(3):
        optimizer.apply([tf.ones(1)], [weight])
    assert (int(call_counter(optimizer)), int(optimizer.iterations)) == (3, 1)


def test_the_legacy_h5_format_is_refused_by_name(tmp_path):
    model = keras.Sequential([keras.Input((), dtype="int64"), gk.DynamicEmbedding(2)])
    with pytest.raises(Exception, match=r"legacy \.h5 format cannot hold"):
        model.save(tmp_path / "model.h5")


def test_a_layer_can_tell_that_keras_is_exporting(tmp_path):
    answers = []

    class Asking(keras.Layer):
        def call(self, x):
            answers.append(quirks.keras_is_exporting())
            return x

    model = keras.Sequential([keras.Input((1,)), Asking()])
    model.predict(tf.ones((1, 1)), verbose=0)
    assert not any(answers)
    model.export(tmp_path, verbose=False)
    assert answers[-1]


def test_an_object_checkpoint_passes_over_a_tables_slots(tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        layer = gk.DynamicEmbedding(2)
        optimizer = v1.DynamicEmbeddingOptimizer(tf.compat.v1.train.AdamOptimizer())
        train = optimizer.minimize(tf.reduce_sum(layer(tf.constant([7], tf.int64))))
        session.run(tf.compat.v1.global_variables_initializer())
        session.run(train)
        checkpoint = tf.compat.v1.train.Checkpoint(layer=layer, optimizer=optimizer)
        path = checkpoint.save(str(tmp_path / "run"))
    assert any("table_state" in name for name, _ in tf.train.list_variables(path))
