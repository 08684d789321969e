"""TFRA's names, against what the real one gave."""

import functools
import json

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from graphs import SGD, tf1, trainer
from processes import DATA, PROGRAMS, WITHOUT_GRADPIPE, python
from rig import close, same

import gradpipe.tensorflow as gk
from gradpipe.tensorflow import v1

LEGACY = {"TF_USE_LEGACY_KERAS": "1"}
# Of TFRA 0.8.1's dynamic_embedding. A name that starts with "variable" is a Variable's.
PUBLIC = """
CuckooHashTable CuckooHashTableConfig CuckooHashTableCreator DEResourceVariable
DistributedVariableWrapper DynamicEmbeddingOptimizer FileSystemSaver FrequencyRestrictPolicy
GraphKeys HkvEvictStrategy HkvHashTable HkvHashTableConfig HkvHashTableCreator KVCreator ModelMode
RedisTable RedisTableConfig RedisTableCreator RestrictPolicy TimestampRestrictPolicy
TrainableWrapper Variable WarmStartHook create_slots data_flow embedding_lookup
embedding_lookup_sparse embedding_lookup_unique enable_inference_mode enable_train_mode
get_model_mode get_variable math patch_on_tf patch_on_tf_save_restore python ragged_embedding_ops
safe_embedding_lookup_sparse train trainable_wrapper_filter warm_start
keras.callbacks keras.models keras.layers.BasicEmbedding keras.layers.Embedding
keras.layers.FieldWiseEmbedding keras.layers.HvdAllToAllEmbedding keras.layers.LayerNormalization
keras.layers.SquashedEmbedding shadow_ops.HvdVariable shadow_ops.ShadowVariable
shadow_ops.embedding_lookup shadow_ops.embedding_lookup_unique
"""
OF_A_VARIABLE = """
accum bp_v2 checkpoint clear devices dim embedding_lookup export export_keys_and_scores
get_slot_variables get_trainable_by_name init_size initializer key_dtype kv_creator
load_from_file_system load_from_file_system_with_restore_function lookup name partition_fn remove
restrict restrict_policy save_to_file_system shard_num shared_name short_file_name size size_ops
tables trainable trainable_store upsert value_dtype verify_embedding_param_weights
verify_embedding_weights
"""
OF_A_SHARD = """
accum clear export insert key_dtype load_from_file_system lookup name remove resource_handle
save_to_file_system saveable size value_dtype
"""


def printed(program, *arguments, env=LEGACY):
    out = python(PROGRAMS / "tfra" / program, *arguments, env=env).stdout
    return json.loads(out.splitlines()[-1])


def recorded(name):
    return json.loads((DATA / f"{name}.json").read_text())


def test_each_public_name_works_or_names_its_remedy():
    variable = v1.Variable()
    for owner, names in ((v1, PUBLIC), (variable, OF_A_VARIABLE), (variable.tables[0], OF_A_SHARD)):
        for name in names.split():
            try:
                functools.reduce(getattr, name.split("."), owner)
            except AttributeError as error:
                assert str(error).endswith(". See docs/migrating.md."), name


@pytest.mark.slow
def test_every_stock_optimizer_gives_tfras_rows():
    ours, theirs = printed("tfra_training.py", "unused"), recorded("tfra_training")
    # Eagerly, TFRA starts these accumulators at zero, and not as the optimizer says.
    for name in ("AdagradDA", "ProximalAdagrad"):
        theirs[f"{name} eagerly"] = theirs[f"{name} in_a_session"]
    for name in ("Adagrad", "Ftrl"):
        theirs[f"keras.{name} eagerly"] = theirs[f"{name} in_a_session"]
    assert len(ours) == 56
    for case, rows in ours.items():
        if case.count(".") == 1:  # In a session, TFRA's rows stay as they are under these.
            case = case.replace("in_a_session", "eagerly")
        np.testing.assert_allclose(rows, theirs[case], 1e-4, 1e-5, err_msg=case)


