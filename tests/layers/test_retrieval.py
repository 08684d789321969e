"""A layer's weight as a matrix, its best rows and its negatives: live, in graphs and exported."""

import threading

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import torch
from feature_models import names
from rig import close, same

import gradpipe as gp
import gradpipe.tensorflow as gk
import gradpipe.torch as gt
from gradpipe.engine import local_tables
from gradpipe.layers import retrieval

COUNT = 300
IDS = {
    "int64": np.arange(COUNT) * 7 - 500,
    "uint64": np.arange(COUNT, dtype="u8") * np.uint64(2**64 // COUNT),
    "string": np.array(sorted(f"é{n}" for n in range(COUNT)), object),
}
RNG = np.random.default_rng(0)
MATRIX = RNG.normal(size=(COUNT, 4)).astype("f4")
QUERIES = RNG.normal(size=(5, 4)).astype("f4")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(retrieval, "_BLOCK_FLOATS", 200)
    monkeypatch.setattr(retrieval, "_QUERIES_AT_ONCE", 3)
    monkeypatch.setattr(retrieval, "_FEW_QUERIES", 2)  # So five queries take both ways.


def plain(tensor):
    array = tensor.detach().numpy() if isinstance(tensor, torch.Tensor) else np.array(tensor)
    if array.dtype != object:
        return array
    texts = [text.decode() if isinstance(text, bytes) else text for text in array.flat]
    return np.array(texts, object).reshape(array.shape)


def call(front, function):
    return tf.nest.map_structure(
        plain, (tf.function(function) if front == "traced" else function)()
    )


def layer_of(front, ids=IDS["int64"], **options):
    order = np.random.default_rng(1).permutation(COUNT)
    kind = names(front).DynamicEmbedding
    return kind.from_pretrained(MATRIX[order], ids[order], freeze=False, **options)


def best_of(matrix, k, barred=()):
    scores = QUERIES @ matrix.T
    for query, columns in enumerate(barred):
        scores[query, columns] = -np.inf
    order = np.argsort(-scores, kind="stable")[:, :k]
    return np.take_along_axis(scores, order, 1), order


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", IDS)
def test_top_k_equals_numpys(front, kind, static):
    ids = IDS[kind]
    limited = MATRIX / np.maximum(np.linalg.norm(MATRIX, axis=1, keepdims=True) / 2, 1)
    tops = best_of(limited, 3)[1]
    padding = tops[0, 0]
    layer = layer_of(front, ids, max_norm=2, padding_id=ids[padding])
    layer = names(front).to_static(layer) if static else layer
    uneven = [row[:size].tolist() for row, size in zip(tops, [2, 0, 3, 1, 0], strict=True)]
    cases = [
        (None, [[]] * 5),
        (ids[tops[:, 0]], [tops[:, 0].tolist()] * 5),
        (ids[tops], tops.tolist()),
        ([[*ids[row].tolist(), None] for row in uneven], uneven),
    ]
    for exclude, barred in cases:
        scores, found = call(front, lambda given=exclude: layer.top_k(QUERIES, 20, exclude=given))
        expected, order = best_of(limited, 20, [[*row, padding] for row in barred])
        close(scores, expected, atol=1e-5)
        same(found, ids[order])


@pytest.mark.parametrize("static", [False, True])
def test_top_k_at_the_edges(framework, static):
    module = names(framework)
    finish = module.to_static if static else lambda layer: layer
    layer = finish(layer_of(framework))
    assert layer.top_k(QUERIES, 1000)[1].shape == (5, COUNT)
    assert layer.top_k(QUERIES[0], 2)[1].shape == (2,)
    assert layer.top_k(QUERIES[None], 2)[0].shape == (1, 5, 2)
    assert layer.top_k(QUERIES[:0], 2)[1].shape == (0, 2)
    assert finish(module.DynamicEmbedding(4)).top_k(QUERIES, 2)[1].shape == (5, 0)
    with pytest.raises(ValueError, match="dim 4"):
        layer.top_k(np.ones((2, 3), "f4"), 1)
    with pytest.raises(ValueError, match=r"one\s+list"):
        layer.top_k(QUERIES, 1, exclude=[[1], [2, 3]])
    with pytest.raises(TypeError, match="kind"):
        layer.top_k(QUERIES, 1, exclude=["a"])


def test_equal_scores_go_by_id_whatever_the_tables_history():
    same(layer_of("torch").top_k(np.zeros((2, 4)), 9)[1], [IDS["int64"][:9]] * 2)


@pytest.mark.parametrize("storage", ["disk", "bfloat16", "catch_up"])
def test_top_k_reads_what_a_lookup_reads(storage, tmp_path):
    options = {
        "disk": {"storage": gp.OnDisk(tmp_path, 1000)},
        "bfloat16": {"row_dtype": "bfloat16"},
        "catch_up": {"catch_up": True},
    }
    layer = layer_of("torch", **options[storage])
    optimizer = gt.Optimizer(torch.optim.AdamW(layer.parameters(), 0.3), model=layer)
    for step in range(4):
        layer.table.remove(IDS["int64"][step::40])
        layer(IDS["int64"][step::9]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        ids = layer.table.keys()
        expected, order = best_of(layer.table.lookup(ids), 7)
        scores, found = layer.top_k(QUERIES, 7)
        close(scores.detach(), expected, atol=1e-5)
        same(found, ids[order])


@pytest.mark.parametrize("method", ["all_rows", "top_k"])
def test_a_loss_on_the_matrix_trains_as_a_stock_one(front, method):
    stock = torch.tensor(MATRIX, requires_grad=True)
    for _ in range(3):
        scores = torch.tensor(QUERIES) @ stock.T
        chosen = scores if method == "all_rows" else scores.topk(6).values
        stock = stock - 0.1 * torch.autograd.grad(chosen.logsumexp(1).sum(), stock)[0]
    layer = layer_of(front)
    queries = torch.tensor(QUERIES) if front == "torch" else tf.constant(QUERIES)

    def scores_of(transposed):
        if method == "top_k":
            return layer.top_k(queries, 6)[0]
        return queries @ transposed(layer.all_rows()[1])

    def torch_step():
        scores_of(torch.t).logsumexp(1).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def keras_step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.reduce_logsumexp(scores_of(tf.transpose), 1))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    if front == "torch":
        optimizer = gt.Optimizer(torch.optim.SGD(layer.parameters(), 0.1), model=layer)
    else:
        optimizer = gk.Optimizer(keras.optimizers.SGD(0.1))
    step = {"torch": torch_step, "eager": keras_step, "traced": tf.function(keras_step)}[front]
    for _ in range(3):
        step()
    close(layer.table.lookup(IDS["int64"]), stock.detach(), atol=1e-5)


def test_a_graph_reads_the_table_as_it_is_when_it_runs():
    features = gk.DynamicFeatures({"item": gp.Field(1, kind="string")})

    @tf.function
    def read():
        best = features.top_k("item", [[1.0]], 1)[1]
        return features.all_rows("item")[0], best, features.sample("item", 30)

    for count in (1, 2):
        features.tables["item"].upsert([f"id {count}"], [[count]])
        ids, best, drawn = map(plain, read())
        assert set(drawn) == set(ids) and len(ids) == count and best == [[f"id {count}"]]
    undeclared = gk.DynamicEmbedding(1)
    traced = tf.function(undeclared.all_rows)
    traced()
    undeclared.table.upsert(["a"], [[1]])
    with pytest.raises(tf.errors.OpError, match="kind='string'"):
        traced()
    with pytest.raises(KeyError, match=r"\['item'\]"):
        features.top_k("itme", [[1.0]], 1)


@pytest.mark.parametrize("by", ["uniform", "frequency"])
def test_samples(front, by, tmp_path):
    table = gp.Table(1, rule=gp.rules.SGD(1), eviction="lfu")
    for ids in ([0, 1, 2, 3], [0, 2, 3], [0, 3], [3]):
        table.apply_gradients(ids, np.ones((len(ids), 1)))
    table.save(tmp_path)

    def two_draws(table):
        (torch.manual_seed if front == "torch" else keras.utils.set_random_seed)(3)
        layer = names(front).DynamicEmbedding(1, table=table, padding_id=0)
        draw = lambda: layer.sample(7000, by=by)  # noqa: E731
        draw = tf.function(draw) if front == "traced" else draw
        return plain(draw()), plain(draw())

    first, second = two_draws(table)
    shares = [0, 1 / 3, 1 / 3, 1 / 3] if by == "uniform" else [0, 1 / 7, 2 / 7, 4 / 7]
    close(np.bincount(first) / 7000, shares, 0.1, 0)
    assert (first != second).any()
    same(two_draws(gp.Table.load(tmp_path)), (first, second))


def test_what_cannot_be_sampled(framework):
    kind = names(framework).DynamicEmbedding
    with pytest.raises(ValueError, match="no rows"):
        kind.from_pretrained([[1.0]], padding_id=0).sample(1)
    with pytest.raises(ValueError, match="eviction='lfu'"):
        kind(1).sample(1, by="frequency")
    layer = layer_of(framework)
    with pytest.raises(RuntimeError, match=r"layer\.sample"):
        if framework == "torch":
            torch.jit.trace(lambda x: x + layer.table.sample(1).item(), torch.zeros(1))
        else:
            tf.function(lambda: layer.table.sample(1))()


@pytest.mark.parametrize("method", ["all_rows", "top_k"])
def test_other_threads_look_up_meanwhile(method, monkeypatch):
    layer = layer_of("torch")
    gather_rows = local_tables.gather_rows
    answered = []

    def with_a_request(*arguments):
        if threading.current_thread() is threading.main_thread():
            request = threading.Thread(target=lambda: answered.append(layer([-500])))
            request.start()
            request.join(20)
            assert not request.is_alive()
        return gather_rows(*arguments)

    monkeypatch.setattr(local_tables, "gather_rows", with_a_request)
    layer.all_rows() if method == "all_rows" else layer.top_k(QUERIES, 3)
    same(answered[0].detach(), MATRIX[:1])


class TorchRetrieval(torch.nn.Module):
    def __init__(self, items):
        super().__init__()
        self.items = items

    def forward(self, queries, seen):
        return *self.items.top_k(queries, 4, exclude=seen), *self.items.all_rows()


class KerasRetrieval(keras.Model):
    def __init__(self, items):
        super().__init__()
        self.items = items

    def call(self, given):
        return *self.items.top_k(given[0], 4, exclude=given[1]), *self.items.all_rows()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["export", "strict export", "onnx", "saved model", "keras onnx"])
