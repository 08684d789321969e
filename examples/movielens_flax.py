"""Predict MovieLens ratings from raw ids, with Flax and Optax (data: GroupLens Research)."""

import random

import flax.linen as nn
import jax
import numpy as np
import optax
import ratings

import gradpipe as gp
import gradpipe.jax as gj

DIM, BATCH, EPOCHS, PENALTY = 32, 1024, 12, 0.1


class Score(nn.Module):
    """Matrix factorisation. Column 0 of each row is a bias."""

    mean: float

    @nn.compact
    def __call__(self, rows):
        user, movie = rows[:, : 1 + DIM], rows[:, 1 + DIM :]
        offset = self.param("offset", nn.initializers.constant(self.mean), ())
        return offset + user[:, 0] + movie[:, 0] + (user * movie)[:, 1:].sum(1)


random.seed(0)  # The tables draw their seeds from it.
training, held_out = ratings.split()
features = gj.DynamicFeatures({"userId": 1 + DIM, "movieId": 1 + DIM})
model = Score(float(training.rating.mean()))
params = model.init(jax.random.key(0), np.zeros((1, features.dim)))
steps = len(training) // BATCH
rate = optax.cosine_decay_schedule(0.01, EPOCHS * steps)
processors = [gp.SkipNonFinite(), gp.GlobalNormClip(1.0)]
optimizer = gj.Optimizer(optax.adam(rate), processors, features=features)
state = optimizer.init(params)


def loss(params, rows, stars):
    return ((model.apply(params, rows) - stars) ** 2).mean() + PENALTY * (rows**2).sum(1).mean()


gradient = jax.jit(jax.grad(loss, (0, 1)))
for epoch in range(EPOCHS):
    shuffled = training[["userId", "movieId", "rating"]].sample(frac=1, random_state=epoch)
    for step in range(steps):
        batch = shuffled[step * BATCH : (step + 1) * BATCH]
        rows, lookup = features.lookup(batch)
        grads, rows_grad = gradient(params, rows, batch.rating.to_numpy())
        params, state = optimizer.step(params, state, grads, {lookup: rows_grad})

# An id that was never trained reads as zeros.
rows, _ = features.lookup(held_out, training=False)
prediction = np.clip(np.array(model.apply(params, rows)), 0.5, 5)
print(f"held-out RMSE: {np.sqrt(np.mean((prediction - held_out.rating) ** 2)):.4f}")
users, movies = features.tables.values()
print(f"tables: {len(users):,} users, {len(movies):,} movies")
