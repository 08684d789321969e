"""A live layer's ``all_rows``, ``top_k`` and ``sample``, which read its table when a graph runs."""

from __future__ import annotations

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy import ndarray

from gradpipe.ids.column import Column
from gradpipe.ids.keys import TEXT_KINDS, naming, objects
from gradpipe.ids.reading import column_of
from gradpipe.layers import retrieval
from gradpipe.layers.inputs import TensorIds
from gradpipe.layers.layer import FieldSchema, Layer, LayerInput
from gradpipe.layers.retrieval import Catalog, Exclusions
from gradpipe.tensorflow.graph import THREADS, Tensor, callback, whole_step

from .inputs import GivenIds, checked
from .lookup import LiveSource, check_can_call_back
from .ops import TensorFlowOps, in_shape


class _Reader:
    """What the callbacks know of a layer. Their graph holds this, so it holds no tensor.

    Attributes:
        dtype: That of the ids, which a graph must know before the table has any.
    """

    def __init__(self, layer: Any) -> None:
        check_can_call_back(layer.name)
        store = layer.embeddings.store
        self.name = layer.name
        self.catalog = Catalog(store, layer.padding_id, layer.max_norm)
        self.dtype = _dtype_of(layer.reader().expected_kind)

    def as_array(self, keys: ndarray) -> ndarray:
        kind = self.catalog.store.space.kind
        if not keys.size:
            return np.empty(keys.shape, self.dtype.as_numpy_dtype)
        if _dtype_of(kind) != self.dtype:
            raise TypeError(
                f"{self.name} has {kind} ids, but it had none when this graph was traced, which "
                f"took them for {self.dtype.name}. Give the layer kind={kind!r}."
            )
        return keys.view(np.uint64) if kind == "uint64" else keys


def _dtype_of(kind: str | None) -> tf.DType:
    return tf.string if kind in TEXT_KINDS else tf.as_dtype(kind)


def _rows_of(layer: Any, ids: Tensor) -> Tensor:
    """Read a row for each flat id, with its gradient, whatever the layer does with bags."""
    field = FieldSchema(layer.name, layer.dim, None, None, layer.max_norm, False)
    source = LiveSource(layer.live_tables, [None], None)
    given = LayerInput([TensorIds(ids)], {}, {})
    with whole_step():  # Other threads' lookups can then go on meanwhile.
        return Layer([field], "concat").look_up(given, source, TensorFlowOps())


def all_rows(layer: Any) -> tuple[Tensor, Tensor]:
    reader = _Reader(layer)
    catalog = (
        reader.catalog._replace(padding_id=None) if layer.keeps_padding_row else reader.catalog
    )
    (ids,) = callback(lambda: [reader.as_array(retrieval.sorted_keys(catalog))], [], [reader.dtype])
    ids.set_shape([None])
    return ids, _rows_of(layer, ids)


def sample(layer: Any, n: Tensor, by: str) -> Tensor:
    reader = _Reader(layer)
    retrieval.check_sample(reader.catalog, 0 if tf.is_tensor(n) else n, by)

    def draw(count: ndarray, seed: ndarray) -> list[ndarray]:
        retrieval.check_sample(reader.catalog, count.item(), by)
        return [reader.as_array(retrieval.sample(reader.catalog, count.item(), by, seed.item()))]

    seed = tf.random.uniform([], 0, 2**62, tf.int64)
    (ids,) = callback(draw, [tf.cast(n, tf.int64), seed], [reader.dtype])
    ids.set_shape([None if tf.is_tensor(n) else n])
    return ids


def flat_exclusions(layer: Any, exclude: Any, queries: Tensor) -> tuple[TensorIds, Tensor]:
    """Give flat ids, and the query that each is excluded from, or None if from all."""
    given: GivenIds = layer.ids_in(exclude, lists=True)
    if not given.is_ragged and given.tensor.shape.rank < 2:
        return given.flat, None
    ids = given.in_bags()
    assert ids.bags is not None
    offsets = ids.bags.offsets
    error = ValueError("exclude needs one list of ids for each query, or a flat one for all.")
    with checked(layer.name, tf.equal(tf.size(offsets) - 1, queries), error):
        if ids.bags.shape is None:
            return ids, tf.ragged.row_splits_to_segment_ids(tf.identity(offsets))
        count, size = ids.bags.shape
        return ids, tf.reshape(
            tf.tile(tf.range(tf.cast(count, tf.int64))[:, None], [1, size]), [-1]
        )


def refuse_symbolic(name: str, *arguments: Any) -> None:
    if any(isinstance(argument, keras.KerasTensor) for argument in arguments):
        raise TypeError(
            f"{name}.top_k got a symbolic tensor, but a functional model can hold only layers. "
            "Call it in the call() of a layer or model of your own, which has this one as an "
            "attribute."
        )


def as_matrix(queries: Tensor, dim: int, k: int) -> Tensor:
    retrieval.check_top_k(queries.shape, dim, k)
    rows = math.prod(queries.shape[:-1]) if queries.shape[:-1].is_fully_defined() else None
    count = tf.reduce_prod(tf.shape(queries)[:-1])
    return tf.ensure_shape(tf.reshape(tf.cast(queries, tf.float32), [count, dim]), [rows, dim])


def like_queries(matrix: Tensor, queries: Tensor) -> Tensor:
    """Give ``[queries, k]`` results the queries' leading axes."""
    shaped = tf.reshape(matrix, tf.concat([tf.shape(queries)[:-1], tf.shape(matrix)[1:]], 0))
    shaped.set_shape(queries.shape[:-1].concatenate(matrix.shape[1:]))
    return shaped


def top_k(layer: Any, queries: Tensor, k: int, exclude: Any) -> tuple[Tensor, Tensor]:
    """Rank for a matrix of queries."""
    reader = _Reader(layer)
    inputs = []
    if exclude is not None:
        ids, numbers = flat_exclusions(layer, exclude, tf.shape(queries)[0])
        inputs = [ids.values] if numbers is None else [ids.values, numbers]
        if ids.present is not None:
            inputs = [tf.boolean_mask(vector, ids.present) for vector in inputs]

    def rank(matrix: ndarray, *excluded: ndarray) -> list[ndarray]:
        with naming(reader.name):
            exclusions = _exclusions(*excluded) if excluded else None
            best = retrieval.top_k(
                reader.catalog, matrix, k, exclusions, retrieval.product, THREADS
            )
        return [best.scores, reader.as_array(best.keys)]

    scores, best = callback(rank, [tf.stop_gradient(queries), *inputs], [tf.float32, reader.dtype])
    for matrix in (scores, best):
        matrix.set_shape([queries.shape[0], None])
    rows = in_shape(_rows_of(layer, tf.reshape(best, [-1])), tf.shape(best), best.shape)
    products = tf.reduce_sum(rows * queries[:, None], -1)
    change = tf.where(tf.math.is_finite(scores), products - tf.stop_gradient(products), 0.0)
    return tf.stop_gradient(scores) + change, best


def _exclusions(ids: ndarray, queries: ndarray | None = None) -> Exclusions:
    column: Column = column_of(objects(ids) if ids.dtype == object else ids)
    return Exclusions(column, queries)
