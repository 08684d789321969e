"""Plain JAX with Optax. The suites of processors and promises cover it too."""

import field_reference as reference
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from processes import python
from rig import close, make, same

import gradpipe as gp
import gradpipe.jax as gj


def test_every_kind_of_field_reads_and_learns_as_in_plain_python():
    features = gj.DynamicFeatures(reference.fields())
    for name, store in features.named_stores().items():
        if name.endswith("default_row"):
            store.put(np.zeros(1, np.int64), "int64", np.full((1, 2), reference.DEFAULT, "f4"))
    close(features.lookup(reference.FRAME, training=False)[0], reference.expected(features.tables))
    upstream = np.random.default_rng(0).normal(size=(4, features.dim)).astype("f4")
    gradients = reference.numerical_gradients(features.tables, upstream)
    before = {
        name: (table.keys(), table.lookup(table.keys())) for name, table in features.tables.items()
    }
    optimizer = gj.Optimizer(optax.sgd(1.0), features=features)
    optimizer.step({}, optimizer.init({}), {}, {features.lookup(reference.FRAME)[1]: upstream})
    for name, (ids, rows) in before.items():
        close(features.tables[name].lookup(ids), rows - gradients[name], atol=2e-3)
    unseen = features.lookup({**reference.FRAME, "user": ["?"] * 4}, training=False)[0]
    close(unseen[0, :2], reference.DEFAULT - upstream[1:3, :2].sum(0))


def test_sequences():
    features = gj.DynamicFeatures({"last": gp.Field(1, max_len=2), "all": 1}, output="dict")
    for table in features.tables.values():
        table.upsert([1, 2], [[1.0], [2.0]])
    frame = dict.fromkeys(["last", "all"], ([1, 2, 1], [2]))
    rows, _ = features.lookup(frame)
    same(rows["last"][..., 0], [[2, 1], [2, 0]])
    same(rows["all"][..., 0], [[1, 2, 1], [2, 0, 0]])
    same(features.masks(frame)["last"], [[True, True], [True, False]])


@pytest.mark.parametrize(
    "inner",
    [
        optax.adamw(optax.cosine_decay_schedule(0.1, 5), weight_decay=0.2),
        optax.inject_hyperparams(optax.rmsprop)(0.1),
        optax.chain(optax.clip(0.5), optax.lion(0.1)),
        optax.contrib.schedule_free_sgd(0.1),
    ],
)
def test_a_table_trains_as_a_dense_matrix_does(inner):
    rng = np.random.default_rng(0)
    features = gj.DynamicFeatures({"a": 2, "b": 2})
    frame = {"a": np.arange(3), "b": ["x", "y", "z"]}
    matrix = features.lookup(frame)[0]
    optimizer = gj.Optimizer(inner, features=features)
    params = {"w": jnp.ones(1)}
    state, stock_state = optimizer.init(params), inner.init(matrix)
    for step, grad in enumerate(rng.normal(size=(4, 3, 4)).astype("f4")):
        for each in (state, stock_state) if step == 2 else ():
            getattr(each, "hyperparams", {})["learning_rate"] = jnp.float32(0.5)
        params, state = optimizer.step(params, state, params, {features.lookup(frame)[1]: grad})
        updates, stock_state = inner.update(grad, stock_state, matrix)
        matrix = optax.apply_updates(matrix, updates)
    close(features.lookup(frame)[0], matrix, atol=1e-5)


def test_a_rule_takes_the_place_of_a_transformation_that_couples_rows():
    clipped = optax.chain(optax.clip_by_global_norm(1e4), optax.sgd(1.0))
    for inner in (clipped, optax.lamb(0.1), optax.adafactor(0.1)):
        with pytest.raises(TypeError, match=r"cannot train the table user.*rule="):
            gj.Optimizer(inner, features=gj.DynamicFeatures({"user": 2})).init({})
    features = gj.DynamicFeatures({"user": 1}, initializer=0.0, rule=gp.rules.SGD(2.0))
    optimizer = gj.Optimizer(clipped, features=features)
    optimizer.step({}, optimizer.init({}), {}, {features.lookup({"user": [1]})[1]: np.ones((1, 1))})
    same(features.tables["user"].lookup([1]), [[-2]])


def test_a_dropped_weight_keeps_its_state():
    rig = make("jax", [], {"w": [1.0], "v": [1.0]}, "AdamW", 0.1, weight_decay=0.5)
    rig.step(w=[1], v=[1])
    before = rig["v"], rig.state[0].mu["v"]
    rig.optimizer.processors.append(gp.Freeze("v"))
    rig.step(w=[1], v=[1])
    same((rig["v"], rig.state[0].mu["v"]), before)


