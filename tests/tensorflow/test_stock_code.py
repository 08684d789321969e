"""Code that was written for Keras's Embedding, on a table: the stock result, or an error."""

import copy
import itertools
import pickle  # noqa: F401
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers, ops, optimizers
from rig import close, contents, same

import gradpipe as gp
from gradpipe.tensorflow import (
    DynamicEmbedding,
    DynamicEmbeddingCollection,
    DynamicFeatures,
    Optimizer,
)

SAYS_SO = r"(?s)\btables?\b.*\. [A-Z]"  # What happened to the table, and then the remedy.
START = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
X, EVERY = np.array([0, 1, 1, 4]), np.arange(5)
Y = np.arange(4.0)[:, None]
QUIET = {"verbose": 0}
pytestmark = pytest.mark.filterwarnings("error:.*table")


def build(stock, inner=None, processors=(), **options):
    if stock:
        rows = layers.Embedding(5, 3, weights=START, name="rows", **options)
    else:
        rows = DynamicEmbedding(3, name="rows", **options)
        rows.table.upsert(EVERY, START)
    head = layers.Dense(1, kernel_initializer="ones", name="head")
    model = keras.Sequential([keras.Input((), dtype="int64"), rows, head], name="model")
    return compiled(model, stock, inner, processors)


def compiled(model, stock, inner=None, processors=(), **options):
    inner = inner or optimizers.SGD(0.1)
    options = options or {"run_eagerly": True}
    model.compile(inner if stock else Optimizer(inner, processors), "mse", **options)
    return model


def out(model):
    return model(EVERY, training=False)


def train(model):
    return model.train_on_batch(X, Y)


def run(code, stock, folder):
    model = build(stock)
    names = {**globals(), "model": model, "rows": model.layers[0], "stock": stock, "to": folder}
    names["w"] = model.weights[0]
    *statements, last = code.split("; ")
    exec("\n".join(statements), names)
    try:
        result = eval(compile(last, "case", "eval"), names)
    except SyntaxError:
        result = exec(last, names)
    train(model)
    return result, out(model)


