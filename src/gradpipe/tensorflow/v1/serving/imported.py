"""A `Variable` in a graph from ``import_meta_graph``, which has none of the program's Python.

A session's graph holds these stock operations beside the table's own, and never runs them. Its
``.meta`` file has them in the others' place.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import tensorflow as tf
from numpy import ndarray

from gradpipe.tables.table import Table
from gradpipe.tensorflow.graph import Tensor

INTEGER_PIECES = 4  # A row holds an integer as so many floats, each with 16 of its bits.
_NOT_RESTORED = (
    "The imported table {} has no rows. Restore a checkpoint with a Saver whose var_list had it."
)


def absent_row(table: Table) -> ndarray:
    """Give what stock operations read for an absent id: a constant first value, or else zeros."""
    empty = Table(table.dim, initializer=table.options.initializer, seed=0)
    first, second = empty.lookup([0, 1], training=True)
    return first if np.array_equal(first, second) else np.zeros_like(first)


class ImportedTable:
    """A stock hash table, which a ``Saver`` fills from the checkpoint's bytes. It is only read."""

    def __init__(self, variable: Any) -> None:
        self._name = variable.name
        self._table = variable.table
        self._dim = variable.dim
        self._key_dtype = tf.string if variable.key_dtype == tf.string else tf.int64
        self._value_dtype = variable.value_dtype
        with tf.init_scope(), tf.device("CPU:0"), tf.name_scope("imported"):
            self._rows = tf.raw_ops.MutableHashTableOfTensorsV2(
                key_dtype=self._key_dtype,
                value_dtype=tf.float32,
                value_shape=[self._table.dim],
                use_node_name_sharing=True,
            )
            self._restored = tf.raw_ops.MutableHashTableV2(  # It gets one entry when that is so.
                key_dtype=tf.int64, value_dtype=tf.int64, use_node_name_sharing=True
            )

    @functools.cached_property
    def _absent_row(self) -> ndarray:
        return absent_row(self._table)

    def restore(self, packed: Tensor) -> Tensor:
        """Take the rows out of a table's packed arrays. The result is True once that is done."""
        with tf.device("CPU:0"), tf.name_scope("imported"):
            keys, values = _keys_and_values(packed, self._key_dtype == tf.string)
            rows = tf.reshape(values, [tf.size(keys), self._table.dim])
            filled = tf.raw_ops.LookupTableImportV2(table_handle=self._rows, keys=keys, values=rows)
            with tf.control_dependencies([filled]):
                entry = tf.constant([0], tf.int64)
                noted = tf.raw_ops.LookupTableImportV2(
                    table_handle=self._restored, keys=entry, values=entry
                )
            with tf.control_dependencies([noted]):
                return tf.identity(True)

    def lookup(self, ids: Tensor) -> Tensor:
        with tf.device("CPU:0"), tf.name_scope("imported"):
            is_restored = tf.raw_ops.LookupTableSizeV2(table_handle=self._restored) > 0
            check = tf.debugging.Assert(is_restored, [_NOT_RESTORED.format(self._name)])
            with tf.control_dependencies([check]):
                rows = tf.raw_ops.LookupTableFindV2(
                    table_handle=self._rows,
                    keys=tf.cast(tf.reshape(ids, [-1]), self._key_dtype),
                    default_value=self._absent_row,
                )
            if self._value_dtype.is_integer:
                pieces = tf.cast(tf.reshape(rows, [-1, INTEGER_PIECES]), tf.uint16)
                rows = tf.cast(tf.bitcast(pieces, tf.int64), self._value_dtype)
            rows = tf.reshape(rows, tf.concat([tf.shape(ids), [self._dim]], 0))
            return tf.ensure_shape(rows, ids.shape.concatenate([self._dim]))


@tf.function(autograph=False)  # So that a graph has these operations once, for all its tables.
def _keys_and_values(packed: Tensor, has_strings: bool) -> tuple[Tensor, Tensor]:
    """Read a snapshot's keys and its flat rows, as `gradpipe.saving.format.packing` lays them."""
    start = 8 + tf.bitcast(packed[:8], tf.int64)
    header = tf.strings.reduce_join(_characters(packed[8:start]))

    def bytes_of(name: str) -> Tensor:
        entry = rf'.*"{name}":\{{[^}}]*"data_offsets":\[(\d+),(\d+)\].*'
        begin, end = (
            start + tf.strings.to_number(tf.strings.regex_replace(header, entry, group), tf.int64)
            for group in (r"\1", r"\2")
        )
        return packed[begin:end]

    values = tf.bitcast(tf.reshape(bytes_of("rows"), [-1, 4]), tf.float32)
    ids = tf.bitcast(tf.reshape(bytes_of("ids"), [-1, 8]), tf.int64)
    if not has_strings:
        return ids, values
    lengths = ids
    owners = tf.repeat(tf.range(tf.size(lengths)), lengths)
    characters = _characters(bytes_of("text"))
    return tf.strings.unsorted_segment_join(characters, owners, tf.size(lengths)), values


def _characters(data: Tensor) -> Tensor:
    """Turn each uint8 into a string of that one byte."""
    return tf.gather([bytes([value]) for value in range(256)], tf.cast(data, tf.int32))
