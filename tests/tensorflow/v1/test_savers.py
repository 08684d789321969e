"""A session's checkpoints and exports."""

import json

import numpy as np
import pytest
import tensorflow as tf
from graphs import BATCHES, SGD, Graph, dense, tf1, trainer
from processes import WITHOUT_GRADPIPE, python
from rig import close, same

import gradpipe as gp
from gradpipe.tensorflow import v1

RMSPROP = tf1.train.RMSPropOptimizer
VAR_LISTS = {
    "default": lambda table: None,
    "global": lambda table: tf1.global_variables(),
    "trainable": lambda table: tf1.trainable_variables(),
    "table": lambda table: [table],
    "named": lambda table: {"users": table},
    "twice": lambda table: [*tf1.global_variables(), table, table.saveable],
}


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("var_list", VAR_LISTS)
def test_every_var_list_saves_the_rows(var_list, sharded, tmp_path):
    for saving in (True, False):
        with tf.Graph().as_default(), tf1.Session() as session:
            tf1.get_variable("bias", [1])
            table = v1.get_variable("users")
            saver = tf1.train.Saver(VAR_LISTS[var_list](table), sharded=sharded)
            if saving:
                session.run([tf1.global_variables_initializer(), table.upsert([7], [[2.0]])])
                path = saver.save(session, str(tmp_path / "model"))
            else:
                saver.restore(session, path)
    same(table.table.lookup([7]), [[2]])


WRAPPERS = {
    "processors": lambda: v1.apply_grad_processors(RMSPROP(0.1), [gp.AutoClip(100)]),
    "ClipOptimizer": lambda: v1.ClipOptimizer(RMSPROP, False, learning_rate=0.1),
    "MinibatchOptimizer": lambda: v1.MinibatchOptimizer(RMSPROP, 0.1),
    "ZooOptimizer": lambda: v1.ZooOptimizer(RMSPROP(0.1)),
    "DynamicEmbeddingOptimizer": lambda: trainer(RMSPROP, 0.1),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_stock_checkpoint_resumes_under_every_wrapper(wrapper, tmp_path):
    def step(optimizer, folder):
        with tf.Graph().as_default():
            weight = tf1.get_variable("w", initializer=[3.0])
            count = tf1.train.get_or_create_global_step()
            train = optimizer.minimize(tf.reduce_sum(weight**2), count)
            with tf1.train.MonitoredTrainingSession(checkpoint_dir=str(folder)) as session:
                session.run(train)
                return session.run(weight)

    for folder in "ab":
        step(RMSPROP(0.1), tmp_path / folder)
    close(step(WRAPPERS[wrapper](), tmp_path / "a"), step(RMSPROP(0.1), tmp_path / "b"))


def test_tensorpacks_window_resumes(tmp_path):
    with tf.Graph().as_default(), tf1.Session() as session:
        for name, value in {"w": 1.0, "w/AccumGrad": 10.0, "AccumGrad/counter": 4}.items():
            tf1.get_variable(name, initializer=value)
        session.run(tf1.global_variables_initializer())
        path = tf1.train.Saver().save(session, str(tmp_path / "model"))
    with tf.Graph().as_default(), tf1.Session() as session:
        weight = tf1.get_variable("w", [])
        train = v1.AccumGradOptimizer(SGD(1.0), 3).minimize(2 * weight)
        tf1.train.Saver().restore(session, path)
        assert [(session.run(train), session.run(weight))[1] for _ in range(2)] == [1, -13]


def test_an_optimizers_scratch_is_not_saved(graph_mode):
    table = v1.get_variable("users")
    optimizer = trainer(RMSPROP, 0.1)
    optimizer.minimize(tf.reduce_sum(v1.embedding_lookup(table, [7])))
    assert tf1.global_variables() == [table.saveable] and not optimizer.variables()


def test_an_imported_graph_restores_its_variables(tmp_path):
    with tf.Graph().as_default():
        graph = Graph()
        v1.get_variable("users")
        train = v1.AccumGradOptimizer(SGD(1.0), 2).minimize(graph.loss, name="train")
        graph.run(train)
        path = tf1.train.Saver().save(graph.session, str(tmp_path / "model"))
    with tf.Graph().as_default(), tf1.Session() as session:
        tf1.train.import_meta_graph(path + ".meta").restore(session, path)
        session.run("train", {x.name: y for x, y in zip(graph.inputs, BATCHES[1], strict=True)})
        (weight,) = tf1.global_variables("head/w")
        close(session.run(weight), -(dense(BATCHES[0]) + dense(BATCHES[1]))[4])


@pytest.mark.slow
def test_a_frozen_graph_serves_without_gradpipe(graph_mode, tmp_path):
    words, tags = tf1.placeholder(tf.string, [None]), tf1.placeholder(tf.int32, [None, 2])
    users = v1.get_variable("users", tf.string, dim=2, initializer=0.5)
    bags = v1.get_variable("bags", tf.int32, dim=2, initializer=[1.0, -1.0])
    (tmp_path / "words").write_text("bo\nann\n")
    columns = tf.string, -2, tf.int64, -1  # The whole line, and its number.
    vocabulary = tf.lookup.TextFileInitializer(str(tmp_path / "words"), *columns)
    numbers = tf.cast(tf.lookup.StaticHashTable(vocabulary, -1).lookup(words), tf.float32)
    pooled = v1.safe_embedding_lookup_sparse(bags, tf.sparse.from_dense(tags))
    weights = tf1.get_variable("weights", initializer=[1.0, 3.0])
    scores = tf.reduce_sum(v1.embedding_lookup(users, words) * pooled * weights, 1) + numbers
    train = trainer(tf1.train.AdamOptimizer, 0.1).minimize(tf.reduce_sum(scores**2))
    in_a_branch = tf.cond(scores[0] > 0, lambda: users.lookup(words), lambda: pooled)
    request = {"words": ["ann", "new", "bo"], "tags": [[1, 9], [2, 0], [0, 0]]}
    with tf1.train.MonitoredSession() as session:
        session.run(train, {words: ["ann", "bo"], tags: [[1, 2], [3, 0]]})
        expected = session.run(scores, {words: request["words"], tags: request["tags"]})
        inputs = {"words": words, "tags": tags}
        v1.export_frozen(session, tmp_path / "served", inputs, {"scores": scores})
        with pytest.raises(ValueError, match="reads a table through Python"):
            v1.export_frozen(session, tmp_path / "refused", inputs, {"rows": in_a_branch})
    (tmp_path / "words").unlink()
    program = f"""import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
request = {{name: tf.constant(ids) for name, ids in {request}.items()}}
print(model.signatures["serving_default"](**request)["scores"].numpy().tolist())"""
    served = json.loads(python("-c", WITHOUT_GRADPIPE + program, tmp_path / "served").stdout)
    close(served, expected)
    assert not (tmp_path / "refused").exists() and len(np.unique(expected)) == 3
