"""TFRA's operations that read a table: its rows, an optimizer's slot, or the rows' use."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from numpy import ndarray

from gradpipe.common import checks
from gradpipe.tables.table import Table
from gradpipe.tensorflow.graph import Tensor, callback, in_session_graph


def _with_strings_as_bytes(keys: ndarray) -> ndarray:
    if keys.dtype != object:
        return keys
    return np.array([key.encode() if isinstance(key, str) else key for key in keys], object)


class Readable:
    """TFRA's operations that read a table. A subclass says whether they give rows or a slot."""

    table: Table
    key_dtype: tf.DType
    value_dtype: tf.DType = tf.float32
    dim: int
    _size_in_session: Tensor = None

    def _read(self, keys: ndarray) -> ndarray:
        """Return a row of values for each key."""
        raise NotImplementedError

    def _key_tensor(self, keys: Tensor) -> Tensor:
        return tf.convert_to_tensor(keys, self.key_dtype)

    def lookup(self, keys: Tensor, return_exists: bool = False, name: str | None = None) -> Tensor:
        """Read the keys' values, with no gradient. An absent key reads as its first value."""

        def read(flat_keys: ndarray) -> list[ndarray]:
            values = self._read(flat_keys)
            exists = self.table.usage(flat_keys)["last_update"] >= 0
            return [values, exists]

        keys = self._key_tensor(keys)
        values, exists = callback(read, [tf.reshape(keys, [-1])], [self.value_dtype, tf.bool])
        values = tf.reshape(values, tf.concat([tf.shape(keys), [self.dim]], 0), name)
        values.set_shape(keys.shape.concatenate([self.dim]))
        return (values, tf.reshape(exists, tf.shape(keys))) if return_exists else values

    def export(self, name: str | None = None) -> tuple[Tensor, Tensor]:
        """Read all keys, in rising order, and their values."""

        def read() -> list[ndarray]:
            with self.table.store.lock:
                keys = self.table.keys()
                values = self._read(keys)
            return [_with_strings_as_bytes(keys).astype(self.key_dtype.as_numpy_dtype), values]

        keys, values = callback(read, [], [self.key_dtype, self.value_dtype])
        return tf.reshape(keys, [-1], name), tf.reshape(values, [-1, self.dim])

    def size(self, index: int | None = None, name: str | None = None) -> Tensor:
        """Count the rows. There is one shard, whatever the ``devices``."""
        checks.choice("index, of the one shard,", index, (None, 0))
        earlier = self._size_in_session  # A finalized graph can be asked again, as in TFRA.
        if earlier is not None and earlier.graph.finalized:
            return earlier
        (count,) = callback(lambda: [np.int64(len(self.table))], [], [tf.int64])
        size = tf.reshape(count, [], name)
        if in_session_graph() and not tf.inside_function():
            vars(self)["_size_in_session"] = size
        return size


class SlotReader(Readable):
    """Reads one of an optimizer's slots from a table. ``get_slot`` returns one of these."""

    def __init__(self, table: Table, name: str, first_value: Tensor) -> None:
        self.table = table
        self.name = name
        self.dim = table.dim
        self._first_value = first_value
        self.key_dtype = tf.string if table.store.space.has_strings else tf.int64
        self.params = self  # TFRA's programs read a slot through this attribute.

    def _read(self, keys: ndarray) -> ndarray:
        state = self.table.state(keys)
        if self.name not in state:  # The table has had no update yet.
            return np.zeros((len(keys), self.dim), np.float32)
        return state[self.name]

    def lookup(self, keys: Tensor, return_exists: bool = False, name: str | None = None) -> Tensor:
        values, exists = super().lookup(keys, return_exists=True, name=name)
        values = tf.where(exists[..., None], values, self._first_value)
        return (values, exists) if return_exists else values


class UsageReader(Readable):
    """A restrict policy's ``status``: one of the measures of `gradpipe.Table.usage`."""

    value_dtype = tf.int32
    dim = 1

    def __init__(self, table: Table, key_dtype: tf.DType, measure: str) -> None:
        self.table = table
        self.key_dtype = key_dtype
        self._measure = measure

    def _read(self, keys: ndarray) -> ndarray:
        values = self.table.usage(keys)[self._measure]
        return values.clip(0, tf.int32.max).astype(np.int32)[:, None]