STOCK = [
    # Embedding and Layer
    *("rows(X)", "rows.call(X)", "rows.output_dim", "rows.compute_output_shape((2, 7))"),
    "rows.compute_output_spec(keras.KerasTensor((2,), 'int64')).shape",
    "rows.symbolic_call(keras.KerasTensor((2,), 'int64')).shape",
    *("rows.compute_mask(X, None)", "rows.build((None,))", "rows.count_params()"),
    "rows.build_from_config(rows.get_build_config() or {}); rows(X)",
    "type(rows).from_config(rows.get_config()).output_dim",
    *(f"len(rows.{name}weights)" for name in ("", "trainable_", "non_trainable_")),
    "rows.trainable = False; compiled(model, stock); len(model.trainable_weights)",
    "model = build(stock, trainable=False); model.trainable = True; "
    "train(compiled(model, stock)); out(model)",
    "rows.set_weights([np.ones((5, 3))])",
    "w.assign(np.ones((5, 3))) is None",
    "other = build(stock); train(other); w.assign(other.weights[0]) is None",
    "rows.dtype_policy = 'mixed_bfloat16'; x = ops.cast(rows(X), 'float32'); "
    "rows.dtype_policy = 'float32'; x",
    "rows.activity_regularizer = keras.regularizers.L2(0.1); train(model)",
    "rows.save_own_variables(kept := {}); kept = {k: np.array(v) for k, v in kept.items()}; "
    "train(model); rows.load_own_variables(kept)",
    # Model
    "model.fit(X, Y, epochs=2, shuffle=False, **QUIET).history['loss']",
    "model.evaluate(X, Y, **QUIET)",
    *("model.predict(X, **QUIET)", "model.predict_on_batch(X)", "model.test_on_batch(X, Y)"),
    *(
        "model.predict_step((X,))",
        "model.test_step((X, Y))['loss']",
        "model.train_step((X, Y))['loss']",
    ),
    "model.compute_loss(X, Y, model(X))",
    "model.summary(print_fn=str); model.get_layer('rows') is rows",
    "kept = model.get_weights(); train(model); model.set_weights(kept)",
    "kept = pickle.loads(pickle.dumps(copy.deepcopy(model.get_weights()))); train(model); "
    "model.set_weights([each.copy() for each in kept])",
    "train(model); twin = keras.models.clone_model(model); twin.set_weights(model.get_weights()); "
    "out(twin)",
    "twin = keras.models.model_from_json(model.to_json()); twin.set_weights(model.get_weights()); "
    "out(twin)",
    "tree = model.get_state_tree('numpy_array'); train(model); model.set_state_tree(tree)",
    "kept = [v.numpy() for v in model.weights]; train(model); "
    "[v.assign(x) for v, x in zip(model.weights, kept)] is None",
    "train(other := build(stock)); model.set_state_tree(other.get_state_tree())",
    "model.compile_from_config(model.get_compile_config())",
    "model.save(to / 'm.keras'); "
    "train(loaded := keras.saving.load_model(to / 'm.keras')); out(loaded)",
    "model.save_weights(to / 'm.weights.h5'); train(model); "
    "model.load_weights(to / 'm.weights.h5')",
    "model.save_weights(to / 'm.weights.json', max_shard_size=1); train(model); "
    "model.load_weights(to / 'm.weights.json')",
    *("out(copy.deepcopy(model))", "out(pickle.loads(pickle.dumps(model)))"),
    "keras.Model(model.inputs[0], rows.output)(X)",
    "stop = callbacks.EarlyStopping(patience=2, restore_best_weights=True); "
    "model.fit(X, Y, validation_data=(X, -Y), epochs=4, callbacks=[stop], **QUIET).epoch",
    "board = callbacks.TensorBoard(to, histogram_freq=1, write_images=True); "
    "model.fit(X, Y, callbacks=[board], **QUIET).epoch",
    "o = model.optimizer; o.weight_decay = 0.5; model.train_on_batch(EVERY, EVERY); "
    "o.weight_decay = None; o.nesterov",
]
LOUD = [
    "rows.stateless_call([tf.ones((0, 3))], [], X)",
    *(f"rows.{name}" for name in ("input_dim", "mask_zero", "enable_lora(2)")),
    *("rows.embeddings_initializer", "rows.embeddings_regularizer = 'l2'", "rows.max_rows = 5"),
    *("w.regularizer = keras.regularizers.L2()", "w.constraint = keras.constraints.UnitNorm()"),
    *(
        "w.numpy()[0]",
        "np.array(w)",
        "w[0]",
        "w * 2",
        "-w",
        "tf.nn.l2_loss(w)",
        "ops.take(w, [0], 0)",
    ),
    *("ops.matmul(np.ones((2, 3), 'f'), ops.transpose(w))", "tf.ones((2, 1)) @ w"),
    *("w.assign_add(np.ones((1, 3)))", "w.assign_sub(1.0)", "w.assign(tf.ones((1, 3)))"),
    "kept = model.get_weights(); train(model); model.set_weights([0.5 * x for x in kept])",
    "kept = model.get_weights(); train(model); model.set_weights([*map(np.array, kept)])",
    *("model.save(to / 'm.h5')", "model.export(to / 'm', verbose=False)", "rows.quantize('int8')"),
    "model.compile(optimizers.SGD(), 'mse')",
    "model.optimizer.gradient_accumulation_steps = 2",
]


@pytest.mark.slow
@pytest.mark.parametrize(("code", "stock"), [(c, c in STOCK) for c in STOCK + LOUD])
def test_the_stock_result_or_an_error(code, stock, tmp_path):
    if stock:
        for ours, expected in zip(
            *(run(code, each, tmp_path) for each in (False, True)), strict=True
        ):
            assert ours is None if expected is None else close(ours, expected, atol=1e-5) is None
        return
    with pytest.raises((RuntimeError, ValueError, AttributeError), match=SAYS_SO):
        run(code, False, tmp_path)


def test_every_public_method_has_been_tried():
    kinds, tried = (layers.Embedding, keras.Model), " ".join(STOCK + LOUD)
    methods = {n for k in kinds for n in dir(k) if n[0] != "_" and callable(getattr(k, n))}
    untried = {name for name in methods if not re.search(rf"\b{name}\b", tried)}
    never_see_a_weight = (
        r"add_.*|make_.*|.*metrics.*|stateless_compute_loss|compiled_loss|.*quantiz.*|.*_call"
    )
    assert {name for name in untried if not re.fullmatch(never_see_a_weight, name)} == set()


