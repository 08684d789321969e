"""Bags and ``max_norm`` in stock operations: for weights and their gradient, and for export."""

from __future__ import annotations

import tensorflow as tf

from ..pipeline.backend import Tensor


def limit_norm(rows: Tensor, max_norm: float | None) -> Tensor:
    return rows if max_norm is None else tf.clip_by_norm(rows, max_norm, axes=[-1])


def as_bags(ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Flat ids, each bag's start and then the end, flat weights, and the shape of the bags."""
    if isinstance(ids, tf.SparseTensor):
        ids = tf.RaggedTensor.from_value_rowids(*_sparse_rows(ids), ids.dense_shape[0])
    if isinstance(weights, tf.SparseTensor):
        weights = _sparse_rows(weights)[0]
    elif isinstance(weights, tf.RaggedTensor):
        weights = weights.flat_values
    elif weights is not None and isinstance(ids, tf.RaggedTensor):
        weights = tf.ragged.constant(weights).flat_values if isinstance(weights, list) else weights
    if isinstance(ids, tf.RaggedTensor):
        if ids.shape.rank != 2:
            raise ValueError(f"ragged ids have rank {ids.shape.rank}. Pass [bags, (n)].")
        flat, offsets = ids.flat_values, tf.cast(ids.row_splits, tf.int64)
        shape = tf.shape(offsets) - 1
    else:
        if ids.shape.rank is not None and ids.shape.rank < 2:
            raise ValueError(f"ids have shape {ids.shape}. Pass [bags, n], or a ragged tensor.")
        flat, shape = tf.reshape(ids, [-1]), tf.shape(ids)[:-1]
        offsets = tf.cast(tf.range(tf.reduce_prod(shape) + 1) * tf.shape(ids)[-1], tf.int64)
    if weights is not None:
        weights = tf.reshape(tf.cast(weights, tf.float32), [-1])
        if not weights.shape.is_compatible_with(flat.shape):
            raise ValueError(
                f"there are {weights.shape[0]} weights for {flat.shape[0]} ids. Pass one for each."
            )
        weights = tf.reshape(weights, tf.shape(flat))  # Checks the same when a graph runs.
    return flat, offsets, weights, shape


def _sparse_rows(tensor: Tensor) -> tuple[Tensor, Tensor]:
    if tensor.shape.rank != 2:
        raise ValueError(f"sparse input has rank {tensor.shape.rank}. Pass [bags, n].")
    order = tf.argsort(tensor.indices[:, 0], stable=True)
    return tf.gather(tensor.values, order), tf.gather(tensor.indices[:, 0], order)


def pool(rows: Tensor, offsets: Tensor, weights: Tensor, combiner: str) -> Tensor:
    """Combine ``rows``, one for each id, in bags."""
    bags = tf.ragged.row_splits_to_segment_ids(offsets)
    count = tf.size(offsets) - 1
    sums = tf.math.unsorted_segment_sum(rows * weights[:, None], bags, count)
    if combiner == "sum":
        return sums
    totals = tf.math.unsorted_segment_sum(
        weights if combiner == "mean" else weights**2, bags, count
    )
    usable = tf.not_equal(totals, 0)
    safe = tf.where(usable, totals, 1.0)
    return (
        sums
        * (tf.cast(usable, tf.float32) / (safe if combiner == "mean" else tf.sqrt(safe)))[:, None]
    )
