"""The batches by which a live layer's tables are read. It is all NumPy, for any front end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.ids.batch import Batch, Columns, DistinctIds, build_batch, joined_per_id
from gradpipe.ids.column import Column, offsets_for
from gradpipe.ids.reading import column_of
from gradpipe.ids.space import IdSpace

from .layer import Part


class DistinctBags(NamedTuple):
    """A field's bags, for pooling the rows of its distinct ids.

    Attributes:
        offsets: Where each bag starts among the ids that count, and where the last one ends.
        row_numbers: The row of each id that counts. Missing values have one after all the others.
        counted: The places of the ids that count among those that were given, unless all do.
    """

    offsets: ndarray
    row_numbers: ndarray
    counted: ndarray | None


def batch_for(
    part: Part,
    spaces: Sequence[IdSpace],
    columns: Columns,
    weights: Mapping[int, ndarray],
    training: bool,
) -> Batch:
    """Build a part's batch. ``weights`` are those that the kernels apply, by the fields' places."""
    batch = build_batch(spaces, columns, training, part.paddings, part.names)
    if weights:
        all_columns = [column_of(column) for column in columns]
        batch.weigh(part.combiners, joined_per_id(all_columns, weights, np.float32))
    elif part.pools_in_kernels:
        batch.weigh(part.combiners, None)
    return batch


def distinct_bags(part: Part, column: Column, batch: Batch, distinct: DistinctIds) -> DistinctBags:
    """Describe the bags of a part's one field.

    The batch has lost the padding and the missing values. With a default row, the latter count.
    """
    places = distinct.places
    if batch.kept is None:
        return DistinctBags(batch.offsets, places, None)
    if not part.defaulted or column.present is None:
        return DistinctBags(batch.offsets, places, np.flatnonzero(batch.kept))
    counts = batch.kept | ~column.present
    row_numbers = np.full(len(counts), len(distinct.ids))
    row_numbers[batch.kept] = places
    counted_before = offsets_for(counts)
    return DistinctBags(counted_before[column.offsets], row_numbers[counts], np.flatnonzero(counts))