@pytest.mark.parametrize("eager", [False, True])
def test_an_unmarked_call_is_training_only_if_its_gradient_is_taken(eager):
    class Tower(keras.Model):
        def __init__(self):
            super().__init__()
            self.rows = DynamicEmbedding(1, initializer=5.0)

        def call(self, ids):
            return self.rows(ids)

    model = compiled(Tower(), False, run_eagerly=eager)
    model.train_on_batch(np.array([1]), np.array([0.0]))
    ids, expected = np.array([1, 777]), [[4], [0]]
    for rows in (
        model(ids),
        model.predict(ids, **QUIET),
        *tf.data.Dataset.from_tensors(ids).map(model),
    ):
        same(rows, expected)
    traced = tf.function(lambda: model(tf.constant(ids)))
    same(traced(), expected)
    with tf.GradientTape() as tape:
        same(rows := (model(ids) if eager else traced()), [[4], [5]])
    assert sorted(tape.gradient(rows, model.weights[0]).indices) == [1, 777]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"run_eagerly": True}, {"steps_per_execution": 2}, {"jit_compile": True}]
)
def test_fit_weighs_a_short_batch_by_its_size(options):
    ours, stock = build("jit_compile" in options), build(True)
    compiled(ours, False, processors=[gp.Accumulate(2)], **options)
    ours.fit(X, Y, batch_size=3, epochs=2, shuffle=False, **QUIET)
    stock.fit(X, Y, batch_size=4, epochs=2, shuffle=False, **QUIET)
    close(out(ours), out(stock))


@pytest.mark.parametrize("eager", [False, True])
def test_a_multi_optimizer_inside_the_wrapper(eager, tmp_path):
    def multi():
        members = {".*bias": optimizers.Adam(0.5), ".*embeddings": optimizers.Adagrad(0.2)}
        return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD(0.1), members))

    ours, stock = (compiled(build(s), s, multi(), run_eagerly=eager) for s in (False, True))
    for model in (ours, stock):
        model.fit(EVERY, EVERY, epochs=2, **QUIET)
    ours.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for model in (ours, stock, loaded):
        model.train_on_batch(EVERY, EVERY)
        close(out(model), out(ours), atol=1e-5)
        assert (int(model.optimizer.iterations), len(model.optimizer.optimizers)) == (3, 3)
    with pytest.raises(ValueError, match="Put the MultiOptimizer"):
        optimizers.MultiOptimizer(optimizers.OptimizerMap(Optimizer(optimizers.SGD())))


def test_a_bfloat16_model_loads(tmp_path):
    head = layers.Dense(1, dtype="bfloat16")
    model = keras.Sequential([keras.Input((), dtype="int64"), DynamicEmbedding(2), head])
    train(compiled(model, False, optimizers.Adam(), [gp.Accumulate(2)]))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        train(each)
    same(ops.cast(out(loaded), "float32"), ops.cast(out(model), "float32"))


def towers(fields="ab", shared=True):
    ids, table = keras.Input((), dtype="int64"), gp.Table(16, seed=0)
    tables = {"a": table if shared else gp.Table(16, seed=0), "b": gp.Table(16, seed=1)}
    fields = DynamicEmbeddingCollection(list(fields), 16, tables=tables, name="fields")
    rows = (
        fields({"a": ids, "b": ids % 3})
        * DynamicEmbedding(16, table=table, name="rows")(ids)[:, None]
    )
    return compiled(keras.Model(ids, ops.sum(rows, (1, 2))), False, None, [gp.Accumulate(2)])


@pytest.mark.parametrize("how", ["m.keras", "m.weights.h5", "checkpoint"])
def test_a_shared_table_is_saved_once(how, tmp_path):
    model, loaded, path = towers(), towers(shared=how != "m.weights.h5"), tmp_path / how
    model.get_layer("rows").table.upsert(np.arange(5000), np.ones((5000, 16)))
    if how == "m.keras":
        model.save(path)
        loaded = keras.saving.load_model(path)
    elif how == "m.weights.h5":
        model.save_weights(path)
        loaded.load_weights(path)
    else:
        tf.train.Checkpoint(model=model).write(path)
        tf.train.Checkpoint(model=loaded).read(path).assert_existing_objects_matched()
    assert 1 < sum(file.stat().st_size for file in tmp_path.iterdir()) / (5000 * 80) < 1.3
    for table in (loaded.get_layer("rows").table, loaded.get_layer("fields").tables["a"]):
        same(contents(table), contents(model.get_layer("rows").table))


@pytest.mark.parametrize(
    "twin_of",
    [keras.models.clone_model, copy.deepcopy, lambda m: keras.Model.from_config(m.get_config())],
)
def test_a_shared_table_stays_shared_in_copies(twin_of):
    model = towers()
    models = [model, twin_of(model), twin_of(model)]
    assert all(m.get_layer("rows").table is m.get_layer("fields").tables["a"] for m in models)
    assert len({id(m.get_layer("rows").table) for m in models}) == 3


