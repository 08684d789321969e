"""The layer's stock operations in TensorFlow.

tf2onnx has no ``searchsorted`` and no ``bitcast``, and compares strings as if they were numbers.
It only logs that, and writes a file that cannot run. So some operations differ for ONNX.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradpipe.ids.keys import Id
from gradpipe.ids.reading import padding_key
from gradpipe.layers.ops import Bags, Barred
from gradpipe.tensorflow import quirks
from gradpipe.tensorflow.graph import Tensor


def limit_norm(rows: Tensor, max_norm: float | None) -> Tensor:
    return rows if max_norm is None else tf.clip_by_norm(rows, max_norm, axes=[-1])


class TensorFlowOps:
    """See `gradpipe.layers.ops.TensorOps`. The offsets of bags end with the number of ids."""

    def __init__(self) -> None:
        self.for_onnx = quirks.is_converting_to_onnx()

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return tf.concat(list(tensors), axis)

    def stack(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return tf.stack(list(tensors), axis)

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return tf.reshape(tensor, shape)

    def where(self, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
        return tf.where(condition, chosen, otherwise)

    def equal(self, left: Tensor, right: Tensor) -> Tensor:
        return tf.equal(left, right)

    def sqrt(self, tensor: Tensor) -> Tensor:
        return tf.sqrt(tensor)

    def zeros_like(self, tensor: Tensor) -> Tensor:
        return tf.zeros_like(tensor)

    def ones_like(self, tensor: Tensor) -> Tensor:
        return tf.ones_like(tensor)

    def search_sorted(self, sorted_ids: Tensor, ids: Tensor) -> Tensor:
        return tf.searchsorted(sorted_ids, ids, out_type=tf.int64)

    def zeros(self, size: int, template: Tensor) -> Tensor:
        return tf.zeros(size, template.dtype)

    def cast(self, tensor: Tensor, template: Tensor) -> Tensor:
        return tf.cast(tf.convert_to_tensor(tensor), template.dtype)

    def split(self, tensor: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return tf.split(tensor, list(widths), -1)

    def take(self, tensor: Tensor, positions: Tensor) -> Tensor:
        return tf.gather(tensor, positions)

    def as_int64(self, ids: Tensor) -> Tensor:
        if ids.dtype == tf.uint64 and not self.for_onnx:
            return tf.bitcast(ids, tf.int64)
        return tf.cast(ids, tf.int64)

    def is_unsigned(self, ids: Tensor) -> bool:
        return ids.dtype == tf.uint64

    def is_padding(self, ids: Tensor, padding_id: Id) -> Tensor:
        kind = ids.dtype.name if ids.dtype in (tf.string, tf.uint64) else "int64"
        key: np.ndarray = padding_key(padding_id, kind)
        if kind != "string":
            return tf.equal(self.as_int64(ids), tf.constant(key[0]))
        if not self.for_onnx:
            return tf.equal(ids, tf.constant(key[0]))
        numbers = tf.unique(tf.concat([tf.constant(key), tf.reshape(ids, [-1])], 0), tf.int64).idx
        return tf.reshape(tf.equal(numbers[1:], numbers[0]), tf.shape(ids))

    def top_k(self, scores: Tensor, k: int, barred: Sequence[Barred]) -> tuple[Tensor, Tensor]:
        for columns, rows in barred:
            lowest = tf.fill(tf.shape(columns), -np.inf)
            if rows is None:
                open_columns = tf.zeros(tf.shape(scores)[1:])
                is_barred = tf.tensor_scatter_nd_update(open_columns, columns[:, None], lowest) < 0
                scores = tf.where(is_barred, -np.inf, scores)
            else:
                scores = tf.tensor_scatter_nd_update(scores, tf.stack([rows, columns], 1), lowest)
        best, columns = tf.math.top_k(scores[:, :-1], k)
        return best, tf.cast(columns, tf.int64)

    def limit_norm(self, rows: Tensor, max_norm: float) -> Tensor:
        return limit_norm(rows, max_norm)

    def sum_bags(self, rows: Tensor, bags: Bags) -> Tensor:
        if bags.weights is not None:
            rows = rows * bags.weights[:, None]
        if bags.shape is not None:  # Every runtime has these operations.
            return tf.reduce_sum(tf.reshape(rows, [*bags.shape, rows.shape[1]]), 1)
        if not self.for_onnx:
            return _sum_segments(rows, bags.offsets)
        # tf2onnx's sum of segments fails if there are no ids, so it gets one more bag of one.
        offsets = tf.concat([bags.offsets, bags.offsets[-1:] + 1], 0)
        return _sum_segments(tf.pad(rows, [[0, 1], [0, 0]]), offsets)[:-1]

    def unflatten(self, rows: Tensor, ids: Any) -> Tensor:
        """Give rows the structure of a dense or ragged tensor of ids."""
        is_ragged = isinstance(ids, tf.RaggedTensor)
        values = ids.flat_values if is_ragged else ids
        rows = in_shape(rows, tf.shape(values), values.shape)
        return ids.with_flat_values(rows) if is_ragged else rows


def _sum_segments(rows: Tensor, offsets: Tensor) -> Tensor:
    bag_of_each_row = tf.ragged.row_splits_to_segment_ids(offsets)
    return tf.math.unsorted_segment_sum(rows, bag_of_each_row, tf.size(offsets) - 1)


def in_shape(rows: Tensor, shape: Tensor, known_shape: Any) -> Tensor:
    """Spread the first axis of rows over a shape, of which a trace has ``known_shape``."""
    row_shape = rows.shape.as_list()[1:]
    rows = tf.reshape(rows, tf.concat([shape, row_shape], 0))
    rows.set_shape(tf.TensorShape(known_shape).concatenate(row_shape))
    return rows
