"""A part's tensors on their way through a callback, and the batch that they make there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy import ndarray

from gradpipe.ids.batch import Batch, even_columns
from gradpipe.ids.column import Column, checked_offsets
from gradpipe.ids.keys import naming
from gradpipe.ids.reading import as_ids
from gradpipe.ids.strings import MISSING, Strings
from gradpipe.layers import live
from gradpipe.layers.inputs import TensorIds
from gradpipe.layers.layer import Part
from gradpipe.tables.stores.group import StoreGroup
from gradpipe.tensorflow.graph import Tensor


class _Form(NamedTuple):
    """Which tensors one field has."""

    has_strings: bool
    has_mask: bool
    has_offsets: bool
    has_weights: bool


class Packing(NamedTuple):
    """How a callback's arrays divide among a part's fields. It holds no tensor.

    Attributes:
        forms: One for each field, or none if there is one matrix with a column for each.
    """

    part: Part
    forms: Sequence[_Form]

    @property
    def string_fields(self) -> list[int]:
        return [place for place, form in enumerate(self.forms) if form.has_strings]

    def batch(self, arrays: Sequence[ndarray], group: StoreGroup, training: bool) -> Batch:
        if not self.forms:
            by_field = even_columns(arrays[0].T, self.part.names)
            return live.batch_for(self.part, group.spaces, by_field, {}, training)
        unread = iter(arrays)
        strings = self._strings(unread) if self.string_fields else iter(())
        columns = []
        weights = {}
        for place, form in enumerate(self.forms):
            values = next(strings) if form.has_strings else next(unread)
            present = next(unread) if form.has_mask else None
            offsets = next(unread) if form.has_offsets else None
            if form.has_weights:
                weights[place] = next(unread)
            with naming(self.part.names[place]):
                columns.append(_column(values, present, offsets, weights.get(place)))
        return live.batch_for(self.part, group.spaces, columns, weights, training)

    def _strings(self, unread: Iterator[ndarray]) -> Iterator[Strings]:
        """Take the three arrays that hold all strings, and divide those by field."""
        strings = Strings.from_lengths(next(unread), next(unread))
        counts = next(unread).tolist()
        ends = np.cumsum(counts).tolist()
        return iter([strings[end - count : end] for count, end in zip(counts, ends, strict=True)])


def _column(
    values: ndarray | Strings,
    present: ndarray | None,
    offsets: ndarray | None,
    weights: ndarray | None,
) -> Column:
    for vector in (present, weights):
        if vector is not None and vector.shape != (len(values),):
            raise ValueError("its weights or mask do not fit its ids. Pass one for each.")
    if present is not None and isinstance(values, Strings):
        values.lengths[~present] = MISSING
    column = as_ids(Column.of(values, present))
    if offsets is not None:
        column.offsets = checked_offsets(offsets, len(values))
    return column


def pack(
    part: Part, fields: Sequence[TensorIds], weights: Mapping[int, Tensor]
) -> tuple[Packing, list[Tensor]]:
    """List a callback's inputs. All strings go as one run of bytes, or each would be an object."""
    tensors = []
    texts = [ids.values for ids in fields if ids.values.dtype == tf.string]
    if texts:
        every_text = tf.concat(texts, 0)
        tensors.append(tf.io.decode_raw(tf.strings.reduce_join(every_text), tf.uint8))
        tensors.append(tf.strings.length(every_text))
        tensors.append(tf.concat(tf.shape_n(texts), 0))
    forms = []
    for place, ids in enumerate(fields):
        has_strings = ids.values.dtype == tf.string
        offsets = None if ids.bags is None else ids.bags.offsets
        others = ids.present, offsets, weights.get(place)
        forms.append(_Form(has_strings, *(tensor is not None for tensor in others)))
        if not has_strings:
            tensors.append(ids.values)
        tensors += [tensor for tensor in others if tensor is not None]
    return Packing(part, forms), tensors
