"""A Keras program for TFRA, which checks itself against NumPy: FOLDER. See record_tfra.py.

It runs with TF_USE_LEGACY_KERAS=1, as TFRA needs, and here also without.
"""

import json
import sys

import numpy as np
import tensorflow as tf
from numpy.testing import assert_allclose

from gradpipe.tensorflow import v1 as de

USERS, TAGS = np.array([5, 2**40, 5, 7]), np.array([["a", "b"], ["b", "b"], ["c", "a"], ["d", "a"]])
STARS, RATE = np.float32([1, -1, 2, 0]), 0.1
LEGACY = tf.keras.layers.Layer.__module__.startswith("tf_keras")


def build():
    users = de.keras.layers.Embedding(
        embedding_size=2,
        key_dtype=tf.int64,
        value_dtype=tf.float32,
        combiner="sum",
        initializer=tf.keras.initializers.Constant(0.5),
        devices=["/CPU:0"],
        name="users",
        with_unique=True,
        short_file_name=False,
        init_capacity=64,
        restrict_policy=de.FrequencyRestrictPolicy,
        bp_v2=False,
    )
    tags = de.keras.layers.SquashedEmbedding(
        embedding_size=2,
        key_dtype=tf.string,
        combiner="mean",
        initializer=tf.keras.initializers.Ones(),
        name="tags",
    )
    inputs = [tf.keras.Input((), dtype="int64"), tf.keras.Input((2,), dtype="string")]
    product = tf.keras.layers.Multiply()([users(inputs[0]), tags(inputs[1])])
    weights = tf.keras.initializers.Constant([[1.0], [-0.5]])
    head = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer=weights)
    model = tf.keras.Model(inputs, head(product))
    adagrad = (tf.keras.optimizers.legacy if LEGACY else tf.keras.optimizers).Adagrad(RATE)
    model.compile(de.DynamicEmbeddingOptimizer(adagrad, bp_v2=False), "mse")
    return model


def reference(batches):
    rows = {key: np.full(2, 0.5) for key in USERS.tolist()} | {key: np.ones(2) for key in "abcd"}
    rows["head"] = np.array([1, -0.5])
    sums = dict.fromkeys(rows, 0.1)
    for batch in batches:
        grads = dict.fromkeys(rows, 0.0)
        for user, tags, stars in zip(USERS[batch], TAGS[batch], STARS[batch], strict=True):
            bag = (rows[tags[0]] + rows[tags[1]]) / 2
            error = (rows[user] * bag) @ rows["head"] - stars  # Twice that, over two examples.
            shares = [(tag, rows[user] * rows["head"] / 2) for tag in tags]
            for key, slope in (*shares, (user, bag * rows["head"]), ("head", rows[user] * bag)):
                grads[key] = grads[key] + error * slope
        for key, grad in grads.items():
            sums[key] = sums[key] + grad**2
            rows[key] = rows[key] - RATE * grad / np.sqrt(sums[key])
    return rows


def rows_of(model):
    users = model.get_layer("users").params.lookup(tf.constant([5, 7, 2**40], tf.int64))
    return np.vstack([users, model.get_layer("tags").params.lookup(tf.constant(list("abcd")))])


model, inputs = build(), (tf.constant(USERS), tf.constant(TAGS))
data = tf.data.Dataset.from_tensor_slices((inputs, STARS)).batch(2)
model.fit(data, epochs=3, verbose=0, shuffle=False)
expected = reference([slice(2), slice(2, 4)] * 3)
assert_allclose(rows_of(model), [expected[key] for key in (5, 7, 2**40, *"abcd")], 1e-4, 1e-5)
unseen = model([tf.constant([99], tf.int64), tf.constant([["x", "y"]])], training=False)
assert_allclose(unseen[0, 0], 0.5 * expected["head"].sum(), 1e-4)
assert model.get_layer("users").params.size() == 3

model.save_weights(path := f"{sys.argv[1]}/model{'' if LEGACY else '.weights.h5'}")
model = build()
model.load_weights(path)
results = {"rows": rows_of(model).tolist(), "scores": model.predict(data, verbose=0).tolist()}
print(json.dumps(results))
