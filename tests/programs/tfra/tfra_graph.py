"""A graph-mode program for TFRA, which checks itself against NumPy: FOLDER. See record_tfra.py."""

import json
import sys
import time

import numpy as np
import tensorflow.compat.v1 as tf
from numpy.testing import assert_allclose

from gradpipe.tensorflow import v1 as de

tf.disable_eager_execution()
START = np.float32([[1, 2], [3, -4], [5, 6]])
BAGS = np.array([[0, 0], [0, 1], [2, 0], [2, 1]]), np.array([0, 1, 1, 7]), [4, 2]
WEIGHTS, TARGET = np.float32([1, 2, 3, -1]), np.float32([0.5, -1.5])
STEPS = [[0, 1, 7], [1, 8], [1, 7], [0, 1, 9], [1, 7]]
results = {}


def table(name, **options):
    return de.get_variable(
        name=name,
        key_dtype=options.pop("key_dtype", tf.int64),
        value_dtype=tf.float32,
        dim=2,
        devices=["/CPU:0"],
        partitioner=lambda keys, shard_num: tf.zeros_like(keys, tf.int32),
        shared_name=name,
        initializer=tf.constant_initializer(0.25),
        trainable=True,
        checkpoint=True,
        init_size=64,
        kv_creator=de.CuckooHashTableCreator(config=de.CuckooHashTableConfig(), saver=None),
        short_file_name=False,
        **options,
    )


def note(name, actual, expected):
    assert_allclose(actual, expected, 1e-5, 1e-6, err_msg=name)
    results[name] = np.asarray(actual).tolist()


def in_order(session, exported):
    keys, values = session.run(exported)
    return keys[keys.argsort()], values[keys.argsort()]


def by_hand():
    words = table("words", key_dtype=tf.string)
    with tf.variable_scope("model", reuse=tf.AUTO_REUSE):
        rows = table("rows")
        assert table("rows") is rows
    ids = tf.constant([[0, 7], [2, 2]], tf.int64)
    with tf.Session() as session:
        session.run(rows.upsert(keys=np.arange(3), values=START, name="upsert"))
        session.run(words.upsert(keys=["b", "a"], values=START[:2]))
        values, exists = session.run(rows.lookup(keys=ids, return_exists=True, name="lookup"))
        note("lookup", values, [[START[0], [0.25] * 2], START[[2, 2]]])
        note("exists", exists, [[1, 0], [1, 1]])
        keys, values = in_order(session, words.export(name="export"))
        assert keys.tolist() == [b"a", b"b"]
        note("strings", values, START[[1, 0]])

        de.enable_inference_mode()
        known = np.vstack([START, [[0.25] * 2] * 5])
        short = known * np.minimum(1, 3 / np.linalg.norm(known, axis=1, keepdims=True))
        sparse, weights = tf.SparseTensor(*BAGS), tf.SparseTensor(BAGS[0], WEIGHTS, BAGS[2])
        limited = de.embedding_lookup(params=rows, ids=ids, name="limited", max_norm=3.0)
        reads = {"limited": (limited, short[[[0, 7], [2, 2]]])}
        a, b = known[[0, 1]].T @ WEIGHTS[:2], known[[1, 7]].T @ WEIGHTS[2:]
        for combiner, (x, y) in {"sum": (1, 1), "sqrtn": (5**0.5, 10**0.5)}.items():
            pooled = de.embedding_lookup_sparse(
                rows, sparse, weights, name=combiner, combiner=combiner
            )
            reads[combiner] = pooled[::2], [a / x, b / y]
        for default_id, empty in ((None, [0, 0]), (2, START[2])):
            safe = de.safe_embedding_lookup_sparse(
                embedding_weights=rows,
                sparse_ids=sparse,
                sparse_weights=weights,
                combiner="mean",
                default_id=default_id,
                name=f"safe{default_id}",
                partition_strategy="mod",
                max_norm=None,
                return_trainable=False,
            )
            reads[f"safe {default_id}"] = safe, [a / 3, empty, START[1], empty]
        de.enable_train_mode()
        session.run(tf.local_variables_initializer())
        for name, (tensor, expected) in reads.items():
            note(name, session.run(tensor), expected)

        session.run(rows.remove(keys=np.array([1, 9]), name="remove"))
        note("size", session.run(rows.size(index=None, name="size")), 2)
        session.run(rows.clear(name="clear"))
        note("cleared", session.run(rows.size()), 0)


