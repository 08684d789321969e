"""Tables in a graph from ``import_meta_graph``."""

import json

import numpy as np
import pytest
import tensorflow as tf
from graphs import SGD, tf1, trainer
from processes import WITHOUT_GRADPIPE, python
from rig import close, same

from gradpipe.tensorflow import v1

KEYS = {
    "int64": [7, -1, 2**62, 0],
    "int32": [7, -1, 2**31 - 1, 0],
    "string": [b"ann", b"", b"\xff\x00", "zoë".encode()],
}


def saved(session, tmp_path, **options):
    return tf1.train.Saver(**options).save(session, str(tmp_path / "model"))


def imported(session, path, scope=None):
    tf1.train.import_meta_graph(path + ".meta", import_scope=scope).restore(session, path)


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("key_dtype", KEYS)
@pytest.mark.parametrize(
    "rows",
    [
        np.float32([[1.5, -2], [3, 4], [5, 1e-30]]),
        np.int64([[2**62 + 1, -2], [0, 65536], [-(2**63), 1]]),
        np.int8([[1, -128], [127, 0], [-1, 2]]),
    ],
    ids=lambda rows: rows.dtype.name,
)
def test_rows_of_every_type_are_restored(rows, key_dtype, count, tmp_path):
    keys = KEYS[key_dtype]
    with tf.Graph().as_default(), tf1.Session() as session:
        table = v1.get_variable("users", key_dtype, rows.dtype, dim=2, initializer=[9, -9])
        ids = tf1.placeholder(key_dtype, [None, 2], "ids")
        tf.identity(v1.embedding_lookup(table, ids), "read")
        session.run([tf1.global_variables_initializer(), table.upsert(keys[:count], rows[:count])])
        path = saved(session, tmp_path)
    with tf.Graph().as_default(), tf1.Session() as session:
        imported(session, path)
        read = session.run("read:0", {"ids:0": np.array(keys, object).reshape(2, 2)})
    assert read.dtype == rows.dtype
    assert read.reshape(4, 2).tolist() == rows[:count].tolist() + [[9, -9]] * (4 - count)


@pytest.mark.parametrize("sharded", [False, True])
def test_each_checkpoint_and_each_scope_has_its_own_rows(sharded, tmp_path):
    with tf.Graph().as_default(), tf1.Session() as session:
        table = v1.get_variable("users", initializer=tf1.random_normal_initializer())
        tf.identity(table.lookup([1, 2]), "read")
        saver = tf1.train.Saver(sharded=sharded)
        session.run([tf1.global_variables_initializer(), table.upsert([1], [[1.0]])])
        first = saver.save(session, str(tmp_path / "model"), 1)
        session.run([table.remove([1]), table.upsert([2], [[2.0]])])
        second = saver.save(session, str(tmp_path / "model"), 2)
    with tf.Graph().as_default(), tf1.Session() as session:
        saver = tf1.train.import_meta_graph(first + ".meta", import_scope="a")
        saver.restore(session, first)
        imported(session, first, "b")
        saver.restore(session, second)
        same(session.run(["a/read:0", "b/read:0"]), [[[0], [2]], [[1], [0]]])


def test_what_needs_python_is_refused_and_changes_nothing(tmp_path):
    with tf.Graph().as_default(), tf1.Session() as session:
        table = v1.get_variable("users", initializer=1.0)
        by_function = v1.get_variable("items", initializer=lambda ids: ids[:, None] / 2)
        weight = tf1.get_variable("w", initializer=3.0)
        loss = tf.reduce_sum(v1.embedding_lookup(table, [7]) * weight, name="loss")
        train = trainer(SGD, 0.1).minimize(loss)
        refused = [train, table.upsert([7], [[0.0]]), table.size(), by_function.lookup([4])]
        session.run(tf1.global_variables_initializer())
        session.run(train)
        path = saved(session, tmp_path)
    with tf.Graph().as_default(), tf1.Session() as session:
        saver = tf1.train.import_meta_graph(path + ".meta")
        saver.restore(session, path)
        for operation in refused:
            with pytest.raises(tf.errors.OpError, match="Build the graph with your program"):
                session.run(operation.name)
        with pytest.raises(tf.errors.OpError, match="Build the graph with your program"):
            saver.save(session, str(tmp_path / "again"))
        close(session.run("loss:0"), 0.7 * 2.9)


