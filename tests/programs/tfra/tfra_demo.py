"""In the shape of TFRA's MovieLens demo: it trains, and exports to FOLDER. On Keras 2 or 3."""

import json
import sys

import numpy as np
import tensorflow as tf

from gradpipe.tensorflow import to_static
from gradpipe.tensorflow import v1 as de

LEGACY = tf.keras.layers.Layer.__module__.startswith("tf_keras")


class Channel(tf.keras.layers.Layer):
    def __init__(self, name, key_dtype, initializer):
        super().__init__(name=f"{name}_channel")
        creator = de.CuckooHashTableCreator(saver=de.FileSystemSaver(proc_size=1, proc_rank=0))
        self.embedding = de.keras.layers.SquashedEmbedding(
            4, key_dtype, initializer=initializer, name=f"{name}_rows", kv_creator=creator
        )
        self.hidden = [tf.keras.layers.Dense(4, "tanh"), tf.keras.layers.BatchNormalization()]

    def call(self, ids):
        return self.hidden[1](self.hidden[0](self.embedding(tf.reshape(ids, [-1, 1]))))


class Ratings(tf.keras.Model):
    def __init__(self):
        super().__init__()
        self.user = Channel("user", tf.int64, tf.keras.initializers.Constant(0.3))
        self.movie = Channel("movie", tf.string, tf.keras.initializers.RandomNormal(0, 0.5))
        self.head = tf.keras.layers.Dense(1)

    def call(self, features):
        return self.head(self.user(features["user"]) * self.movie(features["movie"]))


def functional():
    inputs = {
        "user": tf.keras.Input((), dtype="int64", name="user"),
        "movie": tf.keras.Input((), dtype="string", name="movie"),
    }
    parts = Ratings()
    product = tf.keras.layers.Multiply()([parts.user(inputs["user"]), parts.movie(inputs["movie"])])
    return tf.keras.Model(inputs, parts.head(product))


features = {"user": np.array([1, 2**40, 1, 2**40]), "movie": tf.constant(list("aabb"))}
data = tf.data.Dataset.from_tensor_slices((features, np.float32([1, -1, -1, 1]))).batch(4)
request = {"user": tf.constant([2**40, 1, 99], tf.int64), "movie": tf.constant(list("aab"))}
results = {}
for name, model in (("subclass", Ratings()), ("functional", functional())):
    adam = (tf.keras.optimizers.legacy if LEGACY else tf.keras.optimizers).Adam(0.05)
    model.compile(de.DynamicEmbeddingOptimizer(adam), "mse")
    losses = model.fit(data, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    results[name] = model(request).numpy().tolist()
    static = to_static(model)
    model.fit(data, verbose=0)  # It does not reach the copy.
    assert model(request).numpy().tolist() != results[name] == static(request).numpy().tolist()
    if LEGACY:
        static.save(f"{sys.argv[1]}/{name}")
        loaded = tf.keras.models.load_model(f"{sys.argv[1]}/{name}")
        np.testing.assert_allclose(loaded(request), results[name], 1e-4, 1e-5)
    else:
        specs = {key: tf.TensorSpec([None], ids.dtype, key) for key, ids in request.items()}
        static.export(f"{sys.argv[1]}/{name}", input_signature=[specs], verbose=False)
print(json.dumps(results))
