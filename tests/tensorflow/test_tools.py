"""The Keras front end among Keras's own tools."""

import copy
import json
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from rig import close, contents, same
from user_processors import SkipSpikes

import gradpipe as gp
from gradpipe.tensorflow import DynamicEmbedding, DynamicEmbeddingCollection, Optimizer, SparseAdam

IDS = np.random.default_rng(0).permutation(20) % 8
TARGETS = np.sin(IDS)[:, None]
FIT = {"batch_size": 4, "shuffle": False, "verbose": 0}


def build(processors=None, stock=False, rate=0.1, optimizer="Adam", table=None, **options):
    keras.utils.set_random_seed(0)
    if stock:
        rows = keras.layers.Embedding(8, 3, "ones", name="rows")
    else:
        rows = DynamicEmbedding(3, name="rows", **{"initializer": 1.0, **(table or {})})
    kernel = keras.initializers.Constant([[1], [-0.5], [0.2]])
    encoder = keras.Sequential([keras.Input((), dtype="int64"), rows], name="encoder")
    head = keras.layers.Dense(1, name="head", kernel_initializer=kernel)
    model = keras.Sequential([keras.Input((), dtype="int64"), encoder, head])
    inner = getattr(keras.optimizers, optimizer)(rate)
    model.compile(
        inner if processors is None else Optimizer(inner, processors, model=model), "mse", **options
    )
    return model


def table_of(model):
    return model.get_layer("encoder").get_layer("rows").table


def state_of(model):
    dense = dict(
        enumerate(v.numpy() for v in [*model.get_layer("head").weights, *model.optimizer.variables])
    )
    return {"table": contents(table_of(model)), "dense": dense, "updates": model.optimizer.updates}


def predictions(model):
    return model.predict(np.arange(8), verbose=0)


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"steps_per_execution": 3}])
def test_fit_matches_a_stock_model(options):
    ours, stock = build([], optimizer="SGD", **options), build(stock=True, optimizer="SGD")
    for model in (ours, stock):
        halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        model.fit(IDS, TARGETS, epochs=2, callbacks=[halve], **FIT)
    close(predictions(ours), predictions(stock))
    assert ours.optimizer.updates == int(ours.optimizer.iterations) == 10
    ours.summary(print_fn=(lines := []).append)
    assert "encoder" in "".join(lines)


@pytest.mark.slow
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("optimizer", "step"),
    [
        (lambda: Optimizer(keras.optimizers.SGD(1.0), [gp.GlobalNormClip(1)]), 1),
        (lambda: Optimizer(keras.optimizers.Adam(0.1)), 0.1),
        (lambda: Optimizer(keras.optimizers.Adam(0.1), lazy=True), 0.1),
        (lambda: SparseAdam(0.1), 0.1),
    ],
)
def test_64_copies_of_one_id_in_fit(optimizer, step, jit):
    model = keras.Sequential(
        [keras.Input((), dtype="int32"), keras.layers.Embedding(9, 1, "zeros")]
    )
    model.compile(optimizer(), lambda _, out: 8 * out, jit_compile=jit)
    model.fit(np.full(64, 5), np.zeros(64), batch_size=64, verbose=0)
    close(model.get_weights()[0][:, 0], -step * np.eye(9)[5], rtol=1e-4)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_sequential_model_needs_no_input_layer(tmp_path):
    model, built, unbuilt = (
        keras.Sequential([keras.Sequential([DynamicEmbedding(2)]), keras.layers.Dense(1)])
        for _ in range(3)
    )
    model.compile(Optimizer(keras.optimizers.SGD()), "mse")
    model.fit(ids := IDS + 2**53, TARGETS, **FIT)
    same(model.layers[0].layers[0].table.keys(), np.unique(ids))
    tf.train.Checkpoint(model=model).write(tmp_path / "saved")
    built(ids)
    for other in (built, unbuilt):
        tf.train.Checkpoint(model=other).read(tmp_path / "saved").expect_partial()
        same(other(ids), model(ids))


