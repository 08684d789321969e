"""Operations on a table's weight and gradient: the stock result, or an error that does no harm."""

import io
import pickle
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops
from rig import close, contents, same

import gradpipe.tensorflow as gk
from gradpipe.tensorflow import v1

ROWS, DIM = 6, 3
START = np.random.default_rng(0).normal(size=(ROWS, DIM)).astype(np.float32)
EVERY = np.arange(ROWS)
tf1 = tf.compat.v1


class Job:
    """A layer with its optimizer, and weights that were kept earlier."""

    def __init__(self, stock):
        self.optimizer = keras.optimizers.SGD(0.1)
        if stock:
            self.layer = keras.layers.Embedding(ROWS, DIM, weights=START)
        else:
            self.layer = gk.DynamicEmbedding.from_pretrained(START, freeze=False)
            self.optimizer = gk.Optimizer(self.optimizer)
        self.model = keras.Sequential([keras.Input((), dtype="int64"), self.layer])
        self.w = self.layer.weights[0]
        self.kept = self.model.get_weights()

    def rows(self):
        return self.layer(EVERY, training=False).numpy()

    def loss(self, ids):
        return tf.reduce_sum(tf.sin(self.layer(ids, training=True)))

    def gradient(self, ids, penalty=lambda w: 0.0):
        with tf.GradientTape() as tape:
            loss = self.loss(ids) + penalty(self.w)
        return tape.gradient(loss, self.w)

    def apply(self, gradient):
        self.optimizer.apply([gradient], [self.w])


def with_values(slices, values):
    return tf.IndexedSlices(values, slices.indices, slices.dense_shape)


def through_npz(weights):
    np.savez(file := io.BytesIO(), *weights)
    return list(np.load(io.BytesIO(file.getvalue())).values())


def penalise_the_gradient(job, given):
    with tf.GradientTape() as tape:
        loss = job.loss(given.ids) + tf.nn.l2_loss(job.gradient(given.ids).values)
    job.apply(tape.gradient(loss, job.w))


def traced_penalty(job, given):
    tf.function(lambda: job.apply(job.gradient(given.ids, tf.nn.l2_loss)))()


def keep(job, given):
    job.kept = pickle.loads(pickle.dumps(job.model.get_weights()))


def changed(change):
    return lambda job, given: job.apply(change(job.gradient(given.ids), given))


def penalised(penalty):
    return lambda job, given: job.apply(job.gradient(given.ids, penalty))


