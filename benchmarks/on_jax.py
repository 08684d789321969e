"""A whole model's step on JAX with Adam: with a table, and with a dense matrix."""

import itertools
import os
import time

os.environ |= {"JAX_PLATFORMS": "cpu", "KERAS_BACKEND": "jax"}

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
from measure import cycle, extra, ms, race, show, spread
from workloads import Workload, fill, keys_of

import gradpipe as gp
import gradpipe.jax as gj
import gradpipe.keras as gk

CLICKS = Workload((1024, 26), rows=1_000_000, dim=32)
WIDTHS = 26 * CLICKS.dim, 128, 64, 1
LABELS = np.random.default_rng(0).random((1024, 1), np.float32)
CHECKED = [gp.SkipNonFinite(), gp.GlobalNormClip(1e-3)]  # The limit binds in every step.


def compare(label, table, checked, dense, network, steps):
    t = race({"table": table, "checked": checked, "dense": dense, "network": network}, 7, steps)
    row = [ms(t[name]) for name in ("network", "table", "dense")]
    row.append(spread(t["dense"] / t["table"], "{:.1f}"))
    header = [label, "network alone", "table", "dense", "times as fast (aim: 8)"]
    header.append("check and clip (aim: +15%)")
    show(header, [["26,624 ids of a million", *row, extra(t["checked"], t["table"])]])


def in_jax():
    rng = np.random.default_rng(0)
    shapes = itertools.pairwise(WIDTHS)
    network = [jnp.array(rng.normal(size=shape) / shape[0] ** 0.5) for shape in shapes]

    def loss(network, rows):
        hidden = rows.reshape(len(LABELS), -1)
        for kernel in network[:-1]:
            hidden = jax.nn.relu(hidden @ kernel)
        return ((hidden @ network[-1] - LABELS) ** 2).mean()

    def with_table(processors):
        features = gj.DynamicFeatures({"id": CLICKS.dim})
        fill(features.tables["id"], CLICKS.rows)
        optimizer = gj.Optimizer(optax.adam(1e-3), processors, features=features)
        model = [network, optimizer.init(network)]
        gradient = jax.jit(jax.grad(loss, (0, 1)))

        def step(ids):
            rows, lookup = features.lookup({"id": ids.ravel()})
            grads, rows_grad = gradient(model[0], rows)
            model[:] = jax.block_until_ready(optimizer.step(*model, grads, {lookup: rows_grad}))

        return cycle(step, keys_of(CLICKS.batches()))

    def with_matrix():
        adam = optax.adam(1e-3)
        params = jax.tree.map(jnp.array, (network, np.zeros((CLICKS.rows, CLICKS.dim), "f4")))
        model = [params, adam.init(params)]

        @jax.jit(donate_argnums=(0, 1))
        def update(params, state, ids):
            grads = jax.grad(lambda params: loss(params[0], params[1][ids]))(params)
            updates, state = adam.update(grads, state)
            return optax.apply_updates(params, updates), state

        def step(ids):
            model[:] = jax.block_until_ready(update(*model, ids))

        return cycle(step, CLICKS.batches())

    def alone():
        gradient = jax.jit(jax.grad(loss, (0, 1)))
        rows = jnp.ones((len(LABELS), WIDTHS[0]))
        return cycle(lambda rows: jax.block_until_ready(gradient(network, rows)), [rows])

    compare("Plain JAX", with_table([]), with_table(CHECKED), with_matrix(), alone(), 5)


class StepTimes(keras.callbacks.Callback):
    """Its logs wait for each step. The first of a `fit` is left out."""

    def on_train_begin(self, logs=None):
        self.times = []

    def on_train_batch_end(self, batch, logs=None):
        float(logs["loss"])
        self.times.append(time.perf_counter())


def in_fit_on_jax():
    batches = CLICKS.batches(8).reshape(-1, 26)
    labels = np.tile(LABELS, (8, 1))

    def contestant(layer, ids, optimizer):
        hidden = [keras.layers.Dense(width, "relu") for width in WIDTHS[1:-1]]
        model = keras.Sequential([layer, keras.layers.Flatten(), *hidden, keras.layers.Dense(1)])
        model(ids[:1])
        model.compile(optimizer, "mse")

        def mean_step():
            timer = StepTimes()
            model.fit(ids, labels, len(LABELS), shuffle=False, verbose=0, callbacks=[timer])
            return np.diff(timer.times).mean()

        return mean_step

    def with_table(processors):
        layer = gk.DynamicEmbedding(CLICKS.dim)
        fill(layer.table, CLICKS.rows)
        optimizer = gk.Optimizer(keras.optimizers.Adam(), processors)
        return contestant(layer, layer.tensors(keys_of(batches)), optimizer)

    matrix = keras.layers.Embedding(CLICKS.rows, CLICKS.dim)
    dense = contestant(matrix, batches, keras.optimizers.Adam())
    few_rows = keras.layers.Embedding(1, CLICKS.dim)
    alone = contestant(few_rows, np.zeros_like(batches), keras.optimizers.Adam())
    compare("Keras's `fit` on JAX", with_table([]), with_table(CHECKED), dense, alone, 1)