@pytest.mark.slow
def test_tfras_checkpoints_resume():
    ours = printed("tfra_checkpoints.py", DATA / "tfra_checkpoints")
    for name, values in recorded("tfra_checkpoints").items():
        np.testing.assert_allclose(ours[name], values, 1e-4, 1e-5, err_msg=name)


@pytest.mark.slow
def test_the_keras_demo_is_served_without_gradpipe(tmp_path):
    expected = {}
    for legacy in "01":
        folder = tmp_path / legacy
        scores = printed("tfra_demo.py", folder, env={"TF_USE_LEGACY_KERAS": legacy})
        expected |= {str(folder / name): values for name, values in scores.items()}
    program = """import tensorflow as tf
request = {"user": tf.constant([2**40, 1, 99], tf.int64), "movie": tf.constant(list("aab"))}
models = [tf.saved_model.load(path) for path in sys.argv[1:]]
answers = [model.signatures["serving_default"](**request) for model in models]
print([x.numpy().tolist() for answer in answers for x in answer.values()])"""
    served = json.loads(python("-c", WITHOUT_GRADPIPE + program, *expected).stdout)
    close(served, list(expected.values()), 1e-4, 1e-5)


def test_a_frozen_layer_keeps_its_rows_and_its_first_value():
    layer = v1.keras.layers.Embedding(2, tf.int32, initializer=[1.0, 2.0], max_norm=5.0)
    layer.params.upsert([5], [[6.0, 8.0]])
    static = gk.to_static(layer)
    layer.params.clear()
    close(static(tf.constant([[5, 6]])), [[[3, 4], [1, 2]]])


def test_upsert_refuses_values_of_another_shape():
    table = v1.Variable(dim=2)
    for keys, values in (([1, 2], [1.0, 2, 3, 4]), ([[1, 2]], np.ones((2, 2))), ([1], [[1.0]])):
        with pytest.raises(tf.errors.InvalidArgumentError, match="Expected shape"):
            table.upsert(keys, values)
    table.upsert(1, [1.0, 2.0])
    assert table.size() == 1


def test_a_finalized_graph_gives_the_size_again(graph_mode):
    table = v1.get_variable("t", tf.string)
    fill, _ = table.upsert("a", [1.0]), table.size()
    with tf1.train.MonitoredSession() as session:
        session.run(fill)
        assert session.run(table.size()) == 1


def test_accum_adds_changes_only_where_a_row_is_as_it_was_read():
    table = v1.Variable()
    table.upsert([1, 2], [[10.0], [20.0]])
    old, new = np.ones((5, 1)), [[3.0], [4.0], [5.0], [6.0], [7.0]]
    table.accum([1, 1, 2, 3, 4], old, new, [True, True, False, True, False])
    keys, values = table.tables[0].export()
    same(keys, [1, 2, 4])
    same(values, [[15], [20], [7]])


@pytest.mark.parametrize("dtype", [tf.int32, tf.int64])
def test_a_table_of_integers_is_exact(dtype):
    table = v1.Variable(value_dtype=dtype, dim=2, initializer=tf1.constant_initializer(-3))
    table.tables[0].insert([7], [[dtype.min, dtype.max]])
    assert table.lookup([7, 8]).numpy().tolist() == [[dtype.min, dtype.max], [-3, -3]]
    assert table.tables[0].lookup([8], tf.constant(0, dtype)).numpy().tolist() == [[0, 0]]


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_ragged_lookups(combiner):
    table, matrix = v1.Variable(dim=2), np.arange(8, dtype="f4").reshape(4, 2)
    table.upsert(range(4), matrix)
    ids = tf.ragged.constant([[1, 3], [], [2], []], tf.int64)
    weights = tf.ragged.constant([[2.0, 0.5], [], [3.0], []])
    stock = tf.nn.safe_embedding_lookup_sparse(matrix, ids, weights, combiner)
    close(v1.safe_embedding_lookup_sparse(table, ids, weights, combiner), stock)
    close(v1.embedding_lookup_sparse(table, ids, weights, combiner=combiner), stock[:3])


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(
    ("kind", "status", "kept"),
    [
        (v1.TimestampRestrictPolicy, [2, 3, 3], [2, 3]),
        (v1.FrequencyRestrictPolicy, [2, 3, 1], [1, 2]),
    ],
)
def test_a_policy_is_told_of_uses(kind, status, kept, by_hand):
    table = v1.Variable(restrict_policy=None if by_hand else kind)
    policy = kind(table) if by_hand else table.restrict_policy
    for ids in ([1, 2, 2], [1, 2], [2, 3]):
        policy.apply_update(ids)
    table.upsert([1, 2, 3], np.ones((3, 1))) if by_hand else None
    same(policy.status.export()[1][:, 0], status)
    policy.apply_restriction(2, trigger=3)
    assert table.size() == 3
    policy.apply_restriction(2)
    same([table.export()[0], policy.status.export()[0]], [kept, kept])


