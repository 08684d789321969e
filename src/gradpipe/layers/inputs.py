"""One field's ids as a layer takes them: the shapes that they may have, and which of them count."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradpipe.ids.column import Column
from gradpipe.ids.conversion import as_kind, split
from gradpipe.ids.keys import MixedIds
from gradpipe.ids.reading import column_of, padding_key

from .layer import FieldSchema
from .ops import Bags, Tensor, TensorOps


class TensorIds(NamedTuple):
    """A field's ids where they must stay tensors: in a graph, and in a static layer.

    Attributes:
        values: The ids, which are flat if they are in bags.
        present: Which of them are not missing, if any may be.
        bags: How they are divided, if the field has a combiner.
    """

    values: Tensor
    present: Tensor = None
    bags: Bags | None = None


def not_one_id(what: str) -> ValueError:
    """Make the error for a column that has ``what`` in place of one id for each example."""
    return ValueError(
        f"the column has {what}, which is more than one id for each example. Give the field a "
        "combiner, or the layer output='dict'."
    )


def check_dense_shape(shape: Sequence[int | None], field: FieldSchema, as_dict: bool) -> None:
    """Raise unless a frame's column of this shape suits its field. A size may be unknown."""
    if not len(shape):
        raise ValueError("the column is one id. Pass one for each example.")
    if field.combiner is not None or field.max_len is not None:
        if len(shape) > 2:
            raise ValueError(f"the column has shape {tuple(shape)}. Pass [batch, n], or lists.")
    elif not as_dict and tuple(shape[1:]) not in ((), (1,), (None,)):
        raise not_one_id(f"shape {tuple(shape)}")


def text_in_a_bag() -> ValueError:
    return ValueError(
        "the field takes lists, but the column has one text for each example, which may be a "
        "list that was written to a file. Give the field a separator=, or pass lists."
    )


def field_column(given: object, field: FieldSchema) -> Column:
    """Read a frame's column as a field's ids: in its declared kind, and with any text split."""
    if not field.takes_lists:
        column = column_of(given, of_frame=True, allow_lists=True, kind=field.kind)
        are_even_lists = isinstance(given, list | tuple) and len(column.shape) == 2
        return column.rows_as_bags() if are_even_lists else column  # As uneven ones would be.
    try:
        column = column_of(given, of_frame=True, allow_lists=True)
    except MixedIds:
        kind = "string" if field.kind or field.separator else None
        column = column_of(given, of_frame=True, allow_lists=True, kind=kind)
    is_flat = column.offsets is None and len(column.shape) == 1
    if field.separator is not None:
        column = split(column, field.separator) if is_flat else column
        return as_kind(column, field.kind or "string")
    if is_flat and column.kind == "string":
        raise text_in_a_bag()
    return as_kind(column, field.kind)


def fitted(column: Column, field: FieldSchema, as_dict: bool) -> Column:
    """Shape a frame's column for its field: as bags, as single ids, or in a dict as a sequence."""
    if field.max_len is not None:
        return _last_ids(column, field, field.max_len)
    if column.offsets is None:
        if len(column.shape) == 1:
            return column
        check_dense_shape(column.shape, field, as_dict)
    if field.combiner is not None:
        return column.rows_as_bags() if column.offsets is None else column
    if as_dict:
        return column
    single_ids = column.single()
    if single_ids is None:
        raise not_one_id("lists")
    return single_ids


def _last_ids(column: Column, field: FieldSchema, count: int) -> Column:
    if column.offsets is None:
        check_dense_shape(column.shape, field, True)
        column = column.rows_as_bags()
    is_padding = np.zeros(len(column.values), bool)
    if field.padding_id is not None and column.kind is not None:
        key = padding_key(field.padding_id, column.kind)
        if column.strings is None:
            is_padding = column.values == key
        else:
            is_padding = column.strings.equal(key[0])[column.values]
    return column.last_of_each(count, is_padding & column.mask)


def find_padding(ops: TensorOps, field: FieldSchema, ids: TensorIds) -> Tensor:
    """Say which ids are the field's padding, or give None if it has none."""
    if field.padding_id is None:
        return None
    is_padding = ops.is_padding(ids.values, field.padding_id)
    return is_padding if ids.present is None else is_padding & ids.present


def weighted_bags(
    ops: TensorOps, field: FieldSchema, ids: TensorIds, is_padding: Tensor, weights: Tensor
) -> Bags | None:
    """Give the ids' bags, in which those that do not count have the weight 0.

    Padding never counts. A missing value counts only if it reads a default row.
    """
    if ids.bags is None:
        return None
    counts = None if is_padding is None else ~is_padding
    if ids.present is not None and not field.has_default_row:
        counts = ids.present if counts is None else counts & ids.present
    if counts is None:
        return ids.bags.with_weights(weights)
    if weights is None:
        return ids.bags.with_weights(counts)
    return ids.bags.with_weights(ops.where(counts, weights, 0.0))
