"""TFRA's Adam step, in its own environment. It takes a timed step for each line of input."""

import os
import sys

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
from measure import THREADS, cycle
from tensorflow_recommenders_addons import dynamic_embedding as de
from workloads import WORKLOADS, keys_of

tf.config.threading.set_intra_op_parallelism_threads(THREADS)
workload = WORKLOADS[sys.argv[1]]
layer = de.keras.layers.Embedding(workload.dim, initializer=tf.keras.initializers.RandomNormal())
optimizer = de.DynamicEmbeddingOptimizer(tf.keras.optimizers.legacy.Adam(0.01))
gradient = tf.constant(workload.gradient())


@tf.function
def step(ids, gradient):
    with tf.GradientTape() as tape:
        rows = tf.reduce_sum(layer(ids), 1) if workload.pooled else layer(ids)
    variables = layer.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(rows, variables, gradient), variables, strict=True))


for start in range(0, workload.rows, 100_000):
    layer.params.upsert(
        keys_of(np.arange(start, start + 100_000)), tf.zeros((100_000, workload.dim))
    )
run = cycle(
    lambda ids: step(ids, gradient), [tf.constant(ids) for ids in keys_of(workload.batches())]
)
for _ in sys.stdin:
    print("seconds", run(), flush=True)
