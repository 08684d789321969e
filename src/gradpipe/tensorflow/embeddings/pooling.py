"""Bags and ``max_norm`` in stock operations: for weights and their gradient, and for export."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from gradpipe.tensorflow.graph import Tensor

from .inputs import Ids, rows_of


def limit_norm(rows: Tensor, max_norm: float | None) -> Tensor:
    return rows if max_norm is None else tf.clip_by_norm(rows, max_norm, axes=[-1])


def as_bags(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each bag's start among the flat ids and then the end, and the shape of the bags."""
    if isinstance(ids, tf.RaggedTensor):
        if ids.shape.rank != 2:
            raise ValueError(f"ragged ids have rank {ids.shape.rank}. Pass [bags, (n)].")
        offsets = tf.cast(ids.row_splits, tf.int64)
        return offsets, tf.shape(offsets) - 1
    if ids.shape.rank is not None and ids.shape.rank < 2:
        raise ValueError(f"ids have shape {ids.shape}. Pass [bags, n], or a ragged tensor.")
    shape = tf.shape(ids)[:-1]
    return tf.cast(tf.range(tf.reduce_prod(shape) + 1) * tf.shape(ids)[-1], tf.int64), shape


def flat_weights(weights: Tensor, ids: Ids) -> Tensor:
    """A float32 vector, from a tensor with the ids' structure."""
    weights = rows_of(weights) if isinstance(weights, tf.SparseTensor) else weights
    flat, weights = ids.flat.tensor, tf.cast(Ids(weights).flat.tensor, tf.float32)
    if not weights.shape.is_compatible_with(flat.shape):
        raise ValueError(
            f"there are {weights.shape[0]} weights for {flat.shape[0]} ids. Pass one for each."
        )
    return tf.reshape(weights, tf.shape(flat))  # Checks the same when a graph runs.


def pool(rows: Tensor, offsets: Tensor, weights: Tensor, combiner: str) -> Tensor:
    """Combine ``rows``, one for each id, in bags."""
    bags = tf.ragged.row_splits_to_segment_ids(offsets)
    count = tf.size(offsets) - 1
    return _pool_with(
        lambda x: tf.math.unsorted_segment_sum(x, bags, count), rows, weights, combiner
    )


def pool_evenly(rows: Tensor, shape: Tensor, weights: Tensor, combiner: str) -> Tensor:
    """`pool` along the last axis of dense ids of this shape, in operations that any runtime has."""
    bags = [tf.reduce_prod(shape[:-1]), shape[-1]]

    def add_up(values: Tensor) -> Tensor:
        return tf.reduce_sum(tf.reshape(values, [*bags, *values.shape[1:]]), 1)

    return _pool_with(add_up, rows, weights, combiner)


def _pool_with(
    add_up: Callable[[Tensor], Tensor], rows: Tensor, weights: Tensor, combiner: str
) -> Tensor:
    sums = add_up(rows * weights[:, None])
    if combiner == "sum":
        return sums
    totals = add_up(weights if combiner == "mean" else weights**2)
    usable = tf.not_equal(totals, 0)
    safe = tf.where(usable, totals, 1.0)
    return (
        sums
        * (tf.cast(usable, tf.float32) / (safe if combiner == "mean" else tf.sqrt(safe)))[:, None]
    )
