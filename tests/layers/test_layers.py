"""Bags, fields, padding and kinds of id, in both frameworks, against NumPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from rig import close, make, same, zeros_table

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt

MATRIX = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)
BAGS, WEIGHTS = [[1, 2, 1], [], [0, 4], [0]], [[0.5, 2.0, 1.0], [], [3.0, 1.5], [2.0]]


def names(front):
    return gt if front == "torch" else gk


def filled(offset=0):
    table = zeros_table(3)
    table.upsert(range(6), MATRIX + offset)
    return table


def train(front, layer, call, upstream, extra=None, training=True):
    """SGD at rate 1 on ``sum(call(layer, extra) * upstream)``: the output and extra's gradient."""
    upstream = np.float32(upstream)
    if front == "torch":
        optimizer = gt.Optimizer(
            torch.optim.SGD(layer.parameters(), lr=1), model=layer.train(training)
        )
        extra = None if extra is None else torch.tensor(extra, requires_grad=True)
        out = call(layer, extra)
        (out * torch.tensor(upstream)).sum().backward()
        optimizer.step()
        return out.detach().numpy(), None if extra is None else extra.grad.numpy()
    optimizer, variables = gk.Optimizer(keras.optimizers.SGD(1.0)), layer.trainable_variables
    watched = tf.Variable(0.0 if extra is None else extra)

    def step():
        with tf.GradientTape() as tape:
            out = call(lambda *a: layer(*a, training=training), None if extra is None else watched)
            loss = tf.reduce_sum(out * upstream)
        *grads, extra_grad = tape.gradient(loss, [*variables, watched])
        optimizer.apply(grads, variables)
        return out, None if extra is None else tf.convert_to_tensor(extra_grad)

    return tf.nest.map_structure(np.array, (tf.function(step) if front == "traced" else step)())


def reference(front, combiner, weights, padding, max_norm, upstream):
    """By dense autograd in float64: the output, the new matrix and the weights' gradient."""
    matrix = torch.tensor(MATRIX, dtype=torch.float64)
    if max_norm and front == "torch":  # The stock layer limits the rows that it reads, in place.
        read = torch.tensor([id for bag in BAGS for id in bag])
        torch.nn.functional.embedding(read, matrix, max_norm=max_norm)
        max_norm = None
    matrix.requires_grad_()
    weights = torch.tensor(weights, dtype=torch.float64, requires_grad=True)
    rows = (
        matrix * (max_norm / matrix.norm(dim=1, keepdim=True)).clamp(max=1) if max_norm else matrix
    )
    each, out = iter(weights), []
    for bag in BAGS:
        pairs = [(w, rows[i]) for i, w in zip(bag, each, strict=False) if i != padding]
        total = {
            "sum": 1,
            "mean": sum(w for w, _ in pairs),
            "sqrtn": sum(w * w for w, _ in pairs) ** 0.5,
        }
        out.append(sum(w * row for w, row in pairs) / total[combiner] if pairs else matrix[0] * 0)
    out = torch.stack(out)
    (out * torch.tensor(upstream)).sum().backward()
    return out.detach(), (matrix - matrix.grad).detach(), weights.grad


@pytest.mark.slow
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize(
    ("weighted", "padding", "max_norm"),
    [
        (None, None, None),
        (None, 0, None),
        ("fixed", 0, None),
        ("learned", 0, None),
        (None, None, 0.8),
    ],
)
def test_bags(front, combiner, weighted, padding, max_norm):
    layer = names(front).DynamicEmbeddingBag(
        3, table=filled(), combiner=combiner, padding_id=padding, max_norm=max_norm
    )
    flat, upstream = [w if weighted else 1.0 for bag in WEIGHTS for w in bag], MATRIX[:4] + 1

    def call(layer, weights):
        if front == "torch":
            weights = torch.tensor(flat) if weighted == "fixed" else weights
            return layer(torch.tensor([1, 2, 1, 0, 4, 0]), torch.tensor([0, 3, 3, 5]), weights)
        ids = tf.ragged.constant(BAGS)
        return layer(
            ids, ids.with_values(flat if weights is None else weights) if weighted else None
        )

    out, weight_grads = train(front, layer, call, upstream, flat if weighted == "learned" else None)
    expected = reference(front, combiner, flat, padding, max_norm, upstream)
    close(out, expected[0])
    close(layer.table.lookup(range(6)), expected[1])
    if weighted == "learned":
        close(weight_grads, expected[2])


