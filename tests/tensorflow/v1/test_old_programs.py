"""Programs in the idiom of each library that `v1` replaces, with every argument by keyword."""

import json
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from bare import first_values
from graphs import BATCHES, SGD, Graph, dense, tf1, trainer
from processes import PROGRAMS, ROOT, python
from rig import Stock, close, make, same, zeros_table

import gradpipe as gp
import gradpipe.tensorflow as gk
from gradpipe.tensorflow import v1

# tensorpack


def test_tensorpack(graph):
    class Halve:
        def process(self, grads):
            return [(g / 2 if v is graph.w else g, v) for g, v in grads]

    factor, seen = tf1.get_variable("factor", initializer=3.0, trainable=False), []
    gradprocs = [
        v1.FilterNoneGrad(verbose=False),
        v1.CheckGradient(),
        v1.ScaleGradient(multipliers=[("head/w", factor), (".*", tf.constant(2.0))], verbose=False),
        v1.MapGradient(func=lambda grad, var: seen.append(var) or grad, regex=".*"),
        Halve(),
        v1.GlobalNormClip(global_norm=9),
        v1.SummaryGradient(regex="head/.*", collections=["mine"]),
        v1.PrintGradient(regex="head/w"),
    ]
    counter, step = (
        tf1.get_variable("n", initializer=0.0, trainable=False),
        tf1.train.get_or_create_global_step(),
    )
    optimizer = v1.AccumGradOptimizer(opt=trainer(SGD, 1.0), niter=3)
    optimizer = v1.apply_grad_processors(opt=optimizer, gradprocs=gradprocs)
    optimizer = v1.VariableAssignmentOptimizer(
        opt=optimizer, func=lambda v: tf.maximum(v, -5) if v is graph.w else None
    )
    optimizer = v1.PostProcessOptimizer(
        opt=optimizer,
        func=lambda v: tf1.assign_add(counter, v) if v is graph.w else None,
        colocate=True,
    )
    train = optimizer.minimize(graph.loss, global_step=step)
    for batch in BATCHES:
        graph.run(train, batch)
    scaled = [dense(batch) * [2, 2, 2, 2, 1.5] for batch in BATCHES]
    total = -sum(grad * min(1, 9 / np.linalg.norm(grad)) for grad in scaled)
    assert total[4] < -5
    close(graph.weights(), [*total[:4], -5])
    assert graph.run([counter, step]) == [-5, 3]
    assert list(map(id, seen)) == list(map(id, tf1.trainable_variables()[:2]))


def test_an_embedding_is_frozen_by_its_name_and_decays_by_its_rows(graph):
    def decay(grad, var):
        return grad + 0.5 * var if var.op.name in ("rows", "t/embeddings") else grad

    def freeze(grad, var):
        return None if var.op.name in ("rows", "t/embeddings") else grad

    trains = [
        v1.apply_grad_processors(trainer(SGD, 1.0), [v1.MapGradient(func)]).minimize(graph.loss)
        for func in (freeze, decay)
    ]
    graph.run(trains[0])
    same(graph.weights(), [0, 0, 0, 0, -4])
    graph.run(trains[1]), graph.run(trains[1], BATCHES[1])
    same(graph.weights(), [-1, 0, 4.5, -2, -6])


def test_tensorpacks_processors_are_map_gradients(graph_mode):
    graph, scale = Graph(), v1.ScaleGradient(("head/w", 2))
    kinds = scale, v1.CheckGradient(), v1.PrintGradient("rows"), v1.SummaryGradient("rows$")
    assert all(isinstance(own, v1.MapGradient) for own in kinds)
    assert [own.regex for own in kinds] == [".*$", ".*$", "rows$", "rows$"]
    assert scale.multipliers == [("head/w", 2)]
    assert graph.run([own.func(tf.constant(3.0), graph.w) for own in kinds[:3]]) == [6, 3, 3]
    scale.multipliers = [("head/w", 5)]
    assert graph.run(scale.process([(tf.constant(3.0), graph.w)])[0][0]) == 15


