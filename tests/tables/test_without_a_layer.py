"""What retrieval models and other frameworks need of a table."""

import numpy as np
import pytest
import torch
from feature_models import evaluate, names, trainer
from rig import close, contents, make, same

import gradpipe as gp

IDS = {"int64": [9, -4, 2], "uint64": np.uint64([2**63, 1, 5]), "string": ["b", "é", "a"]}
MATRIX = np.float32([[3, 4], [0.3, 0.4], [1, 0]])


def as_list(ids):
    return [id.decode() if isinstance(id, bytes) else id for id in np.array(ids).tolist()]


@pytest.mark.parametrize("kind", IDS)
def test_all_rows_are_what_the_layer_reads(framework, kind):
    ids, module = IDS[kind], names(framework)
    layer = module.DynamicEmbedding.from_pretrained(MATRIX, ids, max_norm=1, padding_id=ids[2])
    features = module.DynamicFeatures({"item": gp.Field(table=layer.table)})
    order = np.argsort(ids[:2])
    for each in (layer, module.to_static(layer)):
        found, rows = each.all_rows()
        assert as_list(found) == as_list(np.array(ids[:2])[order])
        close(rows, np.array([[0.6, 0.8], [0.3, 0.4]])[order])
    for each in (features, module.to_static(features)):
        found, rows = each.all_rows("item")
        assert as_list(found) == as_list(np.sort(ids))
        same(rows, MATRIX[np.argsort(ids)])
    assert tuple(module.DynamicEmbedding(2).all_rows()[1].shape) == (0, 2)


def test_from_pretrained_is_frozen_unless_told(framework):
    kind = names(framework).DynamicEmbeddingBag
    frozen = kind.from_pretrained(MATRIX, combiner="sum")
    same(evaluate(frozen, [[0, 2]]), [[4, 4]])
    assert not (frozen.weight.requires_grad if framework == "torch" else frozen.trainable_weights)
    layer = kind.from_pretrained(MATRIX, freeze=False, combiner="sum")
    trainer(framework, layer)(np.array([[0, 2]]), [[1, 1]])
    same(layer.table.lookup(range(3)), MATRIX - np.c_[[1, 0, 1]].astype("f4"))
    with pytest.raises(ValueError, match="one row for each id"):
        kind.from_pretrained(MATRIX, [1, 2])


@pytest.mark.parametrize("strings", [False, True])
def test_samples_are_uniform_and_follow_a_seed(strings, tmp_path):
    table, ids = gp.Table(1), np.arange(300) * 7
    with pytest.raises(ValueError, match="no rows"):
        table.sample(1)
    ids = ids.astype(str) if strings else ids
    table.upsert(ids, np.zeros((300, 1)))
    table.sample(1)
    table.remove(ids[100:])
    drawn, counts = np.unique(table.sample(100_000, seed=0), return_counts=True)
    same(drawn, table.keys())
    assert ((counts - 1000) ** 2 / 1000).sum() < 150  # Chi-squared's 0.999 quantile, at 99.
    table.save(tmp_path)
    same(gp.Table.load(tmp_path).sample(50, seed=3), table.sample(50, seed=3))
    assert table.sample(50).tolist() != table.sample(50).tolist()
    assert table.sample(0).shape == (0,)


def test_usage():
    table = gp.Table(1, rule=gp.rules.SGD(1), max_rows=9, eviction="lfu")
    for ids in (["a", "b"], ["a"], ["a", "c"]):
        table.apply_gradients(ids, np.ones((len(ids), 1)))
    usage = table.usage([["a", "b"], ["c", "?"]])
    same(usage["last_update"], [[3, 1], [3, -1]])
    same(usage["score"], [[3, 1], [1, -1]])
    assert list(gp.Table(1).usage([1])) == ["last_update"]


def test_options_are_read_only_and_make_a_like_table():
    table = gp.Table(3, seed=5, min_count=2, ttl=9, initializer=gp.init.Uniform(-1, 1))
    assert (table.options.dim, table.options.ttl, table.options["min_count"]) == (3, 9, 2)
    with pytest.raises(AttributeError):
        table.options.ttl = 1
    first = table.lookup([1, 2], training=True)
    same(gp.Table(**table.options).lookup([1, 2], training=True), first)
    assert first.all()
    assert len(table) == 0


def test_apply_gradients_equals_the_stock_optimizer():
    table, rng = gp.Table(3, seed=0, rule=gp.rules.Adagrad(0.1)), np.random.default_rng(0)
    matrix = torch.tensor(table.lookup(range(9), training=True), requires_grad=True)
    rule = table.options.rule
    stock = torch.optim.Adagrad(
        [matrix], 0.1, eps=rule.eps, initial_accumulator_value=rule.initial_accumulator_value
    )
    for _ in range(20):
        ids = rng.integers(9, size=(4, 2))
        table.apply_gradients(ids, 2 * (table.lookup(ids, training=True) - 1))
        ((matrix[ids] - 1) ** 2).sum().backward()
        stock.step()
        stock.zero_grad()
    close(table.lookup(range(9)), matrix.detach(), 1e-4)


def test_apply_gradients_admits_and_evicts_as_a_layer_does():
    options = {"seed": 0, "rule": gp.rules.Adam(0.1), "min_count": 2, "max_rows": 5}
    table, rig = gp.Table(2, **options), make("torch", [], {"t": gp.Table(2, **options)})
    for ids in np.random.default_rng(0).integers(20, size=(10, 8)):
        table.apply_gradients(ids, grads := np.sin(ids[:, None] + [0, 1]))
        rig.step(t=(ids, grads))
    same(contents(table), contents(rig["t"]))
    with pytest.raises(ValueError, match="one row for each id"):
        table.apply_gradients([1, 2], np.ones((2, 3)))
    with pytest.raises(ValueError, match="no rule"):
        gp.Table(2).apply_gradients([1], [[1, 1]])
