"""Goes on from the checkpoints in FOLDER, which the real TFRA wrote first. See record_tfra.py."""

import json
import os
import sys

import numpy as np
import tensorflow as tf

from gradpipe.tensorflow import v1 as de

tf1 = tf.compat.v1
SAVING, FOLDER = "SAVING" in os.environ, sys.argv[1]
BEFORE, AFTER = [[1, 2, 7], [2, 7, 8], [7, 9, 2]], [[1, 7, 3], [2, 3, 7]]
results = {}


def in_a_session(name, optimizer, key_dtype):
    def keys(ids):
        return list(map(str, ids)) if key_dtype == tf.string else ids

    with tf.Graph().as_default(), tf1.Session() as session:
        ids = tf1.placeholder(key_dtype, [None])
        with tf1.variable_scope("model"):
            options = {"devices": ["/CPU:0"] * 2, "restrict_policy": de.FrequencyRestrictPolicy}
            users = de.get_variable("users", key_dtype, dim=2, initializer=0.5, **options)
            weights = tf1.get_variable("weights", initializer=[1.0, -2.0])
            loss = tf.reduce_sum((de.embedding_lookup(users, ids, name="rows") * weights - 3) ** 2)
        train = de.DynamicEmbeddingOptimizer(optimizer).minimize(loss)
        saver, path = tf1.train.Saver(), f"{FOLDER}/{name}"
        if SAVING:
            session.run(tf1.global_variables_initializer())
            for batch in BEFORE:
                session.run(train, {ids: keys(batch)})
            saver.save(session, path, write_meta_graph=False, write_state=False)
        saver.restore(session, path)
        for batch in AFTER:
            session.run(train, {ids: keys(batch)})
        rows = users.lookup(ids)
        counts = users.restrict_policy.status.lookup(ids)
        found = session.run([rows, counts, weights], {ids: keys([1, 2, 3, 7, 8, 9])})
        results[name] = np.concatenate([np.ravel(part) for part in found]).tolist()


def in_keras():
    def build():
        layer = de.keras.layers.Embedding(2, initializer=tf.keras.initializers.Ones(), name="users")
        head = tf.keras.layers.Dense(1, kernel_initializer="ones")
        model = tf.keras.Sequential([tf.keras.Input((), dtype="int64"), layer, head])
        model.compile(de.DynamicEmbeddingOptimizer(tf.keras.optimizers.legacy.Adam(0.1)), "mse")
        return model

    model = build()
    if SAVING:
        for batch in BEFORE:
            model.train_on_batch(np.array(batch), np.arange(3.0))
        model.save_weights(f"{FOLDER}/keras")
        os.remove(f"{FOLDER}/checkpoint")
    else:
        model.load_weights(f"{FOLDER}/keras")
    for batch in AFTER:
        model.train_on_batch(np.array(batch), np.arange(3.0))
    results["keras"] = model.predict(np.arange(10), verbose=0).tolist()


in_a_session("adam", tf1.train.AdamOptimizer(0.1, beta2=0.9), tf.int64)
in_a_session("momentum", tf1.train.MomentumOptimizer(0.01, 0.9), tf.string)
in_keras()
print(json.dumps(results))
