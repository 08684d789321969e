"""Ids in every container are the ids that a plain list holds."""

import collections
import gc
import re
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from containers import for_lists, for_scalars, random_ids
from rig import same

import gradpipe.tensorflow as gk
import gradpipe.torch as gt
from gradpipe.ids.reading import column_of, weights_of


def listed(column):
    keys = column.keys()
    keys = iter((keys.view(np.uint64) if column.kind == "uint64" else keys).tolist())
    ids = [next(keys) if present else None for present in column.mask]
    ids = [id.decode() if isinstance(id, bytes) else id for id in ids]
    if column.offsets is None:
        return np.array(ids, object).reshape(column.shape).tolist()
    return [ids[a:b] for a, b in zip(column.offsets[:-1], column.offsets[1:], strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int64", "uint64", "string"])
@pytest.mark.parametrize("blanks", [0, 0.3, 1])
@pytest.mark.parametrize("count", [0, 1, 37])
def test_every_container_holds_the_same_ids(kind, blanks, count):
    rng = np.random.default_rng(count)
    ids = random_ids(rng, kind, count, blanks)
    bags = [
        random_ids(rng, kind, n - 1, blanks) if n else None for n in rng.integers(5, size=count)
    ]
    bags[:1] = [bag or [] for bag in bags[:1]]
    read = {name: column_of(given, of_frame=True) for name, given in for_scalars(ids, kind).items()}
    in_bags = {
        n: column_of(x, of_frame=True, allow_lists=True) for n, x in for_lists(bags, kind).items()
    }
    gc.collect()  # The columns must keep their strings alive.
    assert min(len(read), len(in_bags)) >= 9
    for name, column in read.items():
        assert listed(column) == ids, name
        assert column.kind in (kind, "int64" if kind == "uint64" else kind, None), name
    for name, column in in_bags.items():
        assert listed(column) == [[None] if bag is None else bag for bag in bags], name


def test_polars_objects_inside_lists_and_as_weights():
    def column(values):
        return pl.Series(values, dtype=pl.Object)

    assert listed(column_of([column([1, 2]), column([3])], allow_lists=True)) == [[1, 2], [3]]
    assert listed(column_of([column(["a"]), column(["b"])])) == [["a"], ["b"]]
    assert listed(column_of(column([1, 2, 3, 4]).reshape((2, 2)))) == [[1, 2], [3, 4]]
    same(weights_of(column([0.5, 2.0]), None), [0.5, 2])


def layers_of_two_fields(front):
    layers = [
        front.DynamicFeatures({"user": 1, "item": 1}),
        front.DynamicEmbeddingCollection(["user", "item"], 1),
    ]
    for layer in layers:
        layer.tables["user"].upsert([7, 8], [[1], [2]])
        layer.tables["item"].upsert([7, 8], [[10], [20]])
    return [*layers, *map(front.to_static, layers)]


def flat(rows):
    return (rows.detach() if hasattr(rows, "detach") else rows).numpy().ravel()


@pytest.mark.parametrize("front", [gt, gk], ids=["torch", "keras"])
def test_layers_read_a_frame_of_polars_objects(front):
    ids = {"item": [8, 7], "user": [7, 8]}
    frame = pl.DataFrame(ids, schema=dict.fromkeys(ids, pl.Object))
    for layer in layers_of_two_fields(front):
        same(flat(layer(frame)), [1, 20, 2, 10])
        with pytest.raises(TypeError, match="ids are of kind uuid"):
            layer(frame.with_columns(user=pl.Series([uuid.UUID(int=7)] * 2)))


@pytest.mark.parametrize("front", [gt, gk], ids=["torch", "keras"])
@pytest.mark.parametrize("header", [("Item", "User"), ("item", "users"), ("user;item",)])
def test_a_frame_that_lacks_a_field_is_refused_with_its_columns(front, header):
    ids = {name: np.array([7, 8]) for name in header}
    frames = [ids, pd.DataFrame(ids), pl.DataFrame(ids), pa.table(ids)]
    frames.append(np.rec.fromarrays(list(ids.values()), names=list(header)))
    if len(header) > 1:
        frames.append(collections.namedtuple("Batch", header)(**ids))
    for layer in layers_of_two_fields(front):
        for frame in frames:
            with pytest.raises(ValueError, match=re.escape(f"Its columns are {list(header)}")):
                layer(frame)


@pytest.mark.parametrize("front", [gt, gk], ids=["torch", "keras"])
def test_a_frame_without_names_is_a_matrix(front):
    collection = layers_of_two_fields(front)[1]
    same(flat(collection(pd.DataFrame([[7, 8], [8, 7]]))), [1, 20, 2, 10])


def test_a_dictionary_costs_no_more_than_its_ids():
    words = pa.array([f"w{i}" for i in range(50_000)])
    for codes, most in (([7, 7, 49_999], 3), ([1, 2] * 100_000, 50_000)):
        for given in (
            pa.DictionaryArray.from_arrays(codes, words),
            pd.Categorical.from_codes(codes, words.to_pylist()),
            pd.Categorical.from_codes(codes, pd.Index(words.to_pylist(), object)),
        ):
            column = column_of(given)
            assert len(column.strings) <= most
            assert listed(column)[:3] == [f"w{code}" for code in codes[:3]]


def test_arrow_memory_is_given_back():
    gc.collect()
    before = pa.total_allocated_bytes()
    columns = [column_of(pa.chunked_array([["a" * 99] * 99] * 2)), column_of(pa.array(["b"] * 99))]
    assert pa.total_allocated_bytes() > before + 19_000
    del columns
    assert pa.total_allocated_bytes() == before


def damaged(kind, *buffers, **options):
    buffers = [None, *(pa.py_buffer(np.array(b, np.int32)) for b in buffers)]
    return pa.Array.from_buffers(kind, 2, buffers, **options)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: pd.Series([1.5, None]), "1.5 is not a whole number"),
        (lambda: pd.Series([2.0**53, None]), "dtype='Int64'"),
        (lambda: pl.Series([np.inf]), "inf is not a whole number"),
        (lambda: pd.Series([1.0], dtype="float32"), "ids are float32"),
        (lambda: np.array([1.0, np.nan]), "ids are float64"),
        (lambda: [1.0, None], "ids are float64"),
        (lambda: pd.Series(pd.to_datetime(["2020-01-01 12:00"])), "ids are datetime64"),
        (lambda: pl.Series([1]).cast(pl.Time), "ids are times"),
        (lambda: pl.Series([object()]), "ids are object"),
        (lambda: pl.Series([{"a": 1}], dtype=pl.Object), "ids are dict"),
        (lambda: pl.Series([1, "a"], dtype=pl.Object), "int and str"),
        (lambda: pa.array([{"a": 1}]), "ids are structs"),
        (lambda: pd.Series([{"a": 1}]), "ids are dict"),
        (lambda: pd.Series([1, "a", None]), "int and str"),
        (lambda: pd.Series([[1], 2]), "Make them all lists"),
        (lambda: pd.Series([[[1]], [[2], [3]]]), "list of lists"),
        (lambda: pa.array([[[1]]]), "list of lists"),
        (lambda: ["\ud800"], "surrogates"),
        (lambda: damaged(pa.string(), [0, 99, 4], [0]), "damaged"),
        (lambda: damaged(pa.string_view(), [99, 0, 0, 0] * 2, [0]), "damaged"),
        (
            lambda: damaged(pa.list_(pa.int8()), [0, 9, 1], children=[pa.array([1], "i1")]),
            "damaged",
        ),
        (lambda: pa.DictionaryArray.from_arrays([0, 5], ["a"], safe=False), "damaged"),
    ],
)
def test_an_unusable_column_says_what_it_holds(given, message):
    given = given()
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        column_of(given)


def test_weights_follow_their_ids():
    ids = column_of(pa.array([[1, None], None, [3]]))
    weights = [[0.5, None], None, [2]]
    for given in (weights, pa.array(weights), pd.Series(weights), pl.Series(weights, strict=False)):
        same(weights_of(given, ids), [0.5, 0, 0, 2])
    with pytest.raises(ValueError, match="one weight for each id"):
        weights_of([[1.0], [1.0, 1.0], [1.0]], ids)
    with pytest.raises(ValueError, match="missing weight"):
        weights_of([[None, 1.0], None, [1.0]], ids)
