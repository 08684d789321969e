"""A table's optimizer state belongs to the optimizer that made it, as a stock weight's does."""

import copy

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import optimizers
from rig import close, contents, same

import gradpipe as gp
import gradpipe.tensorflow as gk
from gradpipe.tensorflow import v1

START = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32)
EVERY = np.arange(3)
tf1 = tf.compat.v1
pytestmark = pytest.mark.filterwarnings("ignore:Skipping variable loading")


class Job:
    """A model with a table or a stock embedding. Every step has a gradient for every row."""

    def __init__(self, stock, kind, folder):
        self.stock, self.kind, self.folder, self.steps = stock, kind, folder, 0
        self.model = self.new_model()
        self.compile()

    def new_model(self):
        if self.stock:
            rows = keras.layers.Embedding(3, 2, weights=START)
        else:
            rows = gk.DynamicEmbedding.from_pretrained(START, freeze=False)
        return keras.Sequential([keras.Input((), dtype="int64"), rows])

    def compile(self, inner=None):
        self.inner = inner or getattr(optimizers, self.kind)(0.1)
        optimizer = self.inner if self.stock else gk.Optimizer(self.inner)
        self.model.compile(optimizer, "mse", run_eagerly=True)

    def train(self):
        for _ in range(2):
            self.steps += 1
            self.model.train_on_batch(EVERY, START * self.steps * (-1) ** self.steps)

    def start_anew(self):
        self.model = self.new_model()
        self.compile()
        self.model.optimizer.build(self.model.trainable_variables)


def compile_again(job):
    job.compile()


def wrap_again(job):
    job.compile(job.inner)


def weights_into_a_new_model(job):
    weights = job.model.get_weights()
    job.start_anew()
    job.model.set_weights(weights)


def weights_under_the_live_optimizer(job):
    weights = job.model.get_weights()
    job.train()
    job.model.set_weights(weights)


def file_into_an_uncompiled_model(job):
    job.model.save_weights(job.folder / "m.weights.h5")
    job.model = job.new_model()
    job.model.load_weights(job.folder / "m.weights.h5")
    job.compile()


def file_of_an_untrained_model(job):
    other = Job(job.stock, job.kind, job.folder)
    other.model.save_weights(job.folder / "m.weights.h5")
    job.model.load_weights(job.folder / "m.weights.h5")


def file_under_another_kind(job):
    job.model.save_weights(job.folder / "m.weights.h5")
    job.model = job.new_model()
    job.compile(optimizers.Adagrad(0.1))
    job.model.load_weights(job.folder / "m.weights.h5")


def roll_back_by_file(job):
    job.model.save_weights(job.folder / "m.weights.h5")
    job.train()
    job.model.load_weights(job.folder / "m.weights.h5")


def resume_by_file(job):
    job.model.save(job.folder / "m.keras")
    job.model = keras.saving.load_model(job.folder / "m.keras")
    job.model.run_eagerly = True


def resume_by_variables(job):
    weights, state = job.model.get_weights(), [v.numpy() for v in job.inner.variables]
    job.start_anew()
    for variable, value in zip(job.inner.variables, state, strict=True):
        variable.assign(value)
    job.model.set_weights(weights)


def resume_by_checkpoint(job):
    tf.train.Checkpoint(model=job.model).write(job.folder / "saved")
    job.start_anew()
    tf.train.Checkpoint(model=job.model).read(job.folder / "saved").expect_partial()


def deep_copy(job):
    job.model = copy.deepcopy(job.model)


CASES = [
    *(compile_again, wrap_again, weights_into_a_new_model, weights_under_the_live_optimizer),
    *(file_into_an_uncompiled_model, file_of_an_untrained_model, file_under_another_kind),
    *(roll_back_by_file, resume_by_file, resume_by_variables, deep_copy),
]


@pytest.mark.filterwarnings("ignore:The optimizer's state was not loaded")
@pytest.mark.parametrize(
    ("case", "kind"),
    [*((case, "Adam") for case in CASES), *((case, "RMSprop") for case in CASES[:4])],
)
def test_a_table_follows_a_stock_embedding(case, kind, tmp_path):
    results = []
    for stock in (False, True):
        job = Job(stock, kind, tmp_path)
        job.train()
        case(job)
        job.train()
        results.append(job.model(EVERY))
    close(*results, atol=1e-5)


def test_a_checkpoint_resumes_and_refuses_another_optimizer(tmp_path):
    resumed, whole = (Job(False, "Adam", tmp_path) for _ in range(2))
    for job in (resumed, whole):
        job.train()
    resume_by_checkpoint(resumed)
    for job in (resumed, whole):
        job.train()
    same(resumed.model(EVERY), whole.model(EVERY))
    other = Job(False, "Adagrad", tmp_path)
    other.train()
    with pytest.raises(ValueError, match="is Adam, but this one is Adagrad"):
        tf.train.Checkpoint(model=other.model).read(tmp_path / "saved")


def test_a_version_from_before_the_first_step_rolls_the_optimizer_back(tmp_path):
    job, fresh = (Job(False, "Adagrad", tmp_path) for _ in range(2))
    for each in (job, fresh):
        each.model.add(keras.layers.Dense(2, kernel_initializer="identity"))
    checkpoints = gk.Checkpoints(tmp_path, job.model, job.model.optimizer)
    checkpoints.save(0)
    job.train()
    checkpoints.restore()
    job.steps = 0
    for each in (job, fresh):
        each.train()
    same(job.model(EVERY), fresh.model(EVERY))


