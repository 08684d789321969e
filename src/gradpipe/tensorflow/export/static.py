"""Copies of models for serving, made of stock operations only."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradpipe.ids.keys import NO_IDS, TEXT_KINDS, check_kind
from gradpipe.keras_base.layers.copying import copy_without_tables
from gradpipe.layers import frozen, static
from gradpipe.layers.ops import Barred
from gradpipe.tables.stores.protocol import Store
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.embeddings import retrieval
from gradpipe.tensorflow.embeddings.ops import TensorFlowOps, limit_norm
from gradpipe.tensorflow.embeddings.table_layer import TableLayer
from gradpipe.tensorflow.graph import Tensor

from . import endpoints
from .copying import Copier


class StaticRows(tf.Module):
    """A `gradpipe.layers.static.StaticTable`. Strings are found by a stock lookup table."""

    def __init__(self, store: Store, row_dtype: str | None = None) -> None:
        super().__init__()
        keys, rows, scales = frozen.freeze(store, row_dtype)
        self.kind = store.space.kind
        self.count = len(keys)
        self.rows = tf.Variable(rows, trainable=False, name="rows")
        self.scales = None if scales is None else tf.Variable(scales, False, name="scales")
        if self.count and self.kind in TEXT_KINDS:
            self.texts = tf.constant(keys)
            pairs = tf.lookup.KeyValueTensorInitializer(self.texts, np.arange(self.count))
            self.strings = tf.lookup.StaticHashTable(pairs, self.count)
        elif self.count:
            self.ids = tf.Variable(np.append(keys, static.LAST_ID), trainable=False, name="ids")

    def find(self, ids: Tensor, ops: TensorFlowOps) -> Tensor:
        if not self.count:
            return tf.zeros(tf.shape(ids), tf.int64)
        if (self.kind in TEXT_KINDS) != (ids.dtype == tf.string):
            check_kind(NO_IDS, ids.dtype.name, self.kind)
        if self.kind not in TEXT_KINDS:
            sorted_ids = tf.convert_to_tensor(self.ids)
            return static.find_integers(ops, sorted_ids, self.count, self.kind, ids)
        if ops.for_onnx and not quirks.onnx_takes_lookup_tables():
            raise ValueError(
                "This way to ONNX would leave out the vocabulary of a table of strings. Call "
                "tf2onnx.convert.from_keras(static, input_signature, output_path=path) instead."
            )
        return tf.reshape(self.strings.lookup(ids), [-1])  # tf2onnx cannot infer a lookup's rank.

    def rows_at(self, positions: Tensor, ops: TensorFlowOps) -> Tensor:
        return tf.cast(static.gather_rows(ops, self.rows, self.scales, positions), tf.float32)

    def all_rows(self, layer: TableLayer) -> tuple[Tensor, Tensor]:
        padding_id = None if layer.keeps_padding_row else layer.padding_id
        spans = frozen.listed_spans(self._keys(), self.kind, padding_id)
        positions = tf.concat([tf.range(*span, dtype=tf.int64) for span in spans], 0)
        rows = self.rows_at(positions, TensorFlowOps())
        return self._ids_at(positions), limit_norm(rows, layer.max_norm)

    def top_k(
        self, layer: TableLayer, queries: Tensor, k: int, exclude: Any
    ) -> tuple[Tensor, Tensor]:
        ops = TensorFlowOps()
        rows = tf.convert_to_tensor(self.rows)
        if rows.dtype != tf.float32:
            rows = self.rows_at(tf.range(self.count + 1), ops)
        scores = tf.matmul(queries, limit_norm(rows, layer.max_norm), transpose_b=True)
        barred = []
        if exclude is not None:
            ids, numbers = retrieval.flat_exclusions(layer, exclude, tf.shape(queries)[0])
            columns = self.find(ids.values, ops)
            if ids.present is not None:
                columns = tf.where(ids.present, columns, self.count)
            barred.append(Barred(columns, numbers))
        padding = frozen.position_of(self._keys(), self.kind, layer.padding_id)
        if padding is not None:
            barred.append(Barred(tf.constant([padding], tf.int64)))
        scores, positions = ops.top_k(scores, min(k, self.count - (padding is not None)), barred)
        return scores, self._ids_at(positions)

    def _ids_at(self, positions: Tensor) -> Tensor:
        is_text = self.kind in TEXT_KINDS
        if not self.count:
            return tf.zeros(tf.shape(positions), "string" if is_text else self.kind or "int64")
        ids = tf.gather(self.texts if is_text else self.ids, positions)
        return tf.cast(ids, tf.uint64) if self.kind == "uint64" else ids

    def _keys(self) -> np.ndarray:
        with tf.init_scope():
            if self.count and self.kind in TEXT_KINDS:
                return self.texts.numpy()
            return self.ids.numpy()[:-1] if self.count else NO_IDS


Freeze = Callable[[Store], StaticRows]


class HoldsVariable:
    """A layer that reads a table through an object of its own, as TFRA's layers do."""

    def replace_variable(self, copier: Copier, freeze: Freeze) -> None:
        """Tell the copier of a frozen counterpart to that object."""
        raise NotImplementedError


def to_static(model: keras.Model, *, row_dtype: frozen.RowDtype | None = None) -> Any:
    """A copy of a built ``model``, whose tables are frozen into stock tensors.

    Its ``export()`` writes a SavedModel or an ONNX file that runs without gradpipe. Unknown ids
    give zeros. If its inputs have masks of missing values, a SavedModel has a second endpoint,
    ``serve_without_masks``.

    Args:
        model: Any model with gradpipe's layers in it, or one such layer. With the layers of
            `gradpipe.tensorflow.v1`, it may be of Keras 2.
        row_dtype: Store rows as ``"float16"``, or as ``"int8"`` with a scale for each row. Outputs
            keep their dtype.

    Example:
        >>> layer = gk.DynamicEmbedding.from_pretrained([[1.0], [2.0]], [7, 2**60])
        >>> static = gk.to_static(keras.Sequential([keras.Input((), dtype="int64"), layer]))
        >>> static(np.array([2**60, 5])).numpy().tolist()  # static.export(path) writes it.
        [[2.0], [0.0]]
    """
    freeze = cache(partial(StaticRows, row_dtype=row_dtype))
    copier = Copier()
    frozen.check_row_dtype(row_dtype, already_static=False)
    for layer in model._flatten_layers():
        if isinstance(layer, HoldsVariable):
            layer.replace_variable(copier, freeze)
    copy, static_rows = copy_without_tables(model, copier, freeze, row_dtype)
    for layer, rows in static_rows.items():
        layer.static_rows = rows
    if isinstance(copy, keras.Model):
        quirks.replace_export(copy, endpoints.export)
    if isinstance(copy, keras.Sequential):
        copy.output_names = None  # Without the attribute, tf2onnx guesses names and fails.
    return copy
