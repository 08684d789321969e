"""Copies of models for serving, made of stock operations only."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ..ids.keys import NO_IDS, Id
from ..io import static
from ..pipeline.backend import Tensor
from ..stores.protocol import Store
from ..table import Table
from .anchor import Anchor
from .copying import Copier
from .inputs import Ids, is_padding
from .layers import TableLayer
from .lookup import Reader


class StaticRows(tf.Module):
    """Sorted ids and their rows, with a last row of zeros for all other ids."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        keys, rows = static.contents(store)
        self.kind, self.count = store.space.kind, len(keys)
        self.rows = tf.Variable(rows, trainable=False, name="rows")
        if self.count and self.kind == "string":
            pairs = tf.lookup.KeyValueTensorInitializer(tf.constant(keys), np.arange(self.count))
            self.strings = tf.lookup.StaticHashTable(pairs, self.count)
        elif self.count:
            self.ids = tf.Variable(np.append(keys, 2**63 - 1), trainable=False, name="ids")

    def all_rows(self, padding_id: Id | None) -> tuple[Tensor, Tensor]:
        order = static.public_order(keys := self._keys(), self.kind, padding_id)
        ids = keys[order].view(np.uint64) if self.kind == "uint64" else keys[order]
        return tf.constant(ids, self.kind), tf.gather(self.rows, order)

    def _keys(self) -> np.ndarray:
        with tf.init_scope():
            if self.count and self.kind == "string":
                texts, places = self.strings.export()
                return texts.numpy()[np.argsort(places)]
            return self.ids.numpy()[:-1] if self.count else NO_IDS

    def read(self, ids: Ids, padding_id: Id | None, default_row: Tensor) -> Tensor:
        """For flat ids."""
        positions = self._positions(ids.tensor)
        padded: Tensor = False if padding_id is None else is_padding(ids.tensor, padding_id)
        if ids.present is not None:
            positions, padded = tf.where(ids.present, positions, self.count), ids.present & padded
        rows = tf.gather(self.rows, positions)
        if default_row is not None:
            rows = tf.where(tf.equal(positions, self.count)[:, None], default_row, rows)
        return rows if padding_id is None else tf.where(padded[:, None], 0.0, rows)

    def _positions(self, ids: Tensor) -> Tensor:
        if not self.count:
            positions = tf.zeros(tf.shape(ids), tf.int64)
        elif (self.kind == "string") != (ids.dtype == tf.string):
            raise TypeError(f"ids are {ids.dtype.name}, but the table has {self.kind} ids.")
        elif self.kind == "string":
            positions = self.strings.lookup(ids)
        else:
            ids = tf.bitcast(ids, tf.int64) if ids.dtype == tf.uint64 else tf.cast(ids, tf.int64)
            known = tf.convert_to_tensor(self.ids)
            found = tf.searchsorted(known, ids, out_type=tf.int64)
            positions = tf.where(tf.gather(known, found) == ids, found, self.count)
        return positions


def to_static(model: keras.Model) -> Any:
    """A copy of a built ``model``, whose tables are frozen into stock tensors.

    Its ``export()`` writes a SavedModel that runs without gradpipe. Unknown ids give zeros.
    """
    copier, frozen = Copier(), {}
    layers = [layer for layer in model._flatten_layers() if isinstance(layer, TableLayer)]
    for anchor in {id(layer.embeddings): layer.embeddings for layer in layers}.values():
        frozen[id(anchor)] = StaticRows(anchor.store)
        empty = Anchor.of(Table(anchor.store.dim, seed=0))
        empty.store.space.kind, empty.trainable = anchor.store.space.kind, False
        copier.replace(anchor, empty)
        copier.replace(anchor.link.state, empty.link.state)
    for layer in model._flatten_layers():
        for held in vars(layer).values():
            if isinstance(held, Reader):
                copier.replace(held, None)
    copy = copier.copy(model)
    for layer in layers:
        copier.copy(layer).static_rows = layer.static_rows or frozen[id(layer.embeddings)]
    if isinstance(copy, keras.Model):
        copy.compiled = False
    return copy
