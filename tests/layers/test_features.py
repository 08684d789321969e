"""DynamicFeatures against separate layers on plain lists, and against NumPy."""

import functools

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf
import torch
from containers import Jagged, KeyedJagged, for_lists, for_scalars, in_tensors
from feature_models import (
    EXAMPLES,
    KINDS,
    SETTINGS,
    WIDTH,
    Separate,
    SeparateInKeras,
    evaluate,
    fields,
    names,
    random_frame,
    tables,
    trainer,
)
from rig import close, same

import gradpipe as gp
import gradpipe.torch as gt


def check_training(front, frames):
    """``frames`` has each step's plain lists, and the same as the layer gets it."""
    ours, theirs, rng = tables(), tables(), np.random.default_rng(0)
    layer = names(front).DynamicFeatures(fields(ours))
    separate = Separate(theirs) if front == "torch" else SeparateInKeras(theirs)
    step = trainer(front, layer)
    reference = trainer("torch" if front == "torch" else "eager", separate)
    for plain, given in frames:
        upstream = rng.normal(size=(EXAMPLES, WIDTH)) / 10
        close(step(given, upstream), reference(plain, upstream), 1e-4, 1e-5)
    for name, table in ours.items():
        same(table.keys(), theirs[name].keys())
        close(table.lookup(table.keys()), theirs[name].lookup(table.keys()), 1e-4, 1e-5)
        assert len(table) > 2
    close(evaluate(layer, given), evaluate(separate, plain), 1e-4, 1e-5)


@pytest.mark.slow
def test_every_container_gives_the_rows_and_updates_of_separate_layers(front):
    def frames():
        rng = np.random.default_rng(1)
        for step in range(40):
            plain, given = random_frame(rng), {"unused": object()}
            for name, kind in KINDS.items():
                pooled = "combiner" in SETTINGS[name]
                ways = (for_lists if pooled else for_scalars)(plain[name], kind)
                ways = [*ways.values(), *in_tensors(front, plain[name], kind, pooled)]
                given[name] = ways[-step % len(ways)]
            weights = plain["relevance"]
            given["relevance"] = [weights, pa.array(weights, pa.list_(pa.float64()))][step % 2]
            yield plain, given

    check_training(front, frames())


@pytest.mark.slow
@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table,
        lambda table: table.to_batches()[0],
        lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
        pl.from_arrow,
    ],
    ids=["Arrow table", "Arrow batch", "pandas", "polars"],
)
def test_frames_are_read_by_name(framework, convert):
    def frames():
        rng = np.random.default_rng(2)
        for _ in range(4):
            plain = random_frame(rng)
            columns = {**plain, "hash": pa.array(plain["hash"], pa.uint64())}
            yield plain, convert(pa.table(dict(sorted(columns.items()), label=[0.5] * EXAMPLES)))

    check_training(framework, frames())


def counting(dim, ids):
    """Row ``n`` holds ``n + 1``."""
    table = gp.Table(dim, initializer=0.0)
    table.upsert(ids, np.repeat(np.arange(1, len(ids) + 1)[:, None], dim, 1))
    return table


def test_a_csv_file_with_blanks_as_pandas_reads_it(front, tmp_path):
    (tmp_path / "log.csv").write_text("label,site,year\n1,ab,1999\n0,,2001\n1,ab,\n")
    given = {"year": gp.Field(table=counting(1, [1999, 2001])), "site": 2}
    layer = names(front).DynamicFeatures(given, initializer=5.0)
    rows = trainer(front, layer)(pd.read_csv(tmp_path / "log.csv"), np.ones((3, 3)))
    same(rows, [[1, 5, 5], [2, 0, 0], [0, 5, 5]])
    same(layer.tables["site"].keys(), ["ab"])
    same(layer.tables["site"].lookup("ab"), [3, 3])
    same(layer.tables["year"].lookup(layer.tables["year"].keys()), [[0], [1]])
    assert (layer.dim, layer.fields) == (3, ("year", "site"))


def test_the_default_row_stands_for_what_has_no_row(front):
    given = {"a": gp.Field(1), "b": gp.Field(1, combiner="mean", padding_id="pad")}
    layer = names(front).DynamicFeatures(given, default_row=True, min_count=2, initializer=10.0)
    step = trainer(front, layer)
    frame = {"a": [1, None, 2], "b": [["x", None, "pad"], [], ["y"]]}
    same(step(frame, [[1, 1], [2, 8], [4, 2]]), np.zeros((3, 2)))
    assert [len(table) for table in layer.tables.values()] == [0, 0]
    frame = {"a": [1, None, 3], "b": [["x", "z"], ["pad"], [None]]}  # It admits 1 and "x".
    same(step(frame, np.zeros((3, 2))), [[-7, -3], [-7, 0], [-7, -3]])
    same(evaluate(layer, {"a": [1, 2], "b": [["x"], ["y"]]}), [[10, 10], [-7, -3]])


def test_missing_values_in_the_other_layers(framework):
    module, blanks = names(framework), pd.Series([7, None, 8], dtype="Int64")
    table = functools.partial(counting, 1, [7, 8, 0])  # A missing value is not id 0.
    same(evaluate(module.DynamicEmbedding(1, table=table()), blanks), [[1], [0], [2]])
    bag = module.DynamicEmbeddingBag(1, table=table())
    same(evaluate(bag, [[7, None, 8], [None], None]), [[1.5], [0], [0]])
    same(evaluate(bag, np.ma.array([[7, 0], [0, 8]], mask=[[0, 1], [0, 0]])), [[1], [2.5]])
    both = module.DynamicEmbeddingCollection(["ab", "c"], 1, initializer=1.0)
    frame = pd.DataFrame({"c": ["x", "y", None], "ab": blanks.astype(float)})
    rows = trainer(framework.replace("traced", "eager"), both)(frame, np.ones((3, 2, 1)))
    same(rows[..., 0], [[1, 1], [0, 1], [1, 0]])
    assert [table.keys().tolist() for table in both.tables.values()] == [[7, 8], ["x", "y"]]