def test_every_form_of_bag_input_agrees():
    expected = reference("torch", "mean", [1.0] * 6, 0, None, MATRIX[:4])[0]
    padded = np.array([bag + [0] * (3 - len(bag)) for bag in BAGS])
    bag = gt.DynamicEmbeddingBag(3, table=filled(), padding_id=0)
    closed = gt.DynamicEmbeddingBag(3, table=filled(), padding_id=0, include_last_offset=True)
    jagged = torch.nested.nested_tensor([torch.tensor(b).long() for b in BAGS], layout=torch.jagged)
    with torch.no_grad():
        outputs = [bag(BAGS), bag(padded), bag(torch.tensor(padded).int()), bag(jagged)]
        outputs.append(closed(jagged.values(), jagged.offsets()))
    bag, ragged = gk.DynamicEmbeddingBag(3, table=filled(), padding_id=0), tf.ragged.constant(BAGS)
    outputs += [bag(BAGS), bag(padded), bag(ragged), bag(ragged.to_sparse()), bag(padded[None])[0]]
    for output in outputs:
        close(output, expected)


@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, 9], [0, -1], [[0]], [0.0]])
def test_bad_offsets_are_refused(offsets):
    with pytest.raises((TypeError, ValueError), match="offsets"):
        gt.DynamicEmbeddingBag(2)(torch.arange(4), torch.tensor(offsets))


@pytest.mark.parametrize("max_norm", [None, 1e3])
@pytest.mark.parametrize("as_dict", [False, True])
def test_a_collection_keeps_its_fields_apart(front, as_dict, max_norm):
    tables = {"user": filled(), "type": filled(10)}
    layer = names(front).DynamicEmbeddingCollection(
        list(tables), 3, tables=tables, max_norm=max_norm, padding_id=5
    )
    ids, upstream = np.array([[1, 1], [1, 2], [5, 3]]), np.arange(18).reshape(3, 2, 3)
    given = {"type": ids[:, 1], "user": ids[:, 0]} if as_dict else ids
    out, _ = train(front, layer, lambda layer, _: layer(given), upstream)
    close(out, np.stack([MATRIX[ids[:, 0]] * [[1], [1], [0]], MATRIX[ids[:, 1]] + 10], axis=1))
    close(layer.tables["user"].lookup([1, 5]), [MATRIX[1] - upstream[:2, 0].sum(axis=0), MATRIX[5]])
    close(layer.tables["type"].lookup([1, 2, 3]), MATRIX[1:4] + 10 - upstream[:, 1])
    with pytest.raises(ValueError, match="there are 2 fields"):
        layer(np.zeros((4, 3), np.int64))


def test_many_fields_on_threads_match_separate_layers():
    fields = [f"f{i}" for i in range(12)]
    together = gt.DynamicEmbeddingCollection(fields, 16, seed=3)
    ids = np.random.default_rng(0).integers(3000, size=(4000, 12))
    upstream = np.random.default_rng(1).normal(size=(4000, 12, 16))
    out, _ = train("torch", together, lambda layer, _: layer(ids), upstream)
    assert len({table._store.seed for table in together.tables.values()}) == 12
    for i in (0, 11):
        table = together.tables[fields[i]]
        alone = gt.DynamicEmbedding(16, seed=table._store.seed)
        same(
            train("torch", alone, lambda layer, _, i=i: layer(ids[:, i]), upstream[:, i])[0],
            out[:, i],
        )
        same(alone.table.lookup(range(3000)), table.lookup(range(3000)))


@pytest.mark.parametrize(
    "ids",
    [
        np.array([[3, -4], [3, 3]], np.int32),
        np.array([[3, 2**64 - 1], [3, 3]], np.uint64),
        [[3, 2**64 - 1], [3, 3]],
        [["a", "é\0"], ["a", "a"]],
        np.array([["a", ""], ["a", "a"]]),
    ],
    ids=["int32", "uint64", "large list", "string list", "NumPy strings"],
)
def test_kinds_of_id(front, ids):
    layer = names(front).DynamicEmbedding(2, initializer=1.0)
    out, _ = train(front, layer, lambda layer, _: layer(ids), np.ones((2, 2, 2)))
    same(out, np.ones((2, 2, 2)))
    assert layer.table.keys().tolist() == sorted(ids[0])
    same(layer.table.lookup(list(ids[0])), [[-2, -2], [0, 0]])


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_all_padding_changes_no_row(front, max_norm):
    layer = names(front).DynamicEmbedding(2, padding_id="", max_norm=max_norm)
    out, _ = train(front, layer, lambda layer, _: layer(["", ""]), np.ones((2, 2)))
    assert not out.any()
    assert len(layer.table) == 0