SERVED = {
    "step": changed(lambda g, given: g),
    "negate": changed(lambda g, given: -g),
    "multiply": changed(lambda g, given: ops.multiply(g, given.number)),
    "scalar_mul": changed(lambda g, given: tf.scalar_mul(given.number, g)),
    "new values": changed(lambda g, given: with_values(g, tf.tanh(g.values))),
    "clip by norm": changed(lambda g, given: tf.clip_by_norm(g, 0.5)),
    "clip by value": changed(lambda g, given: tf.clip_by_value(g, -0.3, 0.3)),
    "clip together": changed(lambda g, given: tf.clip_by_global_norm([g], 0.5)[0][0]),
    "gradient's norm": lambda job, given: tf.linalg.global_norm([job.gradient(given.ids)]),
    "two lookups": lambda job, given: job.apply(job.gradient(given.ids, lambda w: job.loss(EVERY))),
    "keep": keep,
    "go back": lambda job, given: job.model.set_weights(job.kept),
    "assign a matrix": lambda job, given: job.w.assign(given.matrix) is None,
    "set a matrix": lambda job, given: job.layer.set_weights([given.matrix]),
    "width": lambda job, given: (job.w.ndim, job.w.shape[1], job.kept[0].shape[1]),
}
OTHERS = {
    "l2": penalised(tf.nn.l2_loss),
    "l2 of the variable": penalised(lambda w: tf.nn.l2_loss(w.value)),
    "l1": penalised(keras.regularizers.L1()),
    "squares": penalised(lambda w: ops.sum(w**2)),
    "traced l2": traced_penalty,
    "second derivative": penalise_the_gradient,
    "index": lambda job, given: job.w[0],
    "gather": lambda job, given: tf.gather(job.w, given.ids),
    "look up": lambda job, given: tf.nn.embedding_lookup(job.w.value, given.ids),
    "product": lambda job, given: ops.matmul(given.matrix, ops.transpose(job.w)),
    "right product": lambda job, given: tf.transpose(given.matrix) @ job.w,
    "norm": lambda job, given: tf.norm(job.w),
    "sign": lambda job, given: +job.w,
    "compare": lambda job, given: job.w == 0,
    "length": lambda job, given: tf.shape(job.w)[0],
    "mean": lambda job, given: job.w.numpy().mean(),
    "array": lambda job, given: np.asarray(job.w),
    "variable's array": lambda job, given: job.w.value.numpy(),
    "entry's array": lambda job, given: np.asarray(job.kept[0]),
    "entry's length": lambda job, given: len(job.kept[0]),
    "entry's tensor": lambda job, given: tf.convert_to_tensor(job.kept[0]),
    "npz": lambda job, given: job.model.set_weights(through_npz(job.kept)),
    "average": lambda job, given: job.model.set_weights(
        [(a + b) / 2 for a, b in zip(job.kept, job.model.get_weights(), strict=True)]
    ),
    "stack": lambda job, given: job.model.set_weights([np.mean([job.kept[0]] * 2, 0)]),
    "zero": lambda job, given: job.w.assign(tf.zeros(job.w.shape)) is None,
    "zero by list": lambda job, given: job.model.set_weights([np.zeros(job.w.shape)]),
    "decay": lambda job, given: job.w.assign_sub(job.w * 0.1) is None,
    "shift": lambda job, given: job.w.assign_add(given.matrix) is None,
    "shift the variable": lambda job, given: job.w.value.assign_add(given.matrix) is None,
    "traced assign": lambda job, given: tf.function(lambda: job.w.assign(given.matrix) is None)(),
    "densify": changed(lambda g, given: tf.convert_to_tensor(g)),
    "densify a result": changed(lambda g, given: tf.convert_to_tensor(tf.function(lambda: -g)())),
    "noise": changed(lambda g, given: tf.constant(given.matrix) + g),
    "shifted gradient": changed(lambda g, given: ops.add(g, given.number)),
    "sum of gradients": changed(lambda g, given: tf.add_n([g, g])),
    "gradient's array": lambda job, given: ops.convert_to_numpy(job.gradient(given.ids)),
}


@pytest.mark.parametrize("seed", range(2))
def test_random_stock_operations_give_the_stock_result_or_do_no_harm(seed):
    random, operations = np.random.default_rng(seed), SERVED | OTHERS
    ours, stock = Job(stock=False), Job(stock=True)
    for name in random.permutation([*SERVED, *SERVED, *OTHERS]):
        given = SimpleNamespace(
            ids=random.permutation(ROWS)[:3],
            number=float(random.normal()),
            matrix=random.normal(size=(ROWS, DIM)).astype(np.float32),
        )
        before = contents(ours.layer.table)
        try:
            result = operations[name](ours, given)
        except RuntimeError as error:
            assert name in OTHERS and "table" in str(error), name
            same(contents(ours.layer.table), before)
            continue
        expected = operations[name](stock, given)
        if expected is not None:
            close(np.float32(result), np.float32(expected), atol=1e-5)
        close(ours.rows(), stock.rows(), atol=1e-5)


def test_the_weight_has_no_rows_and_its_true_width():
    job = Job(stock=False)
    assert job.w.shape == job.w.value.shape == job.model.get_weights()[0].shape == (0, DIM)
    assert job.layer.count_params() == ROWS * DIM


def test_a_gradient_of_negative_ids_is_not_made_dense():
    """TensorFlow's own conversion leaves such ids out."""
    with pytest.raises(RuntimeError, match="made dense"):
        tf.convert_to_tensor(Job(stock=False).gradient(np.array([-5])))


def test_an_empty_stock_gradient_is_still_made_dense():
    slices = tf.IndexedSlices(tf.zeros((0, 2)), tf.zeros(0, tf.int64), tf.constant([0, 2]))
    assert tf.convert_to_tensor(slices).shape == (0, 2)