def test_a_dict_of_outputs_has_sequences(framework):
    given = {"item": gp.Field(table=counting(2, [5, 6])), "seen": gp.Field(share="item")}
    layer = names(framework).DynamicFeatures(given, output="dict", padding_id=0)
    rows = evaluate(layer, {"item": np.array([6, 5]), "seen": np.array([[5, 6, 0], [6, 0, 0]])})
    same(rows["item"], [[2, 2], [1, 1]])
    same(rows["seen"][..., 0], [[1, 2, 0], [2, 0, 0]])
    uneven = layer({"item": [6, 5], "seen": pa.array([[5, 6], [6]])})["seen"]
    assert [np.array(x.tolist() if framework == "torch" else x)[:, 0].tolist() for x in uneven] == [
        [1, 2],
        [2],
    ]


def test_weights_get_a_gradient(framework):
    given = {"a": gp.Field(table=counting(1, [5, 6]), combiner="sum", weights="w"), "b": 1}
    layer, ids = names(framework).DynamicFeatures(given), {"a": np.array([[5, 6]]), "b": [1]}
    if framework == "torch":
        weights = torch.ones(1, 2, requires_grad=True)
        trainer("torch", layer)({**ids, "w": weights}, np.ones((1, 2)))
        same(weights.grad, [[1, 2]])
        return
    weights, ids = tf.Variable([[1.0, 1.0]]), {name: tf.constant(own) for name, own in ids.items()}

    def gradient():
        with tf.GradientTape() as tape:
            rows = layer({**ids, "w": weights * 1})
        return tape.gradient(rows, weights)

    same(gradient(), [[1, 2]])
    same(tf.function(gradient)(), [[1, 2]])


def test_torchrecs_batches():
    table = counting(1, [5, 6, 7])
    given = {"item": gp.Field(table=table), "seen": gp.Field(share="item", combiner="sum")}
    batch = KeyedJagged(
        seen=Jagged([[5, 6], [], [7]], [1, 0.5, 2]),
        other=Jagged([[1]]),
        item=Jagged([[7], [5], []]),
    )
    layer = gt.DynamicFeatures(given)
    for model in (layer, gt.to_static(layer)):
        same(evaluate(model, batch), [[3, 2], [1, 0], [0, 6]])
    bag = gt.DynamicEmbeddingBag(1, table=table, combiner="sum")
    same(evaluate(bag, batch.to_dict()["seen"]), [[2], [0], [6]])
    with pytest.raises(TypeError, match=r"batch\[name\]"):
        bag(batch)


@pytest.mark.parametrize(
    ("column", "error", "message"),
    [
        (pd.Series([1.5, 2]), ValueError, r"1\.5 is not a whole number.*Int64"),
        (pd.Series([2.0**53, 2]), ValueError, r"below 2\*\*53"),
        (pd.Series([1, 2], dtype="float32"), TypeError, "float32"),
        (pd.Series(pd.to_datetime(["2020-01-01 12:00"] * 2)), TypeError, "datetime"),
        (pa.array([{"x": 1}] * 2), TypeError, "struct"),
        ([1, "a"], TypeError, "int and str"),
        ([[1, 2], [3]], ValueError, "combiner"),
        (["a", "b"], TypeError, "int64"),
    ],
)
def test_an_unusable_column_is_named_and_changes_nothing(framework, column, error, message):
    layer = names(framework).DynamicFeatures({"good": 2, "bad": gp.Field(table=counting(1, [1]))})
    with pytest.raises(error, match=f"bad.*{message}"):
        layer({"good": ["x", "y"], "bad": column})
    layer({"good": [1, 2], "bad": [1, 2]})  # The kind of the first field's ids was still open.


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda f: f({"a": gp.Field()}), "a: the field has no width"),
        (lambda f: f({"a": gp.Field(share="b")}), "'b', which is not a field"),
        (lambda f: f({"a": gp.Field(share="b"), "b": gp.Field(share="a")}), "circle"),
        (lambda f: f({"a": 2, "b": gp.Field(3, share="a")}), "b: dim is 3"),
        (lambda f: f({"a": gp.Field(share="b", min_count=2)}), "takes no table"),
        (lambda f: f({"a": gp.Field(2, weights="w")}), "combiner"),
        (lambda f: f({"a": 2}, min_cuont=2), "min_cuont"),
        (lambda f: f({"a": 2}, output="stack"), "output"),
        (lambda f: f(["a"]), "Pass a dict"),
        (lambda f: f({"a": 2, "b": 2})({"a": [1]}), r"lacks \['b'\]"),
        (lambda f: f({"a": 2})(np.ones((2, 1), int)), "no columns named"),
        (lambda f: f({"a": 2, "b": 2})({"a": [1], "b": [1, 2]}), "Give them all the same"),
    ],
)
def test_wrong_arguments(framework, build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(names(framework).DynamicFeatures)


def test_defaults_give_way_to_a_fields_own_options(framework):
    given = {"a": gp.Field(min_count=3), "b": gp.Field(), "c": 4}
    own = names(framework).DynamicFeatures(given, dim=2, min_count=2, seed=1).tables.values()
    assert [(table.dim, table.options.min_count) for table in own] == [(2, 3), (2, 2), (4, 2)]
    assert len({table.options.seed for table in own}) == 3
