"""Graph mode: each name in a real graph and session, against NumPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from graphs import BATCHES, SGD, Graph, dense, tf1, trainer
from processes import python
from rig import close, same, zeros_table

import gradpipe as gp
from gradpipe.tensorflow import v1


class Double(v1.GradientProcessor):
    def _process(self, grads_and_vars):
        return [(g * 2 if v.op.name == "head/w" else g, v) for g, v in grads_and_vars]


def test_apply_grad_processors(graph, tmp_path):
    processors = [gp.Accumulate(3), gp.SkipNonFinite(), Double(), v1.GlobalNormClip(1)]
    optimizer = v1.DynamicEmbeddingOptimizer(v1.apply_grad_processors(SGD(1.0), processors))
    step = tf1.train.get_or_create_global_step()
    train, saver = optimizer.minimize(graph.loss, step), tf1.train.Saver()
    for batch in [*BATCHES[:2], ([1], [np.nan], 0), *BATCHES, *BATCHES[:2]]:
        graph.run(train, batch)
    path = saver.save(graph.session, str(tmp_path / "model"))
    graph.run(tf1.variables_initializer(optimizer.variables()))
    saver.restore(graph.session, path)
    graph.run(train, BATCHES[2])
    mean = np.mean([dense(batch) for batch in BATCHES], axis=0) * [1, 1, 1, 1, 2]
    close(graph.weights(), -2 * mean / np.linalg.norm(mean))
    assert graph.run([step, graph.idle]) == [2, 1]


def test_processors_on_pairs(graph_mode, capsys):
    graph = Graph()
    pairs = SGD(1.0).compute_gradients(graph.loss)
    with pytest.warns(UserWarning, match="No gradient for head/idle"):
        filtered = v1.FilterNoneGrad().process(pairs)
    chains = {
        "clip": v1.GlobalNormClip(1).process(pairs),
        "map": v1.MapGradient(lambda g, var: g * 3 + var, "head/w").process(pairs),
        "scale": v1.ScaleGradient([("rows", 2), ("head/.*", 0)]).process(pairs),
        "check": v1.CheckGradient().process(filtered),
        "print": v1.PrintGradient("rows").process(filtered),
        "summary": v1.SummaryGradient("head/w", collections=["mine"]).process(filtered),
    }
    assert [v for _, v in filtered] == [graph.rows, graph.w]
    assert [v for _, v in chains["scale"]] == [graph.rows]
    assert chains["clip"][2] == (None, graph.idle)
    assert all(isinstance(chain[0][0], tf.IndexedSlices) for chain in chains.values())
    fetches = {
        name: [chain[0][0].values[0, 0], *(g for g, _ in chain[1:2])]
        for name, chain in chains.items()
    }
    summaries = tf1.summary.merge_all("mine")
    results = graph.run(fetches)
    close(results.pop("clip"), [0.6, 0.8])
    assert results == {
        "map": [3, 12],
        "scale": [6],
        "check": [3, 4],
        "print": [3, 4],
        "summary": [3, 4],
    }
    assert "rows: shape (1, 1), mean 3, rms 3, [3]" in capsys.readouterr().out
    values = {v.tag: v for v in tf1.Summary.FromString(graph.run(summaries, BATCHES[1])).value}
    assert values["head/w/gradient"].histo.min == -2
    close(values["head/w/gradient_rms"].simple_value, (0.95 * 4 + 2) / 1.95)
    with pytest.raises(tf.errors.InvalidArgumentError, match="gradient of rows has a NaN"):
        graph.run(fetches["check"][1], ([1], [np.inf], 1))


@pytest.mark.parametrize(
    ("processor", "reference"),
    [
        (lambda: v1.FilterNoneGrad(verbose=False), lambda g: g),
        (lambda: v1.GlobalNormClip(6), lambda g: g * min(1, 6 / np.linalg.norm(g))),
        (lambda: v1.MapGradient(tf.square), np.square),
        (lambda: v1.ScaleGradient(("rows", 2)), lambda g: g * [2, 2, 2, 2, 1]),
        (v1.CheckGradient, lambda g: g),
        (v1.PrintGradient, lambda g: g),
        (v1.SummaryGradient, lambda g: g),
    ],
)
def test_each_processor_over_several_minibatches(graph_mode, processor, reference):
    graph = Graph()
    train = v1.apply_grad_processors(SGD(1.0), [processor()]).minimize(graph.loss)
    for batch in BATCHES:
        graph.run(train, batch)
    close(graph.weights(), -sum(reference(dense(batch)) for batch in BATCHES))


def test_clip_optimizer(graph):
    optimizer = v1.ClipOptimizer(trainer, True, None, SGD, 0.5)
    pairs = optimizer.compute_gradients(graph.loss)
    assert (len(pairs), len(optimizer.var_list)) == (2, 3)
    train = optimizer.apply_gradients(pairs)
    for batch in BATCHES:
        graph.run(train, batch)
    close(graph.weights(), -0.5 * sum(dense(batch).clip(-1, 1) for batch in BATCHES))


def test_clip_optimizer_scopes(graph_mode):
    graph = Graph()
    optimizer = v1.ClipOptimizer(SGD, clip=False, trainable_names=["he"], learning_rate=1.0)
    pairs = optimizer.compute_gradients(graph.loss)
    assert optimizer.var_list == [v for _, v in pairs] == [graph.w, graph.idle]
    graph.run(optimizer.apply_gradients(pairs))
    same(graph.weights(), [0, 0, 0, 0, -4])
    with pytest.raises(ValueError, match="'tail', which starts no"):
        v1.ClipOptimizer(SGD, True, "tail", 1.0).compute_gradients(graph.loss)


def test_minibatch_optimizer(graph):
    counter = tf1.get_variable("counter", initializer=0, trainable=False)
    tf1.add_to_collection(tf1.GraphKeys.UPDATE_OPS, tf1.assign_add(counter, 1))
    optimizer, step = (
        v1.MinibatchOptimizer(trainer, SGD, 1.0),
        tf1.train.get_or_create_global_step(),
    )
    towers = [optimizer.compute_gradients(graph.loss * factor) for factor in (0.5, 1.5)]
    accumulate, pairs = optimizer.accumulate_gradients(optimizer.aggregate_gradients(towers), 3)
    assert isinstance(pairs[0][0], tf.IndexedSlices)
    assert (len(pairs), len(optimizer.var_list)) == (2, 3)
    train = optimizer.apply_gradients(pairs, step)
    for window in (1, 2):
        for operation, batch in zip([accumulate, accumulate, train], BATCHES, strict=True):
            graph.run(operation, batch)
        close(graph.weights(), -window * np.mean([dense(batch) for batch in BATCHES], axis=0))
    assert graph.run([counter, step]) == [2, 2]


def test_the_inner_object_needs_only_two_methods(graph_mode):
    class Bare:
        def compute_gradients(self, loss, var_list=None):
            return SGD(1.0).compute_gradients(loss, var_list)

        def apply_gradients(self, pairs):
            return SGD(1.0).apply_gradients(pairs)

    graph, optimizer = Graph(), v1.MinibatchOptimizer(v1.ClipOptimizer, Bare)
    graph.run(optimizer.minimize(graph.loss))
    same(graph.weights(), [0, 0, -1, 0, -1])
    assert (optimizer.get_slot_names(), optimizer.variables()) == ([], [])
    for wrapper in (v1.MinibatchOptimizer, v1.ClipOptimizer):
        with pytest.raises(TypeError, match="no compute_gradients or apply_gradients"):
            wrapper(object)
    with pytest.raises(ValueError, match="'average'"):
        v1.MinibatchOptimizer.aggregate_gradients([], "median")


@pytest.mark.parametrize(
    "make",
    [
        SGD,
        lambda rate: tf1.train.MomentumOptimizer(rate, 0.9, use_nesterov=True),
        *(tf1.train.AdagradOptimizer, tf1.train.AdamOptimizer, tf1.train.RMSPropOptimizer),
        *(tf1.train.FtrlOptimizer, tf1.train.AdadeltaOptimizer),
    ],
)
def test_a_table_trains_as_a_dense_variable(graph_mode, make):
    step = tf1.train.get_or_create_global_step()
    inner = make(0.5 / tf.cast(1 + tf.convert_to_tensor(step), tf.float32))
    layer, matrix = v1.DynamicEmbedding(2, initializer=1.0), tf.Variable(tf.ones((3, 2)))
    ids, target = tf.constant([0, 1, 2, 0], tf.int64), tf1.placeholder(tf.float32, [4, 2])
    loss = sum(
        tf.reduce_sum((rows - target) ** 2) for rows in (layer(ids), tf.gather(matrix + 0, ids) + 0)
    )
    optimizer = v1.DynamicEmbeddingOptimizer(inner)
    train = optimizer.minimize(loss, step)
    assert optimizer.get_slot_names() == inner.get_slot_names()
    assert all(optimizer.get_slot(matrix, name) is not None for name in inner.get_slot_names())
    with tf1.Session() as session:
        session.run(tf1.global_variables_initializer())
        for values in np.random.default_rng(0).normal(size=(4, 4, 2)):
            session.run(train, {target: values})
        close(layer.table.lookup([0, 1, 2]), session.run(matrix), rtol=1e-4, atol=1e-5)
        assert session.run(step) == 4
    assert len(layer.table.state([0])) >= len(inner.get_slot_names())


def test_a_users_graph_optimizer_must_keep_its_state_in_slots(graph_mode):
    class Plain(tf1.train.MomentumOptimizer):
        pass

    class Counting(tf1.train.AdamOptimizer):
        pass

    graph = Graph(zeros_table())
    with pytest.raises(TypeError, match=r"Counting cannot train .* rule="):
        trainer(Counting).minimize(graph.loss)
    train = trainer(Plain, 1.0, 0.5).minimize(graph.loss)
    for _ in range(2):
        graph.run(train)
    close(graph.weights(), -2.5 * dense(BATCHES[0]))


class Custom(tf1.train.Optimizer):
    def __init__(self, change):
        super().__init__(False, "Custom")
        self.change = change

    def _resource_apply_dense(self, grad, var):
        return var.assign_sub(self.change(grad, var) if var.shape.rank else grad)

    _apply_dense = _resource_apply_dense


@pytest.mark.parametrize(
    "change",
    [
        lambda grad, var: grad * tf.norm(var),
        lambda grad, var: tf.clip_by_norm(grad, 1.0),
        lambda grad, var: grad - tf.reduce_mean(grad, 0, keepdims=True),
        lambda grad, var: grad @ tf.transpose(var) @ var,
    ],
)
def test_a_graph_optimizer_that_couples_rows_is_refused(graph_mode, change):
    with pytest.raises(TypeError, match=r"depend on the others.*rule="):
        trainer(Custom, change).minimize(Graph(zeros_table()).loss)


def test_a_graph_optimizer_may_look_at_a_whole_row(graph_mode):
    graph = Graph(zeros_table())
    optimizer = trainer(Custom, lambda g, var: g / (1 + tf.norm(g, axis=1, keepdims=True)))
    graph.run(optimizer.minimize(graph.loss))
    close(graph.weights(), [0, 0, -0.75, 0, -4])


def test_a_stock_graph_optimizer_on_a_table_fails_clearly(graph_mode):
    graph = Graph(zeros_table())
    with pytest.raises(tf.errors.OpError, match="DynamicEmbeddingOptimizer"):
        graph.run(SGD(1.0).minimize(graph.loss))


def test_dynamic_embedding_optimizer_for_keras_leaves_its_argument():
    inner, layer = keras.optimizers.SGD(1.0, clipvalue=1.5), v1.DynamicEmbedding(1, initializer=0.0)
    config, optimizer = inner.get_config(), v1.DynamicEmbeddingOptimizer(inner, bp_v2=False)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(tf.constant([4, 4])))
    optimizer.apply_gradients(zip(tape.gradient(loss, layer.weights), layer.weights, strict=True))
    assert (layer.table.lookup([4]), inner.get_config()) == (-1.5, config)


def test_zoo_on_one_replica(graph_mode):
    graph = Graph()
    clipped = v1.get_gradients_for_keras(
        keras.optimizers.SGD(clipvalue=2), graph.loss, [graph.rows, graph.w]
    )
    train = v1.ZooOptimizer(SGD(1.0)).minimize(graph.loss)
    assert graph.run([clipped[0].values, clipped[1]]) == [2, 2]
    for batch in BATCHES:
        graph.run(train, batch)
    close(graph.weights(), -sum(map(dense, BATCHES)))
    with pytest.raises(ValueError, match="No gradient for head/idle"):
        v1.get_gradients_for_keras(None, graph.loss, [graph.w, graph.idle])


@pytest.mark.slow
def test_all_of_this_after_disable_v2_behavior():
    chosen = ["-k", "not disable_v2 and not for_keras_leaves", "--tb=short"]
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, *chosen]
    assert "passed" in python(*arguments, env={"DISABLE_V2_BEHAVIOR": "1"}).stdout