def first_step(layer, optimizer, sign=1.0):
    """How far a gradient of ones moves the row of id 0."""
    before = layer.table.lookup([0])
    with tf.GradientTape() as tape:
        loss = sign * tf.reduce_sum(layer([0], training=True))
    optimizer.apply_gradients([(tape.gradient(loss, layer.weights[0]), layer.weights[0])])
    return (layer.table.lookup([0]) - before).item()


MOMENTUM = {
    "keras": lambda: optimizers.SGD(1.0, momentum=0.5),
    "keras 2": lambda: tf_keras.optimizers.SGD(1.0, momentum=0.5, jit_compile=False),
    "legacy": lambda: tf_keras.optimizers.legacy.SGD(1.0, momentum=0.5),
    "v1": lambda: tf1.train.MomentumOptimizer(1.0, 0.5),
}


@pytest.mark.parametrize("name", MOMENTUM)
def test_a_new_wrapper_goes_on_a_new_optimizer_starts_afresh_and_turns_are_refused(name):
    layer, first = gk.DynamicEmbedding(1, initializer=0.0), MOMENTUM[name]()
    steps = [first_step(layer, v1.DynamicEmbeddingOptimizer(first)) for _ in range(2)]
    second = v1.DynamicEmbeddingOptimizer(MOMENTUM[name]())
    assert [*steps, first_step(layer, second)] == [-1, -1.5, -1]
    before = contents(layer.table)
    with pytest.raises(RuntimeError, match="take turns"):
        first_step(layer, v1.DynamicEmbeddingOptimizer(first))
    same(contents(layer.table), before)


@pytest.mark.parametrize("name", MOMENTUM)
@pytest.mark.parametrize("with_optimizer", [False, True])
def test_a_checkpoints_state_goes_on_only_with_its_optimizer(name, with_optimizer, tmp_path):
    def parts():
        layer = gk.DynamicEmbedding(1, initializer=0.0)
        optimizer = v1.DynamicEmbeddingOptimizer(MOMENTUM[name]())
        if name == "legacy":
            optimizer.iterations  # noqa: B018
        saved = {"optimizer": optimizer} if with_optimizer else {}
        return layer, optimizer, tf.train.Checkpoint(layer=layer, **saved)

    layer, optimizer, checkpoint = parts()
    first_step(layer, optimizer)
    checkpoint.write(tmp_path / "saved")
    layer, optimizer, checkpoint = parts()
    checkpoint.read(tmp_path / "saved").expect_partial()
    assert first_step(layer, optimizer) == (-1.5 if with_optimizer else -1)


def test_a_loaded_tables_state_goes_on(tmp_path):
    layer = gk.DynamicEmbedding(1, initializer=0.0)
    first_step(layer, gk.Optimizer(MOMENTUM["keras"]()))
    layer.table.save(tmp_path / "table")
    loaded = gk.DynamicEmbedding(1, table=gp.Table.load(tmp_path / "table"))
    assert first_step(loaded, gk.Optimizer(MOMENTUM["keras"]())) == -1.5


def test_steps_in_which_the_table_was_frozen_are_not_taken_for_a_load():
    layer = gk.DynamicEmbedding(1, initializer=0.0, name="rows")
    first_step(layer, gk.Optimizer(MOMENTUM["keras"]()))
    optimizer = gk.Optimizer(MOMENTUM["keras"](), [gp.Freeze("rows")])
    assert first_step(layer, optimizer) == 0
    optimizer.processors.clear()
    assert first_step(layer, optimizer) == -1


def test_keras_2_keeps_its_settings():
    stock, layer = tf_keras.optimizers.SGD(1.0, weight_decay=0.5), gk.DynamicEmbedding(1)
    layer.table.upsert([0], [[4.0]])
    stock.exclude_from_weight_decay(var_names=["embeddings"])
    optimizer = v1.DynamicEmbeddingOptimizer(stock)
    stock.learning_rate, optimizer.clipvalue = 2.0, 0.25
    assert first_step(layer, optimizer) == -0.5


@pytest.mark.parametrize("covers", ["all", "shards", "listed", "weights", "earlier"])
def test_a_saver_resumes_the_optimizer_that_it_covers(covers, tmp_path):
    def run(resume):
        with tf.Graph().as_default(), tf1.Session() as session:
            table, bias = v1.get_variable("rows"), tf.Variable(0.0)
            loss = tf.reduce_sum(v1.embedding_lookup(table, [0]) + bias)
            earlier = tf1.train.Saver()
            _, train = (v1.DynamicEmbeddingOptimizer(MOMENTUM["v1"]()).minimize(loss) for _ in "ab")
            saver = {
                "all": tf1.train.Saver,
                "shards": lambda: tf1.train.Saver(sharded=True),
                "listed": lambda: tf1.train.Saver([*tf1.global_variables(), table.saveable]),
                "weights": lambda: tf1.train.Saver([bias, table.saveable]),
                "earlier": lambda: earlier,
            }[covers]()
            session.run(tf1.global_variables_initializer())
            if resume:
                saver.restore(session, str(tmp_path / "saved"))
            session.run(train)
            saver.save(session, str(tmp_path / "saved"))
            return table.table.lookup([0]).item(), session.run(bias)

    run(resume=False)
    assert run(resume=True) == (-2 if covers in ("weights", "earlier") else -2.5,) * 2