@pytest.mark.parametrize(
    "processor",
    [
        lambda: v1.MapGradient(tf.negative, "tail"),
        lambda: v1.ScaleGradient([("tail", 5), ("head/w", 1)]),
        lambda: v1.PrintGradient("tail"),
        lambda: v1.SummaryGradient("tail"),
    ],
)
def test_tensorpacks_processors_only_warn_of_a_regex_that_matches_nothing(graph_mode, processor):
    graph = Graph()
    with pytest.warns(UserWarning, match=r'Gradient\("tail"\) matches no parameter'):
        train = v1.apply_grad_processors(SGD(1.0), [processor()]).minimize(graph.loss)
    graph.run(train)
    close(graph.weights(), -dense(BATCHES[0]))


def test_an_assignment_to_a_table_is_refused(graph_mode):
    optimizer = v1.VariableAssignmentOptimizer(
        trainer(SGD, 1.0), lambda v: tf.clip_by_value(v, 0, 1)
    )
    with pytest.raises(RuntimeError, match="placeholder for a table"):
        optimizer.minimize(Graph(zeros_table()).loss)


# tfutils and Analytics Zoo


def test_tfutils(graph):
    def clipping(learning_rate):
        return v1.ClipOptimizer(
            optimizer_class=lambda rate: trainer(SGD, rate),
            clip=True,
            trainable_names=None,
            rate=learning_rate,
        )

    optimizer = v1.MinibatchOptimizer(optimizer=clipping, learning_rate=0.5)
    assert (optimizer.grads_and_vars, optimizer.var_list) == (None, None)
    towers = [optimizer.compute_gradients(loss=graph.loss * factor) for factor in (0.1, 1)]
    mean = optimizer.average_gradients(tower_grads=towers)
    mean = optimizer.aggregate_gradients(grads_and_vars=[mean, mean], method="average")
    accumulate, pairs = optimizer.accumulate_gradients(minibatch_grads=mean, num_minibatches=3)
    train = optimizer.apply_gradients(grads_and_vars=pairs, global_step=None)
    pieces = [((dense(b) * 0.1).clip(-1, 1) + dense(b).clip(-1, 1)) / 2 for b in BATCHES]
    for operation, batch in zip([accumulate, optimizer.mini_flag, train], BATCHES, strict=True):
        held, variable = graph.run(optimizer.grads_and_vars[1][0]), optimizer.grads_and_vars[1][1]
        graph.run(operation, batch)
    assert variable is graph.w is optimizer.var_list[1]
    close(held, (pieces[0][4] + pieces[1][4]) / 3)
    close(graph.weights(), -0.5 * np.mean(pieces, 0))


def test_tfutils_makes_both_operations_in_one_call(graph):
    inner = trainer(SGD, 1.0)
    optimizer = v1.MinibatchOptimizer(lambda: inner)
    pairs = optimizer.compute_gradients(graph.loss)
    for operation, batch in zip(
        optimizer.accu_and_apply_grads(pairs, 2, None), BATCHES, strict=False
    ):
        graph.run(operation, batch)
    close(graph.weights(), -(dense(BATCHES[0]) + dense(BATCHES[1])) / 2)
    assert optimizer._optimizer is inner
    assert v1.ClipOptimizer(SGD, True, "head", 1.0).trainable_names == ["head"]


def test_analytics_zoo(graph):
    legacy = tf_keras.optimizers.legacy.SGD(clipvalue=2)
    (clipped,) = v1.get_gradients_for_keras(optimizer=legacy, loss=graph.loss, params=[graph.w])
    optimizer = v1.ZooOptimizer(optimizer=trainer(SGD, 1.0), name="zoo")
    pairs = optimizer.compute_gradients(loss=graph.loss, var_list=tf1.trainable_variables()[:2])
    train = optimizer.apply_gradients(grads_and_vars=pairs, global_step=None, name="train")
    for batch in BATCHES:
        assert graph.run([clipped, train], batch)[0] == np.clip(batch[2], -2, 2)
    close(graph.weights(), -sum(map(dense, BATCHES)))


# BigDL Nano