def test_in_evaluation_only_ids_with_rows_get_a_gradient(front):
    layer = names(front).DynamicEmbedding(3, table=filled())
    upstream = np.array([[0.0] * 3, [1.0] * 3])  # With a gradient for 9, the step would be refused.
    train(front, layer, lambda layer, _: layer(np.array([9, 1])), upstream, training=False)
    assert 9 not in layer.table
    close(layer.table.lookup([1]), MATRIX[1:2] - 1)


def test_layers_that_share_a_table_update_it_once(front):
    table = zeros_table()
    rig = make(front, [gp.GlobalNormClip(99)], {"a": table, "b": table})
    assert rig.step(a=([1], [3]), b=([1], [4])).global_norm == 7
    assert (table.lookup([1]), table.stats().updates) == (-7, 1)


def test_global_seeding_works_and_two_tables_differ(framework):
    def rows():
        (torch.manual_seed if framework == "torch" else keras.utils.set_random_seed)(1)
        layers = [names(framework).DynamicEmbedding(4) for _ in range(2)]
        return [layer.table.lookup([1], training=True) for layer in layers]

    with torch.no_grad():
        (a, b), again = rows(), rows()
    same([a, b], again)
    assert (a != b).all()


def test_bad_layer_input(framework):
    module = names(framework)
    floats = torch.ones(2) if framework == "torch" else tf.ones(2)
    with pytest.raises(TypeError, match="ids are float32"):
        module.DynamicEmbedding(2)(floats)
    with pytest.raises(ValueError, match="the table has dim 3"):
        module.DynamicEmbedding(2, table=filled())
    with pytest.raises(ValueError, match="max_rows cannot be combined with table="):
        module.DynamicEmbedding(3, table=filled(), max_rows=5)
    with pytest.raises(TypeError, match=r"maxrows is not an argument.* max_rows"):
        module.DynamicEmbedding(3, maxrows=5)
    with pytest.raises(ValueError, match="max_norm is -1"):
        module.DynamicEmbedding(3, max_norm=-1)
    with pytest.raises(ValueError, match="distinct names"):
        module.DynamicEmbeddingCollection(["a", "a"], 3)


def test_average_gradients(framework):
    if framework == "torch":
        dense, parameter = torch.tensor, lambda: torch.zeros(3, 1)

        def sparse(ids, rows):
            return torch.sparse_coo_tensor([ids], rows, (3, 1), check_invariants=True)
    else:
        dense, parameter = tf.constant, lambda: tf.Variable(tf.zeros((3, 1)))

        def sparse(ids, rows):
            return tf.IndexedSlices(tf.constant(rows), tf.constant(ids), [3, 1])

    ones, parameters = [[2.0]] * 3, [parameter() for _ in range(4)]
    first = [sparse([0, 0], ones[:2]), sparse([1], ones[:1]), None, None]
    second = [sparse([2], ones[:1]), dense(ones), dense(ones), None]
    means = names(framework).average_gradients(
        [zip(g, parameters, strict=True) for g in (first, second)]
    )
    assert all(p is q for (_, p), q in zip(means, parameters, strict=True))
    rows = means[0][0].values() if framework == "torch" else means[0][0].values
    same(rows, [[2], [1]])
    same([means[1][0], means[2][0]], [[[1], [2], [1]], [[1], [1], [1]]])
    assert means[3][0] is None
    with pytest.raises(ValueError, match="same parameters"):
        names(framework).average_gradients([means, means[:1]])


def test_a_batch_of_no_bags_or_no_examples(front):
    bag, fields = (
        names(front).DynamicEmbeddingBag(2),
        names(front).DynamicEmbeddingCollection(["a"], 2),
    )
    for layer, shape in ((bag, (0, 2)), (fields, (0, 1, 2))):
        out, _ = train(front, layer, lambda f, _: f(np.zeros((0, 1), np.int64)), np.zeros(shape))
        assert out.shape == shape
