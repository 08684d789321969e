"""Copies of models for serving, made of stock operations only."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ..io import static
from ..pipeline.backend import Tensor
from ..stores.protocol import Store
from ..table import store_of
from .anchor import EMPTY_TABLES, Anchor, setting
from .layers import TableLayer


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

    def read(self, ids: Tensor) -> Tensor:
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
        return tf.gather(self.rows, positions)


def to_static(model: keras.Model) -> Any:
    """A copy of a built ``model``, whose tables are frozen into stock tensors.

    Its ``export()`` writes a SavedModel that runs without gradpipe. Unknown ids give zeros. The
    model needs a ``get_config``, as it does for saving.
    """
    layers = [layer for layer in model._flatten_layers() if isinstance(layer, TableLayer)]
    classes = {type(layer).__name__: type(layer) for layer in model._flatten_layers()}
    with keras.saving.custom_object_scope(classes), setting(EMPTY_TABLES):
        copy = type(model).from_config(model.get_config())
        if not copy.built and model.get_build_config():
            copy.build_from_config(model.get_build_config())
    copies = [layer for layer in copy._flatten_layers() if isinstance(layer, TableLayer)]
    old, new = ([v for v in m.weights if not isinstance(v, Anchor)] for m in (model, copy))
    if len(layers) != len(copies) or [v.shape for v in old] != [v.shape for v in new]:
        raise ValueError(
            f"A copy of {model.name} made from its config has other weights. Give it a "
            "get_config() and a build() that create all its layers, as saving also needs."
        )
    if any(layer is twin for layer, twin in zip(layers, copies, strict=True)):
        raise ValueError(
            f"{model.name}'s config holds its layers themselves, so it cannot be copied. "
            "Serialize them in get_config(), as saving also needs."
        )
    for source, target in zip(old, new, strict=True):
        target.assign(source)
    frozen: dict[int, StaticRows] = {}
    for layer, twin in zip(layers, copies, strict=True):
        if id(layer.table) not in frozen:
            frozen[id(layer.table)] = StaticRows(store_of(layer.table))
        store_of(twin.table).space.kind = store_of(layer.table).space.kind
        twin.static_rows = frozen[id(layer.table)]
    return copy
