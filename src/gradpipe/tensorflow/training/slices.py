"""Sparse gradients as ``IndexedSlices`` that remember what is known of them.

TensorFlow wants a gradient for each weight, so a lookup's one gradient is split by field. Each
piece notes where it came from, and the update takes the whole again if all pieces reach it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tensorflow.graph import Tensor
from gradpipe.tensorflow.weights import table_gradient


class LookupGradients(NamedTuple):
    """The tensors of one call's `RowGradients`, and the tables that they are for.

    ``rows`` is a matrix if all fields have one width, and else a vector.
    """

    group: StoreGroup
    ids: Tensor
    rows: Tensor
    counts: Tensor
    positions: Tensor
    epochs: Tensor


class FieldOfLookup(NamedTuple):
    """One field of a lookup's gradients, with the rows that it had there."""

    whole: LookupGradients
    field: int
    rows: Tensor


class Distinct(NamedTuple):
    """What is known of ``IndexedSlices`` whose ids need no second merge.

    Attributes:
        norm: The L2 norm of ``rows``, if it has been taken.
    """

    rows: Tensor
    norm: Tensor = None
    lookup: FieldOfLookup | None = None


def distinct_slices(ids: Tensor, facts: Distinct, shape: Sequence[int]) -> tf.IndexedSlices:
    """Make slices that `known_distinct` recognises. A table's ``shape`` has no rows."""
    ids.gradpipe_distinct = facts
    of_table = shape[0] == 0
    dense_shape = table_gradient.dense_shape(shape[1]) if of_table else tf.constant(shape)
    return tf.IndexedSlices(facts.rows, ids, dense_shape)


def known_distinct(slices: tf.IndexedSlices) -> Distinct | None:
    """Return what `distinct_slices` noted, without the norm if the rows have been replaced."""
    facts = getattr(slices.indices, "gradpipe_distinct", None)
    if facts is None or facts.rows is slices.values:
        return facts
    return facts._replace(norm=None)


def split_by_field(whole: LookupGradients, norms: Tensor) -> list[tf.IndexedSlices]:
    dims = whole.group.widths.dims
    ids = [whole.ids]
    rows = [whole.rows]
    if len(dims) > 1:
        ids = tf.split(whole.ids, whole.counts, num=len(dims))
        if whole.rows.shape.rank == 2:
            rows = tf.split(whole.rows, whole.counts, num=len(dims))
        else:
            vectors = tf.split(whole.rows, whole.counts * dims, num=len(dims))
            rows = [tf.reshape(vectors[field], [-1, dim]) for field, dim in enumerate(dims)]
    slices = []
    for field, norm in enumerate(tf.unstack(norms, len(dims))):
        facts = Distinct(rows[field], norm, FieldOfLookup(whole, field, rows[field]))
        slices.append(distinct_slices(ids[field], facts, (0, dims[field])))
    return slices
