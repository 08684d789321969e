"""Copies of models for serving, made of stock operations only."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradpipe.ids.keys import NO_IDS, Id
from gradpipe.layers import static
from gradpipe.tables.stores.protocol import Store
from gradpipe.tables.table import Table
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.embeddings.inputs import Ids, PaddingMask
from gradpipe.tensorflow.embeddings.lookup import Reader
from gradpipe.tensorflow.embeddings.table_layer import TableLayer
from gradpipe.tensorflow.graph import Tensor
from gradpipe.tensorflow.weights.anchor import Anchor

from . import onnx
from .copying import Copier


class StaticRows(tf.Module):
    """Sorted ids and their rows, with a last row of zeros for all other ids."""

    def __init__(self, store: Store, row_dtype: str | None = None) -> None:
        super().__init__()
        keys, rows, scales = static.frozen(store, row_dtype)
        self.kind, self.count = store.space.kind, len(keys)
        self.rows = tf.Variable(rows, trainable=False, name="rows")
        self.scales = None if scales is None else tf.Variable(scales, False, name="scales")
        if self.count and self.kind == "string":
            pairs = tf.lookup.KeyValueTensorInitializer(tf.constant(keys), np.arange(self.count))
            self.strings = tf.lookup.StaticHashTable(pairs, self.count)
        elif self.count:
            self.ids = tf.Variable(np.append(keys, 2**63 - 1), trainable=False, name="ids")

    def all_rows(self, padding_id: Id | None) -> tuple[Tensor, Tensor]:
        order = static.public_order(keys := self._keys(), self.kind, padding_id)
        ids = keys[order].view(np.uint64) if self.kind == "uint64" else keys[order]
        return tf.constant(ids, self.kind), self._rows_at(order)

    def _rows_at(self, positions: Tensor) -> Tensor:
        """Rows are widened after they are gathered, so that no exporter stores them wide."""
        rows = tf.cast(tf.gather(self.rows, positions), tf.float32)
        return rows if self.scales is None else rows * tf.gather(self.scales, positions)

    def _keys(self) -> np.ndarray:
        with tf.init_scope():
            if self.count and self.kind == "string":
                texts, places = self.strings.export()
                return texts.numpy()[np.argsort(places)]
            return self.ids.numpy()[:-1] if self.count else NO_IDS

    def read(self, ids: Ids, padding_id: Id | None, default_row: Tensor) -> Tensor:
        """For flat ids."""
        positions = self._positions(ids.tensor)
        padded: Tensor = False if padding_id is None else onnx.is_padding(ids.tensor, padding_id)
        if ids.present is not None:
            positions, padded = tf.where(ids.present, positions, self.count), ids.present & padded
        rows = self._rows_at(positions)
        if default_row is not None:
            rows = tf.where(tf.equal(positions, self.count)[:, None], default_row, rows)
        return rows if padding_id is None else tf.where(padded[:, None], 0.0, rows)

    def _positions(self, ids: Tensor) -> Tensor:
        if not self.count:
            positions = tf.zeros(tf.shape(ids), tf.int64)
        elif (self.kind == "string") != (ids.dtype == tf.string):
            raise TypeError(f"ids are {ids.dtype.name}, but the table has {self.kind} ids.")
        elif self.kind == "string":
            onnx.check_strings_convert()
            positions = self.strings.lookup(ids)
        elif quirks.is_converting_to_onnx():
            ids = tf.cast(ids, tf.int64)
            found = onnx.search(self.ids, self.count, ids)
            positions = tf.where(tf.gather(self.ids, found) == ids, found, self.count)
        else:
            ids = tf.bitcast(ids, tf.int64) if ids.dtype == tf.uint64 else tf.cast(ids, tf.int64)
            known = tf.convert_to_tensor(self.ids)
            found = tf.searchsorted(known, ids, out_type=tf.int64)
            positions = tf.where(tf.gather(known, found) == ids, found, self.count)
        return positions


def to_static(model: keras.Model, *, row_dtype: static.RowDtype | None = None) -> Any:
    """A copy of a built ``model``, whose tables are frozen into stock tensors.

    Its ``export()`` writes a SavedModel or an ONNX file that runs without gradpipe. Unknown ids
    give zeros.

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
    copier, frozen = Copier(), {}
    layers = [layer for layer in model._flatten_layers() if isinstance(layer, TableLayer)]
    static.check_row_dtype(row_dtype, already_static=any(layer.static_rows for layer in layers))
    for anchor in {id(layer.embeddings): layer.embeddings for layer in layers}.values():
        frozen[id(anchor)] = StaticRows(anchor.store, row_dtype)
        empty = Anchor.of(Table(anchor.store.dim, seed=0))
        empty.store.space.kind, empty.trainable = anchor.store.space.kind, False
        empty.link.is_static = True
        copier.replace(anchor, empty)
        copier.replace(anchor.link.state, empty.link.state)
    for layer in model._flatten_layers():
        for held in vars(layer).values():
            if isinstance(held, Reader):
                copier.replace(held, None)
    copy = copier.copy(model)
    for layer in layers:
        copier.copy(layer).static_rows = layer.static_rows or frozen[id(layer.embeddings)]
    for layer in copy._flatten_layers():
        if type(layer) is PaddingMask:
            layer.__class__ = onnx.StaticPaddingMask
    if isinstance(copy, keras.Model):
        copy.compiled = False
    if isinstance(copy, keras.Sequential):
        copy.output_names = None  # Without the attribute, tf2onnx guesses names and fails.
    return copy
