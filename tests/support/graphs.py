"""A small model in graph mode, with its session."""

import numpy as np
import tensorflow as tf

from gradpipe.tensorflow import v1

tf1 = tf.compat.v1
SGD = tf1.train.GradientDescentOptimizer
BATCHES = [([2, 2], [1.5, 1.5], 4.0), ([0, 2, 3], [1, -6, 2], -2.0), ([3], [3], 7.0)]


class Graph:
    """A sparse gradient for ``rows``, a dense one for ``head/w``, and none for ``head/idle``."""

    def __init__(self, table=None, **variable_options):
        self.inputs = [
            tf1.placeholder(t, s)
            for t, s in (("int64", [None]), ("float32", [None]), ("float32", []))
        ]
        ids, scales, scale = self.inputs
        self.table = table
        if table is None:
            self.rows = tf1.get_variable("rows", initializer=tf.zeros((4, 1)), **variable_options)
        looked_up = (
            tf.gather(self.rows, ids)
            if table is None
            else v1.DynamicEmbedding(1, table=table, name="t")(ids)
        )
        self.w = tf1.get_variable("head/w", initializer=0.0, **variable_options)
        self.idle = tf1.get_variable("head/idle", initializer=1.0, **variable_options)
        self.loss = tf.reduce_sum(looked_up[:, 0] * scales) + self.w * scale
        self.session = None

    def run(self, fetches, batch=BATCHES[0]):
        if self.session is None:
            self.session = tf1.Session()
            self.session.run(tf1.global_variables_initializer())
        return self.session.run(fetches, dict(zip(self.inputs, batch, strict=True)))

    def weights(self):
        rows = self.run(self.rows) if self.table is None else self.table.lookup(range(4))
        return np.append(rows, self.run(self.w))


def dense(batch):
    return np.append(np.bincount(batch[0], batch[1], 4), batch[2])


def trainer(optimizer_class, *arguments):
    return v1.DynamicEmbeddingOptimizer(optimizer_class(*arguments))