def test_accumulation_in_fit_counts_schedules_by_updates_and_keeps_the_rest():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    ours, stock = (
        build([gp.Accumulate(2)], rate=schedule, optimizer="SGD"),
        build(None, True, schedule, "SGD"),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        ours.fit(IDS, TARGETS, **FIT)
    ours.optimizer.flush()
    stock.fit(IDS, TARGETS, **{**FIT, "batch_size": 8})
    close(predictions(ours), predictions(stock))


def test_batch_norm_statistics_update_in_held_steps_and_constraints_wait():
    class Seven(keras.constraints.Constraint):
        def __call__(self, weights):
            return weights * 0 + 7

    norm = keras.layers.BatchNormalization(momentum=0.5, gamma_constraint=Seven())
    model = keras.Sequential([keras.Input((1,)), norm])
    model.compile(Optimizer(keras.optimizers.SGD(), [gp.Accumulate(2)]), "mse")
    for mean, gamma in ((1, 1), (1.5, 7)):
        model.train_on_batch(np.array([[1.0], [3.0]]), np.zeros(2))
        assert (norm.moving_mean.numpy(), norm.gamma.numpy()) == (mean, gamma)


def test_mixed_float16():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        half = build([gp.Accumulate(2), gp.GlobalNormClip(0.5)], optimizer="SGD")
    finally:
        keras.config.set_dtype_policy("float32")
    full = build([gp.Accumulate(2), gp.GlobalNormClip(0.5)], optimizer="SGD")
    assert type(half.optimizer) is Optimizer
    for _ in range(2):
        half.train_on_batch(IDS, TARGETS * 1000)
    assert half.optimizer.last_step.reason == "overflow"
    assert (float(half.optimizer.dynamic_scale), len(table_of(half))) == (2**13, 0)
    for model in (half, full):
        model.fit(IDS, TARGETS, epochs=2, **FIT)
    assert half.optimizer.last_step.global_norm == pytest.approx(
        full.optimizer.last_step.global_norm, rel=0.02
    )
    close(predictions(half), predictions(full), atol=0.01)


def test_changing_processors_retraces_fit_and_stops_a_stale_function():
    model = build([])
    freeze = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: model.optimizer.processors.append(gp.Freeze("encoder/rows"))
    )
    model.fit(IDS, TARGETS, epochs=3, callbacks=[freeze], **FIT)
    assert (table_of(model).stats().updates, model.optimizer.updates) == (5, 15)
    step = tf.function(
        lambda: model.train_step((tf.constant(IDS), tf.constant(TARGETS, "float32")))
    )
    step()
    model.optimizer.processors = []
    with pytest.raises(
        tf.errors.InvalidArgumentError, match="changed after this function was traced"
    ):
        step()
    assert model.optimizer.updates == 16


def test_a_lookup_inside_cond_and_one_trace_for_any_size():
    layer, optimizer = DynamicEmbedding(1, initializer=0.0), Optimizer(keras.optimizers.SGD(1.0))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)])
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.cond(tf.size(ids) > 1, lambda: tf.reduce_sum(layer(ids)), lambda: 0.0)
            loss += tf.reduce_sum(layer(ids))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    for ids in ([5], [5, 6, 6]):
        step(ids)
    same(layer.table.lookup(layer.table.keys()), [[-3], [-4]])
    assert step.experimental_get_tracing_count() == 1


def test_a_frozen_table():
    model = build([])
    model.get_layer("encoder").trainable = False
    model.compile(Optimizer(keras.optimizers.Adam()), "mse")
    model.fit(IDS, TARGETS, **FIT)
    assert (len(table_of(model)), model.optimizer.updates) == (0, 5)


def test_repeated_paths_keep_their_own_state_and_refuse_patterns():
    variables = [
        keras.Variable(np.zeros((2, 1)), name="embeddings", dtype="float32") for _ in range(2)
    ]
    optimizer = Optimizer(keras.optimizers.SGD(1.0, momentum=0.5), [gp.Accumulate(2)], lazy=True)
    for _ in range(4):
        optimizer.apply(
            [tf.IndexedSlices(tf.constant([[g]]), tf.constant([0])) for g in (1.0, 4.0)], variables
        )
    assert [v.numpy()[0, 0] for v in variables] == [-2.5, -10]
    with pytest.raises(ValueError, match="several variables"):
        Optimizer(keras.optimizers.SGD(), [gp.Freeze("embeddings")]).build(variables)


