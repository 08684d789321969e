"""Copies of models for serving, made of stock operations only."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradpipe.ids.keys import NO_IDS, TEXT_KINDS, Id, check_kind
from gradpipe.layers import frozen, static
from gradpipe.tables.stores.protocol import Store
from gradpipe.tables.table import Table
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.embeddings.ops import TensorFlowOps
from gradpipe.tensorflow.embeddings.table_layer import IdLayer, TableLayer
from gradpipe.tensorflow.graph import Tensor
from gradpipe.tensorflow.weights.anchor import Anchor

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
            pairs = tf.lookup.KeyValueTensorInitializer(tf.constant(keys), np.arange(self.count))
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

    def all_rows(self, padding_id: Id | None) -> tuple[Tensor, Tensor]:
        keys = self._keys()
        order = frozen.listed_order(keys, self.kind, padding_id)
        ids = keys[order].view(np.uint64) if self.kind == "uint64" else keys[order]
        return tf.constant(ids, "string" if self.kind in TEXT_KINDS else self.kind), self.rows_at(
            order, TensorFlowOps()
        )

    def _keys(self) -> np.ndarray:
        with tf.init_scope():
            if self.count and self.kind in TEXT_KINDS:
                texts, positions = self.strings.export()
                return texts.numpy()[np.argsort(positions)]
            return self.ids.numpy()[:-1] if self.count else NO_IDS


def to_static(model: keras.Model, *, row_dtype: frozen.RowDtype | None = None) -> Any:
    """A copy of a built ``model``, whose tables are frozen into stock tensors.

    Its ``export()`` writes a SavedModel or an ONNX file that runs without gradpipe. Unknown ids
    give zeros. If its inputs have masks of missing values, a SavedModel has a second endpoint,
    ``serve_without_masks``.

    Args:
        model: Any model with gradpipe's layers in it, or one such layer.
        row_dtype: Store rows as ``"float16"``, or as ``"int8"`` with a scale for each row. Outputs
            keep their dtype.

    Example:
        >>> layer = gk.DynamicEmbedding.from_pretrained([[1.0], [2.0]], [7, 2**60])
        >>> static = gk.to_static(keras.Sequential([keras.Input((), dtype="int64"), layer]))
        >>> static(np.array([2**60, 5])).numpy().tolist()  # static.export(path) writes it.
        [[2.0], [0.0]]
    """
    id_layers = [layer for layer in model._flatten_layers() if isinstance(layer, IdLayer)]
    layers = [layer for layer in id_layers if isinstance(layer, TableLayer)]
    frozen.check_row_dtype(row_dtype, already_static=any(layer.static_rows for layer in layers))
    copier = Copier()
    static_rows = {}  # By the id of a table's anchor.
    for anchor in {id(layer.embeddings): layer.embeddings for layer in layers}.values():
        static_rows[id(anchor)] = StaticRows(anchor.store, row_dtype)
        empty = Anchor.of(Table(anchor.store.dim, seed=0, kind=anchor.store.options.kind))
        empty.store.space.take_kind_of(anchor.store.space)
        empty.trainable = False
        empty.link.is_static = True
        copier.replace(anchor, empty)
        copier.replace(anchor.link.state, empty.link.state)
    for id_layer in id_layers:
        copier.replace(id_layer.live_tables, None)
    copy = copier.copy(model)
    for layer in layers:
        copier.copy(layer).static_rows = layer.static_rows or static_rows[id(layer.embeddings)]
    if isinstance(copy, keras.Model):
        copy.compiled = False
        quirks.replace_export(copy, endpoints.export)
    if isinstance(copy, keras.Sequential):
        copy.output_names = None  # Without the attribute, tf2onnx guesses names and fails.
    return copy
