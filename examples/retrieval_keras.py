"""Retrieve a user's next movie in Keras, and export that (data: GroupLens Research).

It trains in `fit` against negatives that are drawn anew in every step. Each user's last five
ratings are held out. The model that it writes to the folder that you name returns the ids of the
ten best movies that a user has not rated, and runs without gradpipe.
"""

import sys

import keras
import numpy as np
import ratings
import tensorflow as tf
from keras import ops

from gradpipe.tensorflow import DynamicEmbedding, DynamicEmbeddingBag, Optimizer, to_static

DIM, BATCH, EPOCHS, NEGATIVES, RECENT, PADDING = 64, 512, 5, 512, 10, 0


class TwoTowers(keras.Model):
    """The user's tower reads their latest movies from the other tower's table."""

    def __init__(self):
        super().__init__()
        self.movies = DynamicEmbedding(DIM, padding_id=PADDING)
        table = self.movies.table
        self.recent = DynamicEmbeddingBag(DIM, table=table, combiner="sqrtn", padding_id=PADDING)
        self.users = DynamicEmbedding(16)
        self.dropout = keras.layers.Dropout(0.2)
        self.hidden = keras.layers.Dense(DIM)

    def call(self, given):
        rows = ops.concatenate([self.users(given["user"]), self.recent(given["recent"])], 1)
        return self.hidden(self.dropout(rows))

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        positive = ops.sum(y_pred * self.movies(y), 1, keepdims=True)
        negative = y_pred @ ops.transpose(self.movies(self.movies.sample(NEGATIVES)))
        return -ops.mean(ops.log_softmax(ops.concatenate([positive, negative], 1))[:, 0])


class Recommender(keras.Model):
    def __init__(self, towers):
        super().__init__()
        self.towers = towers

    def call(self, given):
        return self.towers.movies.top_k(self.towers(given), 10, exclude=given["rated"])[1]


def columns(frame):
    recent = keras.utils.pad_sequences(frame.earlier.str[-RECENT:], RECENT, "int64")
    return {"user": frame.userId.to_numpy(), "recent": recent}


def recall(best, frame):
    return np.mean([movie in ids for movie, ids in zip(frame.movieId, best, strict=True)])


keras.utils.set_random_seed(0)
training, held_out = ratings.with_histories()
towers = TwoTowers()
catalog = training.movieId.value_counts().index.to_numpy()  # The most popular first.
towers.movies.table.upsert(catalog, towers.movies.table.lookup(catalog, training=True))
towers.compile(Optimizer(keras.optimizers.Adam(0.005)))
towers.fit(columns(training), training.movieId.to_numpy(), BATCH, EPOCHS, verbose=2)

requests = {
    **columns(held_out),
    "rated": keras.utils.pad_sequences(held_out.earlier, dtype="int64"),
}
model = Recommender(towers)
best = model.predict(requests, BATCH, verbose=0)
popular = [catalog[~np.isin(catalog, rated)][:10] for rated in held_out.earlier]
print(f"recall at 10 of {len(catalog):,} movies")
print(f"two towers: {recall(best, held_out):.4f}")
print(f"popularity: {recall(popular, held_out):.4f}")

if folder := sys.argv[1:]:
    signature = {name: tf.TensorSpec([None] * x.ndim, tf.int64) for name, x in requests.items()}
    to_static(model).export(folder[0], input_signature=[signature], verbose=False)
    served = tf.saved_model.load(folder[0])
    print(f"exported: {recall(served.serve(requests).numpy(), held_out):.4f}")