def by_name(fields, output="dict"):
    """Each field has its own factor, by name in a dict and by place otherwise."""
    keras.utils.set_random_seed(0)
    ids = keras.Input((), dtype="int64")
    if output == "collection":
        layer = DynamicEmbeddingCollection(list(fields), 2, name="fields", seed=0)
    else:
        layer = DynamicFeatures(dict.fromkeys(fields, 2), output=output, name="fields", seed=0)
    rows = layer({"a": ids, "b": ids % 3})
    rows = ops.concatenate([rows["a"], rows["b"]], 1) if output == "dict" else rows
    model = keras.Model(ids, layers.Dense(1)(layers.Flatten()(rows)))
    return compiled(model, False, optimizers.Adam(0.1), [gp.Accumulate(2)])


def transfer(how, model, other, folder):
    if how == "set_weights":
        other.set_weights(model.get_weights())
    elif how == "checkpoint":
        tf.train.Checkpoint(model=model).write(folder / how)
        tf.train.Checkpoint(model=other).read(folder / how).expect_partial()
    else:
        (model.save if how == "m.keras" else model.save_weights)(folder / how)
        other.load_weights(folder / how)


@pytest.mark.parametrize("built", [False, True])
def test_the_fields_of_a_dict_are_found_by_name(tmp_path, built):
    model, other = by_name("ab"), by_name("ba")
    for each in [model] * 3 + [other] * 2 * built:
        train(each)
    transfer("m.weights.h5", model, other, tmp_path)
    close(out(other), out(model))
    for each in (model, other):
        train(each)
    close(out(other), out(model))
    renamed = other.get_layer("fields").field_layers[0]
    renamed.name = renamed.column = "c"
    with pytest.raises(ValueError, match="'c' is new; 'b' is missing"):
        other.load_weights(tmp_path / "m.weights.h5")


@pytest.mark.parametrize(
    ("output", "how"),
    [
        *itertools.product(["concat"], ["set_weights", "checkpoint", "m.keras", "m.weights.h5"]),
        *itertools.product(["collection"], ["set_weights", "checkpoint", "m.weights.h5"]),
        ("dict", "set_weights"),
    ],
)
def test_fields_in_another_order_are_refused(output, how, tmp_path):
    model, alike, other = (by_name(fields, output) for fields in ("ab", "ab", "ba"))
    train(model), train(model)
    transfer(how, model, alike, tmp_path)
    same(out(alike), out(model))
    with pytest.raises(ValueError, match=r"'b' is new; 'a' is missing|in (the|another) order"):
        transfer(how, model, other, tmp_path)
    assert not any(map(len, other.get_layer("fields").tables.values()))


def test_another_order_is_refused_where_keras_finds_the_layer_twice(tmp_path):
    saved, loaded = keras.Model(), keras.Model()
    for model, fields in ((saved, "ab"), (loaded, "ba")):
        model.features = DynamicFeatures(dict.fromkeys(fields, 1))  # It is in `layers` too.
        model.built = True
    with pytest.raises(ValueError, match=r"saved in the order \['a', 'b'\]"):
        transfer("m.weights.h5", saved, loaded, tmp_path)


def test_a_subclass_saves_its_own_weights(tmp_path):
    class Scaled(DynamicEmbedding):
        def __init__(self):
            super().__init__(1)
            self.factor = self.add_weight((), "random_normal")

    saved, loaded = (keras.Sequential([keras.Input((), dtype="int64"), Scaled()]) for _ in "ab")
    saved.save_weights(tmp_path / "m.weights.h5")
    loaded.load_weights(tmp_path / "m.weights.h5")
    same(loaded.layers[0].factor.numpy(), saved.layers[0].factor.numpy())


class Late(keras.Model):
    def build(self, shape):
        self.rows = DynamicEmbedding(1)

    def call(self, ids):
        return self.rows(ids)


@pytest.mark.parametrize("case", ["table", "late table", "summary", "check"])
def test_where_keras_sees_a_gpu_and_chooses_xla(case, monkeypatch):
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    with monkeypatch.context() as patch:
        patch.setattr(tf.config, "list_physical_devices", lambda *_: [gpu])
        processors = {"summary": [gp.SummaryGradient()], "check": [gp.CheckGradient()]}
        model = Late() if case == "late table" else build(case != "table")
        compiled(model, False, None, processors.get(case, ()), jit_compile="auto")
    assert model.jit_compile == (case != "table")
    batches = []
    count = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: batches.append(batch))
    y = np.where(np.arange(40) == 2, np.nan if case == "check" else 0, 1)
    fit = lambda: model.fit(np.arange(40) % 5, y, 1, 3, 0, [count], shuffle=False)  # noqa: E731
    if case == "table":
        fit()
    else:
        with pytest.raises((ValueError, FloatingPointError), match=r"jit_compile=False|has a NaN"):
            fit()
    assert len(batches) == {"table": 120, "check": 2}.get(case, 0)