class KeepsFrequent(v1.RestrictPolicy):
    def __init__(self, var):
        super().__init__(var)
        self.counts = v1.Variable(value_dtype=tf.int32, name="counts", trainable=False)

    def apply_update(self, ids):
        return self.counts.upsert(ids, self.counts.lookup(ids) + 1)

    def apply_restriction(self, num_reserved, **kwargs):
        keys, counts = self.counts.export()
        order = tf.argsort(counts[:, 0], direction="DESCENDING")
        return self.var.remove(tf.gather(keys, order[num_reserved:]))


@pytest.mark.parametrize("mode", ["eager", "traced", "session"])
def test_a_policy_of_ones_own(mode, request):
    if mode == "session":
        request.getfixturevalue("graph_mode")
    table, optimizer = v1.Variable(restrict_policy=KeepsFrequent), trainer(SGD, 1.0)

    def train(ids):
        def loss():
            return tf.reduce_sum(v1.embedding_lookup(table, ids))

        return optimizer.minimize(loss, var_list=[table.saveable])

    run = tf1.Session().run if mode == "session" else lambda result: result
    step = tf.function(lambda ids: (train(ids), None)[1]) if mode == "traced" else train
    for ids in ([1, 2, 2, 2], [1, 3]):
        run(step(tf.constant(ids, tf.int64)))
    same(run(table.restrict_policy.counts.lookup([1, 2, 3]))[:, 0], [2, 1, 1])
    run(table.restrict(1))
    assert table.table.keys().tolist() == [1]


@pytest.mark.parametrize("form", ["store", "callable", "tape", "shadow", "keras 3"])
def test_the_forms_of_an_eager_step(form, tmp_path):
    table, ids = v1.Variable(initializer=1.0), tf.constant([5], tf.int64)
    kinds = tf.keras.optimizers if form == "keras 3" else tf_keras.optimizers.legacy
    optimizer = v1.DynamicEmbeddingOptimizer(kinds.SGD(0.25))
    shadow = v1.shadow_ops.ShadowVariable(table)

    def loss():
        lookup = v1.shadow_ops.embedding_lookup if form == "shadow" else v1.embedding_lookup
        return tf.reduce_sum(lookup(shadow if form == "shadow" else table, ids, name="rows"))

    with tf.GradientTape() as tape:
        value = loss()
    if form == "keras 3":
        optimizer.apply_gradients([(tape.gradient(value, shadow), shadow)])
    elif form == "tape":
        optimizer.minimize(value, [table.get_trainable_by_name("rows")], tape=tape)
    elif form == "callable":
        optimizer.minimize(loss, lambda: [shadow])
    else:
        optimizer.minimize(loss, [table.trainable_store["rows"]])
    assert table.lookup(5) == 0.75
    saved = {"table": shadow if form == "shadow" else table}
    path = tf.train.Checkpoint(**saved).save(tmp_path / "model")
    table.clear()
    tf.train.Checkpoint(**saved).restore(path).assert_consumed()
    assert table.lookup(5) == 0.75