@pytest.mark.parametrize("form", ["function", "variable", "tensor"])
@pytest.mark.parametrize("front", ["eager", "traced"])
def test_nano(front, form):
    held = [tf.Variable(value) for value in (0.1, 0.5, 0.9)]
    given = {"function": [own.read_value for own in held], "variable": held}
    rate, beta_1, beta_2 = given.get(form, [own.read_value() for own in held])
    parts = {"t": zeros_table(), "e": Stock(np.zeros((1, 1)))}
    rig = make(
        front,
        [],
        parts,
        "SparseAdam",
        rate,
        beta_1=beta_1,
        beta_2=beta_2,
        epsilon=1e-7,
        amsgrad=False,
    )
    row = m = v = 0
    settings = [0.1, 0.5, 0.9]
    for step, grad in enumerate([1.0, -3.0, 2.0], 1):
        rig.step(t=([0], [grad]), e=([0], [grad]))
        lr, b1, b2 = settings
        m, v = b1 * m + (1 - b1) * grad, b2 * v + (1 - b2) * grad**2
        row -= lr * (1 - b2**step) ** 0.5 / (1 - b1**step) * m / (v**0.5 + 1e-7)
        if form != "tensor":
            settings = [float(own.assign(own * 0.9)) for own in held]
    close([rig.rows("t", [0]), rig["e"]], [[[row]]] * 2)
    config = json.loads(json.dumps(rig.optimizer.inner_optimizer.get_config()))
    close([config[name] for name in ("learning_rate", "beta_1", "beta_2")], settings)


# TFRA


@pytest.mark.slow
@pytest.mark.parametrize(("name", "legacy"), [("graph", "0"), ("keras", "1"), ("keras", "0")])
def test_tfras_programs_give_what_it_gave(name, legacy, tmp_path):
    out = python(
        PROGRAMS / "tfra" / f"tfra_{name}.py", tmp_path, env={"TF_USE_LEGACY_KERAS": legacy}
    ).stdout
    ours = json.loads(out.splitlines()[-1])
    theirs = json.loads((ROOT / "tests" / "data" / f"tfra_{name}.json").read_text())
    assert ours.keys() == theirs.keys()
    for key in theirs:
        close(np.float64(ours[key]), np.float64(theirs[key]), 1e-4, 1e-5)


NEW, OLD = tf_keras.optimizers, tf_keras.optimizers.legacy
KERAS_2 = {
    "legacy SGD": lambda: OLD.SGD(0.1, momentum=0.9, nesterov=True, decay=0.5, global_clipnorm=1),
    "legacy Adagrad": lambda: OLD.Adagrad(0.1, epsilon=0.1),
    "legacy Adam": lambda: OLD.Adam(NEW.schedules.ExponentialDecay(0.1, 1, 0.5), amsgrad=True),
    "legacy RMSprop": lambda: OLD.RMSprop(0.1, momentum=0.5, centered=True),
    "legacy Nadam": lambda: OLD.Nadam(0.1),
    "legacy Ftrl": lambda: OLD.Ftrl(0.1),
    "SGD": lambda: NEW.SGD(0.1, clipvalue=0.5, jit_compile=False),
    "Adagrad": lambda: NEW.Adagrad(0.1, epsilon=0.1, jit_compile=False),
    "AdamW": lambda: NEW.AdamW(NEW.schedules.ExponentialDecay(0.1, 1, 0.5), 0.3, jit_compile=False),
    "Adamax": lambda: NEW.Adamax(0.1, weight_decay=0.2, jit_compile=False),
}


@pytest.mark.parametrize("name", KERAS_2)
def test_keras_2_trains_a_table_as_a_dense_variable(name):
    table = v1.Variable(dim=2, initializer=1.0)
    matrix, biases = tf.Variable(tf.ones((3, 2))), [tf.Variable(0.0) for _ in range(2)]
    stock, ours = KERAS_2[name](), v1.DynamicEmbeddingOptimizer(KERAS_2[name]())
    assert isinstance(ours, type(stock))

    @tf.function
    def step(target):
        ids = tf.constant([0, 1, 2, 0], tf.int64)
        with tf.GradientTape(persistent=True) as tape:
            rows, trainable = v1.embedding_lookup(table, ids, name="rows", return_trainable=True)
            both = rows + biases[0], tf.one_hot(ids, 3) @ matrix + biases[1]
            losses = [tf.reduce_sum((own - target) ** 2) for own in both]
        for optimizer, loss, *weights in zip(
            (ours, stock), losses, (trainable, matrix), biases, strict=True
        ):
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    for target in np.random.default_rng(0).random((4, 4, 2), np.float32):
        step(target)
    close(table.lookup([0, 1, 2]), matrix, 1e-4, 1e-5)
    close([biases[0], ours.iterations], [biases[1], 4], 1e-4)
    for slot in stock.get_slot_names() if "legacy" in name else ():
        close(
            ours.get_slot(table, slot).lookup([0, 1, 2]), stock.get_slot(matrix, slot), 1e-4, 1e-5
        )