def test_what_would_be_silently_wrong_raises():
    adam = keras.optimizers.Adam
    with pytest.raises(
        RuntimeError, match=r"stock optimizer cannot train.*gradpipe.keras.Optimizer"
    ):
        build().fit(IDS, TARGETS, **FIT)
    with pytest.raises(RuntimeError, match="use_ema"):
        Optimizer(adam(use_ema=True)).build(DynamicEmbedding(2).weights)
    with pytest.raises(ValueError, match="LossScaleOptimizer inside"):
        keras.optimizers.LossScaleOptimizer(Optimizer(adam()))
    with pytest.raises(RuntimeError, match="made dense"):
        Optimizer(adam()).apply([tf.zeros((1, 2))], DynamicEmbedding(2).weights)
    with pytest.raises(TypeError, match="dtype='int64'"):
        DynamicEmbedding(2)(keras.Input(()))


@pytest.mark.parametrize(
    "optimizer", [SparseAdam, lambda: Optimizer(keras.optimizers.Adam(), lazy=True)]
)
def test_lazy_rows_refuse_a_constraint_and_warn_of_a_regulariser(optimizer):
    def fit(**options):
        model = keras.Sequential(
            [keras.Input((), dtype="int32"), keras.layers.Embedding(8, 1, **options)]
        )
        model.compile(optimizer(), "mse")
        model.fit(IDS, TARGETS, **FIT)

    with pytest.raises(ValueError, match="has a constraint"):
        fit(embeddings_constraint="unit_norm")
    with pytest.warns(UserWarning, match="is dense, so every row is updated"):
        fit(embeddings_regularizer="l2")


@pytest.mark.parametrize(
    "optimizer",
    [SparseAdam, lambda: Optimizer(keras.optimizers.Adam(), [gp.AdaptiveClip(1)], lazy=True)],
)
def test_a_lazy_step_has_no_sparse_read_that_makes_tensorflow_copy_the_matrix(optimizer):
    model = keras.Sequential([keras.Input((), dtype="int64"), keras.layers.Embedding(8, 1)])
    model.compile(optimizer(), "mse")
    batch = tf.constant(IDS), tf.constant(TARGETS, "float32")
    step = tf.function(lambda: model.train_step(batch)).get_concrete_function()
    graph = step.graph.as_graph_def()
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    kinds = {node.op for node in nodes}
    assert "ResourceScatterUpdate" in kinds
    assert "ResourceGather" not in kinds


def test_under_xla_a_failed_check_skips_and_raises_afterwards():
    model = build([gp.CheckGradient()], stock=True, jit_compile=True)
    before = predictions(model)
    with pytest.raises(FloatingPointError, match="head/bias has a NaN"):
        model.fit(IDS, TARGETS * np.nan, **FIT)
    same(predictions(model), before)


def resumable():
    processors = [gp.Accumulate(3), gp.AutoClip(), gp.ScaleGradient(("encoder/rows/embeddings", 2))]
    return build(
        processors, table={"initializer": gp.init.Uniform(), "min_count": 2, "max_rows": 5}
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", ["model.save", "ModelCheckpoint", "tf.train.Checkpoint", "deepcopy"]
)
def test_keras_own_calls_carry_everything(how, tmp_path):
    model, weights = resumable(), tmp_path / "latest.weights.h5"
    model.fit(
        IDS,
        TARGETS,
        epochs=2,
        callbacks=[keras.callbacks.ModelCheckpoint(weights, save_weights_only=True)],
        **FIT,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        if how == "model.save":
            model.save(tmp_path / "model.keras")
            resumed = keras.saving.load_model(tmp_path / "model.keras")
        elif how == "deepcopy":
            resumed = copy.deepcopy(model)
        elif how == "ModelCheckpoint":
            (resumed := resumable()).load_weights(weights)
        else:
            path = tf.train.Checkpoint(model=model).save(tmp_path / "checkpoint")
            tf.train.Checkpoint(model=(resumed := resumable())).restore(path).expect_partial()
    for each in (model, resumed):
        each.fit(IDS, TARGETS, **FIT)
    same(state_of(resumed), state_of(model))


@pytest.mark.slow
def test_backup_and_restore(tmp_path):
    def fit(model, *callbacks):
        model.fit(IDS, TARGETS, epochs=4, callbacks=callbacks, **FIT)
        return model

    crash = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (epoch - 2))
    with pytest.raises(ZeroDivisionError):
        fit(resumable(), keras.callbacks.BackupAndRestore(tmp_path), crash)
    resumed = fit(resumable(), keras.callbacks.BackupAndRestore(tmp_path))
    same(state_of(resumed), state_of(fit(resumable())))