def test_a_table_that_was_not_restored_is_not_read(tmp_path):
    with tf.Graph().as_default(), tf1.Session() as session:
        weight = tf1.get_variable("w", initializer=3.0)
        tf.identity(v1.get_variable("users").lookup([7]), "read")
        session.run(tf1.global_variables_initializer())
        path = saved(session, tmp_path, var_list=[weight])
    with tf.Graph().as_default(), tf1.Session() as session:
        imported(session, path)
        with pytest.raises(tf.errors.InvalidArgumentError, match="users has no rows"):
            session.run("read:0")


@pytest.fixture
def old_control_flow():
    tf1.disable_control_flow_v2()
    yield
    tf1.enable_control_flow_v2()


def test_lookups_in_a_branch_and_in_a_loop_are_imported(old_control_flow, tmp_path):
    with tf.Graph().as_default(), tf1.Session() as session:
        table = v1.get_variable("users")
        chosen = tf1.placeholder(tf.bool, [], "chosen")
        first = tf.cond(chosen, lambda: table.lookup(1), lambda: table.lookup(2))
        _, total = tf.while_loop(
            lambda key, _: key < 3,
            lambda key, total: (key + 1, total + table.lookup(key)),
            (np.int64(0), first),
        )
        tf.identity(total, "total")
        session.run([tf1.global_variables_initializer(), table.upsert([1, 2], [[1.0], [10.0]])])
        same([session.run(total, {chosen: value}) for value in (True, False)], [[12], [21]])
        path = saved(session, tmp_path)
    with tf.Graph().as_default(), tf1.Session() as session:
        imported(session, path)
        same([session.run("total:0", {"chosen:0": x}) for x in (True, False)], [[12], [21]])


@pytest.mark.slow
def test_a_trained_graph_is_imported_without_gradpipe(graph_mode, tmp_path):
    words = tf1.placeholder(tf.string, [None], "words")
    tags = tf1.placeholder(tf.int64, [None, 2], "tags")
    users = v1.get_variable("users", tf.string, dim=2, initializer=0.5)
    bags = v1.get_variable("bags", dim=2, initializer=[1.0, -1.0])
    pooled = v1.safe_embedding_lookup_sparse(bags, tf.sparse.from_dense(tags))
    weights = tf1.get_variable("weights", initializer=[1.0, 3.0])
    scores = tf.reduce_sum(v1.embedding_lookup(users, words) * pooled * weights, 1, name="scores")
    step = tf1.train.get_or_create_global_step()
    train = trainer(tf1.train.AdamOptimizer, 0.1).minimize(tf.reduce_sum(scores**2), step)
    request = {"words:0": ["ann", "new", "bo"], "tags:0": [[1, 9], [2, 0], [0, 0]]}
    with tf1.train.MonitoredTrainingSession(checkpoint_dir=str(tmp_path)) as session:
        session.run(train, {words: ["ann", "bo"], tags: [[1, 2], [3, 0]]})
        expected = session.run(scores, request)
    program = f"""
import tensorflow.compat.v1 as tf
with tf.Graph().as_default(), tf.Session() as session:
    path = tf.train.latest_checkpoint({str(tmp_path)!r})
    tf.train.import_meta_graph(path + ".meta").restore(session, path)
    print(session.run("scores:0", {request!r}).tolist())
"""
    close(json.loads(python("-c", WITHOUT_GRADPIPE + program).stdout), expected)