def test_retrieval_exports(form, tmp_path):
    ids = IDS["int64"]
    seen = best_of(MATRIX, 2)[1]
    given = QUERIES, ids[seen]
    in_keras = form in ("saved model", "keras onnx")
    layer = layer_of("eager" if in_keras else "torch", padding_id=ids[5])
    if in_keras:
        model = KerasRetrieval(layer)
        model(given)
        static = gk.to_static(model)
        signature = [(tf.TensorSpec([None, 4]), tf.TensorSpec([None, None], tf.int64))]
        kind = "onnx" if form == "keras onnx" else "tf_saved_model"
        static.export(str(tmp_path / "model"), kind, False, signature)
    else:
        static = gt.to_static(TorchRetrieval(layer))
        example = torch.ones(2, 4), torch.zeros(2, 2, dtype=torch.int64)
        shapes = [{0: torch.export.Dim("batch")}] * 2
    if form == "onnx":
        torch.onnx.export(static, example, tmp_path / "model", dynamic_shapes=shapes, dynamo=True)
    if "onnx" in form:
        session = onnxruntime.InferenceSession(tmp_path / "model")
        results = session.run(
            None, dict(zip([x.name for x in session.get_inputs()], given, strict=True))
        )
    elif in_keras:
        loaded = tf.saved_model.load(str(tmp_path / "model"))
        results = loaded.serve(given)
    else:
        program = torch.export.export(
            static, example, dynamic_shapes=shapes, strict="strict" in form
        )
        results = program.module()(*map(torch.tensor, given))
    scores, order = best_of(MATRIX, 4, [[*row, 5] for row in seen])
    expected = scores, ids[order], np.delete(ids, 5), np.delete(MATRIX, 5, 0)
    for result, wanted in zip(results, expected, strict=True):
        close(plain(result), wanted, atol=1e-5)