def train(steps):
    """Each call builds the graph anew, and goes on from the last one's checkpoint."""
    ids = tf.placeholder(tf.int64, [None])
    plain = table("plain", restrict_policy=de.FrequencyRestrictPolicy, bp_v2=True)
    twice, bags = table("twice", restrict_policy=de.TimestampRestrictPolicy), table("bags")
    common = {"partition_strategy": "mod", "max_norm": None}
    first, trainable = de.embedding_lookup(
        params=plain, ids=ids, name="a", validate_indices=None, return_trainable=True, **common
    )
    second = de.embedding_lookup_unique(
        params=twice,
        ids=tf.concat([ids, ids], 0),
        name="b",
        validate_indices=None,
        return_trainable=False,
        **common,
    )
    places = tf.stack([tf.zeros_like(ids), tf.range(tf.size(ids, out_type=tf.int64))], 1)
    third = de.embedding_lookup_sparse(
        params=bags,
        sp_ids=tf.SparseTensor(places, ids, [1, 9]),
        sp_weights=None,
        name="c",
        combiner="mean",
        return_trainable=False,
        **common,
    )
    bias = tf.get_variable("bias", initializer=0.0)
    loss = sum(tf.reduce_sum((rows + bias - TARGET) ** 2) for rows in (first, second, third))
    optimizer = de.DynamicEmbeddingOptimizer(
        tf.train.AdamOptimizer(0.1), bp_v2=True, synchronous=False
    )
    step = optimizer.minimize(loss, global_step=tf.train.get_or_create_global_step())
    assert optimizer.get_slot_names() == ["m", "v"]
    exports = {own.name: own.export() for own in (plain, twice, bags)}
    exports["v"] = optimizer.get_slot(var=trainable, name="v").params.export()
    limits = [own.restrict(num_reserved=2, trigger=3) for own in (plain, twice)]
    too_soon = plain.restrict(num_reserved=1, trigger=5)
    with tf.train.MonitoredTrainingSession(checkpoint_dir=sys.argv[1]) as session:
        for number in steps:
            time.sleep(1.1 * (number == 4))  # TFRA's timestamps are in seconds.
            session.run(step, {ids: STEPS[number]})
        found = {name: in_order(session, own) for name, own in exports.items()}
        if number == 4:
            session.run(too_soon)
            session.run(limits)
            for name in ("plain", "twice"):
                note(f"kept of {name}", in_order(session, exports[name])[0], [1, 7])
    return found


def reference():
    values = {name: np.full((10, 2), 0.25) for name in ("plain", "twice", "bags")}
    values["bias"] = np.zeros(1)
    moments = {name: np.zeros((2, *own.shape)) for name, own in values.items()}
    for step, ids in enumerate(STEPS, 1):
        shift = values["bias"] - TARGET
        grads = {
            "plain": 2 * (values["plain"][ids] + shift),
            "twice": 4 * (values["twice"][ids] + shift),
        }
        grads["bags"] = np.tile(2 * (values["bags"][ids].mean(0) + shift) / len(ids), (len(ids), 1))
        grads["bias"] = sum(own.sum() for own in grads.values())
        for name, grad in grads.items():
            (m, v), rows = moments[name], [0] if name == "bias" else ids
            m[rows], v[rows] = 0.9 * m[rows] + 0.1 * grad, 0.999 * v[rows] + 0.001 * grad**2
            rate = 0.1 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
            values[name][rows] -= rate * m[rows] / (np.sqrt(v[rows]) + 1e-8)
    return {**values, "v": moments["plain"][1]}


with tf.Graph().as_default():
    by_hand()
for steps in (range(2), range(2, 5)):
    with tf.Graph().as_default():
        found = train(steps)
for name, (keys, values) in found.items():
    assert keys.tolist() == [0, 1, 7, 8, 9]
    assert_allclose(values, reference()[name][keys], 1e-4, 1e-5, err_msg=name)
    results[name] = values.tolist()
print(json.dumps(results))