def test_keras_2_in_a_session(graph_mode):
    graph = Graph(zeros_table())
    optimizer = v1.DynamicEmbeddingOptimizer(OLD.SGD(1.0, momentum=0.5))
    (train,) = optimizer.get_updates(graph.loss, tf1.trainable_variables()[:2])
    graph.run(train), graph.run(train)
    close(graph.weights(), -2.5 * dense(BATCHES[0]))


@pytest.mark.parametrize("kind", [tf1.train.AdagradOptimizer, tf1.train.RMSPropOptimizer])
def test_slots_of_a_table_in_graph_mode(graph_mode, kind):
    table, matrix = v1.get_variable("t", dim=1), tf.Variable(tf.zeros((2, 1)))
    loss = tf.reduce_sum(3 * v1.embedding_lookup(table, [0]) + 3 * tf.gather(matrix, [0]))
    optimizer = trainer(kind, 0.1)
    train = optimizer.minimize(loss)
    slots = table.get_slot_variables(optimizer)
    assert len(slots) == len(optimizer.get_slot_names()) > 0
    with tf1.Session() as session:
        session.run(tf1.global_variables_initializer())
        session.run(train)
        for name, slot in zip(optimizer.get_slot_names(), slots, strict=True):
            close(*session.run([slot.lookup([0, 1]), optimizer.get_slot(matrix, name)]))


def test_a_saver_covers_a_layers_table_and_refuses_a_checkpoint_without_one(graph_mode, tmp_path):
    graph = Graph(zeros_table())
    train = trainer(tf1.train.AdamOptimizer, 0.1).minimize(graph.loss)
    skipped = v1.get_variable("skipped", checkpoint=False)
    saver = tf1.train.Saver()
    released = tf1.train.Saver(v1.trainable_wrapper_filter(tf1.global_variables())[0])
    graph.run(train)
    paths = [own.save(graph.session, str(tmp_path / str(id(own)))) for own in (saver, released)]
    graph.run([train, skipped.upsert([1], [[2.0]])], BATCHES[1])
    expected = graph.weights()
    saver.restore(graph.session, paths[0])
    assert (graph.table.keys().tolist(), len(skipped.table)) == ([2], 1)
    graph.run(train, BATCHES[1])
    same(graph.weights(), expected)
    with pytest.raises(tf.errors.OpError, match=r"no rows for the table t/embeddings.*var_list"):
        saver.restore(graph.session, paths[1])
    released.restore(graph.session, paths[1])
    same(graph.weights()[:4], expected[:4])


@pytest.mark.parametrize("own_saver", [False, True])
def test_a_graph_is_not_exported_without_its_table(graph_mode, own_saver, tmp_path):
    graph = Graph(zeros_table())
    graph.run([])
    builder, saver = tf1.saved_model.Builder(str(tmp_path / "model")), tf1.train.Saver()
    with pytest.raises((ValueError, tf.errors.OpError), match="to_static"):
        builder.add_meta_graph_and_variables(
            graph.session, ["serve"], saver=saver if own_saver else None
        )


def test_what_has_no_counterpart_names_a_remedy(graph_mode, monkeypatch):
    v1.get_variable("taken")
    for options, remedy in [
        ({"name": "taken"}, "reuse=True"),
        ({"value_dtype": tf.float64}, "row_dtype"),
        ({"kv_creator": object()}, "RedisTable"),
        ({"devices": ["/job:ps/task:0/CPU:0", "/job:ps/task:1/CPU:0"]}, "ShardedTable"),
    ]:
        with pytest.raises(ValueError, match=remedy):
            v1.get_variable(**{"name": "new", **options})
    with pytest.raises(ValueError, match="restrict_policy=Timestamp"):
        v1.get_variable("unbounded").restrict(1)
    with pytest.raises(AttributeError, match="Pass it to get_variable"):
        v1.get_variable("trained").trainable = False
    with pytest.raises(AttributeError, match=r"gp\.RedisTable"):
        v1.RedisTableCreator  # noqa: B018
    monkeypatch.setitem(os.environ, "HOROVOD_SIZE", "2")
    with pytest.raises(ValueError, match="MultiWorkerMirroredStrategy"):
        v1.DynamicEmbeddingOptimizer(SGD(1.0), synchronous=True)