def test_shared_tables_and_collections_survive_saving(tmp_path):
    ids, table = keras.Input((2,), dtype="int64"), gp.Table(2, rule=gp.rules.Ftrl(0.1))
    fields = DynamicEmbeddingCollection(["a", "b"], 2, tables={"a": table}, name="fields")
    inner = keras.Sequential([DynamicEmbedding(2, table=table, padding_id=0)], name="inner")
    model = keras.Model(ids, fields(ids) + inner(ids))
    model.compile(Optimizer(keras.optimizers.Adam(), [gp.Freeze("fields/b")], model=model), "mse")
    model.fit(IDS.reshape(10, 2), np.ones((10, 2, 2)), **FIT)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.get_layer("fields").tables["a"] is loaded.get_layer("inner").layers[0].table
    same(contents(loaded.get_layer("fields").tables["a"]), contents(table))
    assert len(loaded.get_layer("fields").tables["b"]) == 0


def test_a_checkpoint_holds_the_tables_of_a_collection(tmp_path):
    saved, loaded = (DynamicEmbeddingCollection(["a", "b"], 1) for _ in range(2))
    saved.tables["b"].upsert([1], [[2]])
    tf.train.Checkpoint(layer=saved).write(tmp_path / "saved")
    tf.train.Checkpoint(layer=loaded).read(tmp_path / "saved").assert_consumed()
    same(contents(loaded.tables["b"]), contents(saved.tables["b"]))


def test_functions_must_be_supplied_again(tmp_path):
    build([gp.MapGradient(lambda g: -g)]).save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match=r"custom_objects=\{'processors\[0\].func'"):
        keras.saving.load_model(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"processors[0].func": tf.negative})
    assert loaded.optimizer.processors == [gp.MapGradient(tf.negative)]


def test_config_and_deepcopy_of_the_optimizer():
    processors = [gp.Accumulate(2), SkipSpikes(3), gp.ScaleGradient(("w", 2)), gp.TrainOnly("w")]
    optimizer = Optimizer(keras.optimizers.SGD(1.0, momentum=0.5), processors, lazy=True)
    config = json.loads(json.dumps(optimizer.get_config()))
    assert Optimizer.from_config(config).processors == processors
    first, second = (keras.Variable([0.0, 0.0], name="w") for _ in range(2))
    for _ in range(3):
        optimizer.apply([tf.constant([1.0, 3.0])], [first])
    second.assign(first)
    for each, variable in ((copy.deepcopy(optimizer), second), (optimizer, first)):
        each.apply([tf.constant([1.0, 3.0])], [variable])
    same([first.numpy(), second.numpy()], [[5, -5]] * 2)


@pytest.mark.parametrize("loop", [range, tf.range], ids=["unrolled", "while"])
def test_each_lookup_in_a_function_sees_the_update_before_it(loop):
    layer = DynamicEmbedding(1, initializer=1.0)
    optimizer = Optimizer(keras.optimizers.SGD(1.0), [gp.SkipNonFinite()])

    @tf.function
    def double_often():
        for _ in loop(8):
            with tf.GradientTape() as tape:
                loss = -tf.reduce_sum(layer(tf.constant([1])) ** 2) / 2
            optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
        return layer(tf.constant([1]))

    assert double_often().numpy() == 256


def test_a_gradient_passes_through_a_function_but_not_through_a_loop():
    layer = DynamicEmbedding(1, initializer=0.0)
    optimizer = Optimizer(keras.optimizers.SGD(1.0))

    def train(forward):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(
                tf.function(forward)(tf.constant([[2**40, -3], [2**40, 7]], "int64"))
            )
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    train(lambda ids: layer(ids))
    with pytest.raises(ValueError, match="Look all ids up before the loop"):
        train(lambda ids: tf.map_fn(layer, ids, fn_output_signature=tf.float32))
    same(layer.table.lookup(layer.table.keys()), [[-1], [-1], [-2]])