@pytest.mark.parametrize("traced", [False, True])
def test_a_penalty_on_another_gradient_trains_the_table(traced):
    def step(job):
        scale = tf.constant(2.0)
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(scale)
                loss = tf.reduce_sum(tf.sin(scale * job.layer(EVERY, training=True)))
            penalty = inner.gradient(loss, [scale, job.w])[0] ** 2
        job.apply(outer.gradient(penalty, job.w))

    ours, stock = Job(stock=False), Job(stock=True)
    for job in (ours, stock):
        (tf.function(step) if traced else step)(job)
    close(ours.rows(), stock.rows(), atol=1e-5)


@pytest.mark.parametrize("ids", [[7, 2**60], ["ann", "bo"]])
def test_a_gradient_may_train_another_table_unless_its_ids_are_strings(ids):
    source, target = (gk.DynamicEmbedding(1, initializer=0.0) for _ in range(2))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(source(ids, training=True))
    grads, optimizer = tape.gradient(loss, source.weights), gk.Optimizer(keras.optimizers.SGD(1.0))
    if isinstance(ids[0], str):
        with pytest.raises(RuntimeError, match="another table"):
            optimizer.apply(grads, target.weights)
        assert len(target.table) == 0
    else:
        optimizer.apply(grads, target.weights)
        same(target.table.lookup(ids), [[-1], [-1]])


def test_weights_that_an_earlier_release_kept():
    """It pickled a row of a tiny number with the table, and NumPy's files kept only that row."""
    source, target = Job(stock=False), gk.DynamicEmbedding(DIM)
    row = np.full((1, DIM), 12345 * 2.0**-60, np.float32)
    with pytest.raises(RuntimeError, match="cannot reach its rows"):
        target.set_weights([row])
    arguments = pickle.dumps((row, contents(source.layer.table)), 2).removesuffix(b".")
    target.set_weights([pickle.loads(b"cgradpipe.tensorflow.anchor\n_stamp\n" + arguments + b"R.")])
    same(target.table.lookup(EVERY), START)


def test_an_asynchronous_checkpoint_is_refused(tmp_path):
    checkpoint = tf.train.Checkpoint(layer=Job(stock=False).layer)
    with pytest.raises(RuntimeError, match="Turn enable_async off"):
        checkpoint.write(tmp_path / "saved", options=tf.train.CheckpointOptions(enable_async=True))


def test_a_static_copy_neither_gives_nor_takes_weights(tmp_path):
    job, path = Job(stock=False), tmp_path / "m.weights.h5"
    static = gk.to_static(job.model)
    job.model.save_weights(path)
    for call in (
        static.get_weights,
        lambda: static.set_weights(job.kept),
        lambda: static.load_weights(path),
        lambda: static.save_weights(path),
    ):
        with pytest.raises((RuntimeError, ValueError), match="call to_static again"):
            call()


def test_tensorboard_takes_an_empty_table(tmp_path):
    model = keras.Sequential([keras.Input((), dtype="int64"), gk.DynamicEmbedding(2, min_count=9)])
    model.compile(gk.Optimizer(keras.optimizers.SGD()), "mse", run_eagerly=True)
    board = keras.callbacks.TensorBoard(tmp_path, histogram_freq=1, write_images=True)
    model.fit(EVERY, START[:, :2], callbacks=[board], verbose=0)


@pytest.mark.parametrize(
    "use",
    [
        tf.nn.l2_loss,
        lambda variable: variable * 2,
        lambda variable: tf.gather(variable, [0]),
        lambda variable: tf1.assign(variable, tf.zeros((0, DIM))),
        lambda variable: tf.train.ExponentialMovingAverage(0.9).apply([variable]),
        lambda variable: tf1.summary.histogram("rows", variable),
    ],
)
def test_graph_modes_variable_refuses_too(use):
    with tf.Graph().as_default():
        v1.get_variable("users", dim=DIM)
        with pytest.raises(RuntimeError, match="placeholder for a table"):
            use(*tf1.trainable_variables())