def test_batches_of_one_size_compile_once(caplog):
    rng = np.random.default_rng(0)
    features = gj.DynamicFeatures({"user": 2, "tags": gp.Field(2, combiner="mean")})
    optimizer = gj.Optimizer(optax.adam(0.1), [gp.GlobalNormClip(0.1)], features=features)
    params = jnp.ones(4)
    state = optimizer.init(params)
    gradient = jax.jit(jax.grad(lambda params, x: (x @ params).sum(), (0, 1)))
    for step in range(6):
        caplog.clear()
        frame = {
            "user": rng.integers(9, size=8),
            "tags": [range(n) for n in rng.integers(9, size=8)],
        }
        with jax.log_compiles():
            x, lookup = features.lookup({**frame, "tags": list(map(list, frame["tags"]))})
            grads, x_grad = gradient(params, x)
            params, state = optimizer.step(params, state, grads, {lookup: x_grad})
        assert step == 1 or ("Compiling" in caplog.text) == (step == 0)


def test_what_is_refused():
    features = gj.DynamicFeatures({"user": 1})
    optimizer = gj.Optimizer(optax.sgd(1.0), features=features)
    state = optimizer.init({})
    ones = np.ones((1, 1))
    with pytest.raises(TypeError, match="32 bits"):
        features.lookup({"user": jnp.array([1])})
    with pytest.raises(RuntimeError, match="under jit"):
        jax.jit(lambda: features.lookup({"user": [1]})[0])()
    with pytest.raises(RuntimeError, match="training=True"):
        optimizer.step({}, state, {}, {features.lookup({"user": [1]}, training=False)[1]: ones})
    with pytest.raises(RuntimeError, match="features="):
        optimizer.step(
            {}, state, {}, {gj.DynamicFeatures({"user": 1}).lookup({"user": [1]})[1]: ones}
        )
    with pytest.raises(ValueError, match=r"\(1, 1\)"):
        optimizer.step({}, state, {}, {features.lookup({"user": [1]})[1]: np.ones(2)})
    assert not len(features.tables["user"])


@pytest.mark.slow
def test_several_devices_are_refused_and_no_other_framework_is_loaded():
    program = """
import sys, jax, optax, gradpipe.jax as gj
assert not {"torch", "tensorflow", "keras"} & sys.modules.keys()
mesh = jax.make_mesh((2,), ["batch"])
params = jax.device_put(jax.numpy.ones(2), jax.NamedSharding(mesh, jax.sharding.PartitionSpec()))
optimizer = gj.Optimizer(optax.sgd(1.0))
optimizer.step(params, optimizer.init(params), params)
"""
    env = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    assert "trains on one device" in python("-c", program, env=env, check=False).stderr


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function])
def test_the_transformation_gives_what_numpy_does_and_is_pure(wrap):
    processors = [
        gp.Accumulate(2),
        gp.SkipNonFinite(),
        gp.SummaryGradient(),
        gp.AutoClip(),
        gp.Freeze("b"),
    ]
    adam = optax.adamw(0.1)
    transformation = gj.transform(processors, inner=adam)
    params = {"w": jnp.ones((3, 2)), "b": jnp.ones(2)}
    state, update = transformation.init(params), wrap(transformation.update)
    expected, adam_state, memory = params["w"], adam.init(params["w"]), {}
    rng = np.random.default_rng(0)
    for step in range(8):
        grads = {
            "w": rng.normal(size=(3, 2)).astype("f4") / (step != 2 or np.nan),
            "b": np.ones(2, "f4"),
        }
        update(grads, state, params, weight=9.0)  # It leaves no trace.
        updates, state = update(grads, state, params, weight=step + 1.0)
        before = jax.tree.map(np.asarray, params)
        params = optax.apply_updates(params, updates)
        if applied := gp.process(processors, grads, weights=before, weight=step + 1, state=memory):
            change, adam_state = adam.update(applied["w"], adam_state, expected)
            expected = expected + change
        close(params["w"], expected)
    assert adam_state[0].count == 3
    same(params["b"], [1, 1])


def test_a_server_follows_versions(tmp_path):
    trained, served = gj.DynamicFeatures({"user": 1}), gj.DynamicFeatures({"user": 1})
    optimizer = gj.Optimizer(optax.adam(0.1), features=trained)
    tree = {"params": jnp.ones(1, jnp.bfloat16), "key": jax.random.key(3), "epoch": 2}
    tree["state"] = optimizer.init(tree["params"])
    saver, follower = gj.Checkpoints(tmp_path, trained, optimizer), gj.Checkpoints(tmp_path, served)
    assert saver.restore(tree) == (None, tree)
    empty = {"params": jnp.zeros(1, jnp.bfloat16), "key": jax.random.key(0), "epoch": 0}
    for step in (1, 2):
        trained.tables["user"].upsert([step], [[step]])
        saver.save(step, tree)
        restored, loaded = follower.restore(empty, partial=True)
        assert (restored, loaded["epoch"], loaded["key"]) == (step, 2, tree["key"])
        assert loaded["params"] == 1 and loaded["params"].dtype == jnp.bfloat16
    same(follower.changes["user"].changed, [2])
    same(served.lookup({"user": [1, 2]})[0], [[1], [2]])
    with pytest.raises(ValueError, match="params"):
        follower.restore({**empty, "params": jnp.zeros(2)}, partial=True)
