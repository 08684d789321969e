"""Copies of models for serving, made of Keras's own operations only."""

from __future__ import annotations

from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from gradpipe.ids import encoded
from gradpipe.ids.reading import column_of
from gradpipe.keras.backends.current import BACKEND
from gradpipe.keras.layers import ids as id_bytes
from gradpipe.keras_base.common import Tensor
from gradpipe.keras_base.layers.copying import BaseCopier, copy_without_tables
from gradpipe.layers import frozen, static
from gradpipe.layers.ops import TensorOps
from gradpipe.tables.stores.protocol import Store


class StaticRows:
    """A `gradpipe.layers.static.StaticTable`, with encoded ids in the order of their bytes."""

    def __init__(self, store: Store, row_dtype: str | None) -> None:
        keys, rows, scales = frozen.freeze(store, row_dtype)
        ids = encoded.encode(encoded.padded(column_of(store.space.public(keys)), round_up=False))
        order = np.argsort(ids.view(f"V{ids.shape[1]}")[:, 0])
        with_zeros = np.append(order, len(keys))
        self.count = len(keys)
        self._ids = ops.convert_to_tensor(ids[order])
        self._rows = ops.convert_to_tensor(rows[with_zeros])
        self._scales = None if scales is None else ops.convert_to_tensor(scales[with_zeros])

    def find(self, ids: Tensor, stock: TensorOps) -> Tensor:
        positions = ops.zeros(ids.shape[:1], "int32")
        if not self.count:
            return positions
        ids = id_bytes.in_width(ids, self._ids.shape[1])
        for stride in static.strides(self.count):
            further = positions + stride
            positions = ops.where(
                _is_lower(ids, stock.take(self._ids, further)), positions, further
            )
        return ops.where(
            ops.all(stock.take(self._ids, positions) == ids, -1), positions, self.count
        )

    def rows_at(self, positions: Tensor, stock: TensorOps) -> Tensor:
        return ops.cast(static.gather_rows(stock, self._rows, self._scales, positions), "float32")


def _is_lower(left: Tensor, right: Tensor) -> Tensor:
    """Compare rows of bytes by the first that differs."""
    first = ops.argmax(ops.cast(left != right, "int32"), -1)[:, None]
    return ops.take_along_axis(ops.cast(left < right, "int32"), first, -1)[:, 0] > 0


class _Copier(BaseCopier):
    def _start(self, thing: Any) -> Any:
        value = BACKEND.copy_of(thing)
        return super()._start(thing) if value is None else value

    def _has_attributes_to_copy(self, thing: object) -> bool:
        return BACKEND.holds_state(thing) or super()._has_attributes_to_copy(thing)


def to_static(model: keras.Model, *, row_dtype: frozen.RowDtype | None = None) -> Any:
    """As `gradpipe.tensorflow.to_static`. The copy takes ids as the model does: as `tensors`."""
    BACKEND.finish()
    freeze = partial(StaticRows, row_dtype=row_dtype)
    copy, static_rows = copy_without_tables(model, _Copier(), freeze, row_dtype)
    for layer, rows in static_rows.items():
        layer.static_rows = rows
    return copy
