"""Predict MovieLens ratings with fit, on any Keras back end (data: GroupLens Research)."""

import keras
import numpy as np
import ratings
from keras import ops

import gradpipe as gp
from gradpipe.keras import DynamicFeatures, Optimizer

DIM, BATCH, EPOCHS, PENALTY = 32, 1024, 12, 0.1


class Score(keras.layers.Layer):
    """Matrix factorisation. Column 0 of each row is a bias."""

    def call(self, user, movie):
        self.add_loss(PENALTY * ops.mean(ops.sum(user**2 + movie**2, 1)))
        return user[:, 0] + movie[:, 0] + ops.sum((user * movie)[:, 1:], 1)


keras.utils.set_random_seed(0)
training, held_out = ratings.split()
features = DynamicFeatures({"userId": 1 + DIM, "movieId": 1 + DIM}, output="dict")
inputs = features.inputs(training)
rows = features(inputs)
model = keras.Model(
    inputs, float(training.rating.mean()) + Score()(rows["userId"], rows["movieId"])
)
rate = keras.optimizers.schedules.CosineDecay(0.01, EPOCHS * len(training) // BATCH)
processors = [gp.SkipNonFinite(), gp.GlobalNormClip(1.0)]
model.compile(Optimizer(keras.optimizers.Adam(rate), processors), loss="mse")
model.fit(features.tensors(training), training.rating.to_numpy(), BATCH, EPOCHS, verbose=2)

# An id that was never trained reads as zeros.
prediction = model.predict(features.tensors(held_out), BATCH, verbose=0).clip(0.5, 5)
print(f"held-out RMSE: {np.sqrt(np.mean((prediction - held_out.rating) ** 2)):.4f}")
users, movies = features.tables.values()
print(f"tables: {len(users):,} users, {len(movies):,} movies")