def test_tfras_layers_survive_a_keras_file(tmp_path):
    options = {
        "initializer": keras.initializers.TruncatedNormal(),
        "combiner": "max",
        "max_norm": 0.05,
    }
    layer = v1.keras.layers.SquashedEmbedding(
        3, restrict_policy=v1.FrequencyRestrictPolicy, **options
    )
    model = keras.Sequential([keras.Input((2,), dtype="int64"), layer])
    model.compile(v1.DynamicEmbeddingOptimizer(keras.optimizers.SGD(1.0)), "mse")
    model.fit(np.array([[1, 2]]), np.ones((1, 3)), verbose=0)
    model.save(tmp_path / "model.keras")
    loaded, ids = keras.saving.load_model(tmp_path / "model.keras"), np.array([[1, 2], [8, 9]])
    same(loaded(ids), model(ids))
    assert loaded.layers[0].params.size() == 2


# Keras's conventions


def test_time_distributed_builds_with_a_mask():
    words = gk.DynamicEmbedding(4, padding_id=0, mask_padding=True)
    for layer, shape in ((words, (1, 2, 3, 4)), (gk.DynamicEmbeddingBag(4), (1, 2, 4))):
        ids = keras.Input((2, 3), dtype="int64")
        model = keras.Model(ids, keras.layers.TimeDistributed(layer)(ids))
        given = np.array([[[1, 2, 0], [2**60, 0, 0]]])
        assert model(given, training=True).shape == shape
        same(model(given, training=True), layer(given, training=True))


class Halves(keras.initializers.Initializer):
    def __call__(self, shape, dtype=None):
        return keras.random.randint(shape, 0, 2, seed=1) * 2


@pytest.mark.parametrize(
    ("initializer", "mean", "std", "reach"),
    [
        ("zeros", 0, 0, 0),
        (tf.ones_initializer, 1, 0, 0),
        (tf1.constant_initializer(3), 3, 0, 0),
        (keras.initializers.Constant([1, 3] * 4), 2, 1, 1),
        ("uniform", 0, 0.05 / 3**0.5, 0.05),
        (tf.random_uniform_initializer(1, 3), 2, 3**-0.5, 1),
        (keras.initializers.RandomNormal(1, 2), 1, 2, 11),
        (tf1.truncated_normal_initializer(1, 2), 1, 2 * 0.8796, 4),
        (tf_keras.initializers.TruncatedNormal(0, 1), 0, 0.8796, 2),
        ("glorot_uniform", 0, 8**-0.5, (3 / 8) ** 0.5),
        ("he_normal", 0, 0.5, 1.14),
        (Halves(), 1, 1, 1),
    ],
    ids=lambda value: getattr(value, "__name__", type(value).__name__),
)
def test_initializers_depend_only_on_the_seed_and_the_id(initializer, mean, std, reach):
    layers = [gk.DynamicEmbedding(8, initializer=initializer, seed=1) for _ in range(2)]
    ids = np.arange(4000) * 2**40
    rows = first_values(layers[0].table, ids)
    same(layers[1](ids[::-1], training=True), rows[::-1])
    close([rows.mean(), rows.std()], [mean, std], 0, 0.02 * std + 1e-6)
    assert np.abs(rows - mean).max() <= reach


def test_an_initializers_seed_is_the_tables():
    assert gp.Table(2, initializer=keras.initializers.RandomNormal(seed=7)).options.seed == 7


@pytest.mark.slow
@pytest.mark.parametrize("traced", [False, True])
def test_processors_keep_their_state_outside_a_session(traced):
    rows, other = tf.Variable([0.0, 0.0]), tf.Variable(0.0)
    optimizer = v1.apply_grad_processors(SGD(1.0), [gp.Accumulate(2)])

    def step(id, size):
        optimizer.minimize(lambda: size * tf.gather(rows, id), var_list=[rows])
        optimizer.minimize(lambda: size * other, var_list=[other])

    for id, size in enumerate([2.0, 6.0]):  # Each is traced anew.
        assert rows.numpy().tolist() == [0, 0]
        (tf.function(step) if traced else step)(id, size)
    assert (rows.numpy().tolist(), float(other)) == ([-1, -3], -4)


def test_minibatches_need_a_session():
    with pytest.raises(RuntimeError, match=r"gp\.Accumulate"):
        v1.MinibatchOptimizer(SGD, 1.0).accumulate_gradients([(tf.ones(()), tf.Variable(0.0))], 2)
