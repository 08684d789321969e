"""Checks under MirroredStrategy on two logical CPUs, which need a process of their own."""

import keras
import numpy as np
import tensorflow as tf
from rig import close, zeros_table

import gradpipe as gp
from gradpipe.tensorflow import DynamicEmbedding, Optimizer, SparseAdam, v1

IDS = np.random.default_rng(0).integers(8, size=40)
strategy = None


def start(folder):
    global strategy
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def finish():
    pass


def fit(scope, optimizer, table=True):
    with scope:
        keras.utils.set_random_seed(0)
        ids = keras.Input((), dtype="int64")
        rows = keras.layers.Embedding(8, 3)(ids)
        rows = rows + DynamicEmbedding(3, seed=1)(ids) if table else rows
        model = keras.Model(ids, keras.layers.Dense(1)(rows))
        model.compile(optimizer(), "mse")
    model.fit(IDS, np.sin(IDS), batch_size=8, shuffle=False, verbose=0)
    getattr(model.optimizer, "flush", list)()
    for variable in model.trainable_variables:
        copies = model.distribute_strategy.experimental_local_results(variable.value)
        if copies[0].shape.num_elements():  # A table's placeholder has no values.
            close(copies[-1].numpy(), copies[0].numpy(), 0, 0)
    return model.predict(np.arange(8), verbose=0)


def fit_equals_one_replica(folder):
    clip, stock = [gp.SkipNonFinite(), gp.GlobalNormClip(0.1)], keras.optimizers
    for optimizer in (
        lambda: Optimizer(stock.AdamW(0.1, epsilon=0.01), clip),
        lambda: Optimizer(
            stock.Nadam(0.1, epsilon=0.01), [gp.Accumulate(2), gp.AllReduce()], lazy=True
        ),
        lambda: Optimizer(
            SparseAdam(0.1, epsilon=0.01), [gp.Accumulate(2), *clip], loss_scaling=True
        ),
    ):
        close(fit(strategy.scope(), optimizer), fit(tf.name_scope("one"), optimizer), 1e-4, 1e-5)
    alone = [
        fit(scope, lambda: SparseAdam(0.1), table=False)
        for scope in (strategy.scope(), tf.name_scope("one"))
    ]
    close(*alone, 1e-4, 1e-5)


def zoo_averages_before_the_inner_optimizer(folder):
    tf1 = tf.compat.v1
    with tf.Graph().as_default():
        replicas = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        with replicas.scope():
            rows, w = tf.Variable(tf.zeros((3, 1))), tf.Variable(0.0)
            layer = DynamicEmbedding(1, table=zeros_table())
            inner = v1.apply_grad_processors(
                tf1.train.GradientDescentOptimizer(1.0), [gp.ValueClip(2)]
            )
            optimizer = v1.ZooOptimizer(v1.DynamicEmbeddingOptimizer(inner))
            clipping = keras.optimizers.SGD(clipvalue=0.75)

            def step():
                replica = tf.distribute.get_replica_context().replica_id_in_sync_group
                ids = tf.stack([tf.cast(replica, tf.int64)] * 2)
                loss = w * tf.gather([10.0, -8.0], replica) + tf.reduce_sum(
                    tf.gather(rows, ids) + layer(ids)
                )
                sparse, dense = v1.get_gradients_for_keras(clipping, loss, [rows, w])
                pairs = optimizer.compute_gradients(loss)
                assert isinstance(pairs[0][0], tf.IndexedSlices)
                return optimizer.apply_gradients(pairs), sparse.values, dense

            fetches = replicas.experimental_local_results(replicas.run(step))
        with tf1.Session(config=tf1.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(tf1.global_variables_initializer())
            for _ in range(3):
                _, sparse, dense = session.run(fetches)[1]
            close([*sparse[:, 0], dense], [0.75] * 3)
            close(session.run(replicas.experimental_local_results(w)), [-3, -3])
            close([session.run(rows), layer.table.lookup(range(3))], [[[-3], [-3], [0]]] * 2)
