"""Every stock optimizer on three kinds of lookup, in a session and eagerly: FOLDER.

See record_tfra.py. What the real TFRA cannot run is recorded as null.
"""

import json
import sys

import numpy as np
import tensorflow as tf

from gradpipe.tensorflow import v1 as de

tf1 = tf.compat.v1
OPTIMIZERS = {
    "GradientDescent": lambda: tf1.train.GradientDescentOptimizer(0.1),
    "Momentum": lambda: tf1.train.MomentumOptimizer(0.1, 0.9, use_nesterov=True),
    "Adagrad": lambda: tf1.train.AdagradOptimizer(0.1),
    "AdagradDA": lambda: tf1.train.AdagradDAOptimizer(0.1, tf.constant(1, tf.int64)),
    "Adadelta": lambda: tf1.train.AdadeltaOptimizer(1.0, epsilon=1e-3),
    "Adam": lambda: tf1.train.AdamOptimizer(0.1),
    "Ftrl": lambda: tf1.train.FtrlOptimizer(0.1, l1_regularization_strength=0.01),
    "ProximalAdagrad": lambda: tf1.train.ProximalAdagradOptimizer(0.1, 0.1, 0.1, 0.1),
    "ProximalGradientDescent": lambda: tf1.train.ProximalGradientDescentOptimizer(0.1, 0.1, 0.1),
    "RMSProp": lambda: tf1.train.RMSPropOptimizer(0.1, momentum=0.5, centered=True),
}
KERAS = {
    "SGD": {"momentum": 0.9},
    "Adadelta": {"epsilon": 1e-3},
    "Adagrad": {},
    "Adam": {"amsgrad": True},
    "Adamax": {},
    "Ftrl": {"l1_regularization_strength": 0.01},
    "Nadam": {},
    "RMSprop": {"momentum": 0.5},
}
for name, options in KERAS.items():
    kind = getattr(tf.keras.optimizers.legacy, name)
    OPTIMIZERS[f"keras.legacy.{name}"] = lambda kind=kind, options=options: kind(0.1, **options)
for name, options in {**KERAS, "AdamW": {"weight_decay": 0.1}, "Lion": {}}.items():
    kind = getattr(tf.keras.optimizers, name)
    settings = {**options, "jit_compile": False}
    OPTIMIZERS[f"keras.{name}"] = lambda kind=kind, settings=settings: kind(0.1, **settings)
STEPS = np.array([[1, 2, 2], [2, 2**40, 1], [3, 2, 1]])
KEYS, TARGET = np.array([1, 2, 3, 2**40]), np.float32([1.5, -0.5])


def new_tables(label):
    names = [f"{kind}_{label.replace('.', '_')}" for kind in ("dense", "sparse", "safe")]
    return [de.get_variable(name, dim=2, initializer=0.25) for name in names]


def loss_of(tables, ids, trainables):
    places = [[0, 0], [0, 1], [2, 0]]
    bags = tf.SparseTensor(places, ids, [4, 2])
    weights = tf.SparseTensor(places, tf.constant([1.0, 2.0, 0.5]), [4, 2])
    asked = {"return_trainable": True}
    lookups = [
        de.embedding_lookup_unique(tables[0], ids, name="dense", **asked),
        de.embedding_lookup_sparse(tables[1], bags, weights, name="sparse", **asked),
        de.safe_embedding_lookup_sparse(tables[2], bags, None, "sqrtn", name="safe", **asked),
    ]
    trainables[:] = [trainable for _, trainable in lookups]
    return sum(tf.reduce_sum((rows - TARGET) ** 2) for rows, _ in lookups)


def in_a_session(label):
    with tf.Graph().as_default(), tf1.Session() as session:
        tables, ids, trainables = new_tables(label), tf1.placeholder(tf.int64, [3]), []
        optimizer = de.DynamicEmbeddingOptimizer(OPTIMIZERS[label]())
        loss = loss_of(tables, ids, trainables)
        pairs = zip(tf.gradients(loss, trainables), trainables)  # noqa: B905
        train = optimizer.apply_gradients(list(pairs))
        session.run(tf1.global_variables_initializer())
        for step in STEPS:
            session.run(train, {ids: step})
        return session.run([table.lookup(KEYS) for table in tables])


def eagerly(label):
    tables, trainables = new_tables(label), []
    optimizer = de.DynamicEmbeddingOptimizer(OPTIMIZERS[label]())
    for step in STEPS:
        ids = tf.constant(step)
        optimizer.minimize(lambda ids=ids: loss_of(tables, ids, trainables), var_list=trainables)
    return [table.lookup(KEYS) for table in tables]


results = {}
for run in (in_a_session, eagerly):
    for label in OPTIMIZERS:
        try:
            results[f"{label} {run.__name__}"] = np.float64(run(label)).round(6).tolist()
        except Exception as error:
            print(label, run.__name__, repr(error)[:300], file=sys.stderr)
            results[f"{label} {run.__name__}"] = None
print(json.dumps(results))
