"""Ids as rows of bytes, for frameworks that have no strings and would narrow 64-bit integers.

An id's first byte is a tag. An integer's eight bytes follow it, or a string's length in four bytes
and then its text, all little-endian. Zeros fill each id up to the longest, and each list too.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.ids.column import Column
from gradpipe.ids.keys import Id
from gradpipe.ids.reading import as_ids, column_of
from gradpipe.ids.strings import Strings

from .strings import MISSING as MISSING_LENGTH

NO_ELEMENT, MISSING = 0, 1  # The tags of what fills up a list, and of a missing value.
INTEGER, NEGATIVE, UNSIGNED, STRING, UUID = range(0xF1, 0xF6)  # Unsigned ones are above int64.
INTEGER_BYTES = 9
_TEXT_START = 5


class Padded(NamedTuple):
    """A column without lists, and which of its values are not there only to fill one up."""

    column: Column
    is_element: ndarray


def rounded_up(size: int) -> int:
    """Give the next power of two, so that a compiler sees few shapes."""
    return 1 << max(size - 1, 0).bit_length()


def padded(column: Column, *, round_up: bool) -> Padded:
    """Make a matrix of lists, by adding missing values. Any other column stays as it is."""
    if column.offsets is None:
        return Padded(column, np.ones(len(column.values), bool))
    longest = int(column.sizes.max(initial=1))
    is_element = np.arange(rounded_up(longest) if round_up else longest) < column.sizes[:, None]
    matrix = column.flat().spread(is_element.reshape(-1))
    matrix.shape = is_element.shape
    return Padded(matrix, is_element.reshape(-1))


def padded_like(weights: ndarray, ids: Padded) -> ndarray:
    result = np.zeros(len(ids.is_element), np.float32)
    result[ids.is_element] = weights
    return result.reshape(ids.column.shape)


def encode(ids: Padded) -> ndarray:
    """Give uint8 ``[*shape, bytes]``."""
    column = ids.column
    values = column.values[column.mask]
    if column.strings is None:
        rows = np.empty((len(values), INTEGER_BYTES), np.uint8)
        rows[:, 0] = np.where(
            values >= 0, INTEGER, UNSIGNED if column.kind == "uint64" else NEGATIVE
        )
        rows[:, 1:] = values.astype("<i8")[:, None].view(np.uint8)
    else:
        rows = _of_strings(column.strings[values], UUID if column.kind == "uuid" else STRING)
    encoded = np.zeros((len(column.values), rows.shape[1]), np.uint8)
    encoded[:, 0] = ids.is_element
    encoded[column.mask] = rows
    return encoded.reshape(*column.shape, rows.shape[1])


def _of_strings(strings: Strings, tag: int) -> ndarray:
    width = rounded_up(max(_TEXT_START + int(strings.lengths.max(initial=0)), INTEGER_BYTES))
    rows = np.zeros((len(strings), width), np.uint8)
    rows[:, 0] = tag
    rows[:, 1:_TEXT_START] = strings.lengths.astype("<u4")[:, None].view(np.uint8)
    rows[:, _TEXT_START:][np.arange(width - _TEXT_START) < strings.lengths[:, None]] = (
        strings.packed()
    )
    return rows


def encode_one(id: Id) -> ndarray:
    return encode(padded(column_of([id]), round_up=False))[0]


def decode(encoded: ndarray) -> Column:
    """Undo `encode`, for ``[ids, bytes]``. What fills up a list becomes a missing value."""
    encoded = np.ascontiguousarray(encoded)
    tags = encoded[:, 0]
    present = tags > MISSING
    found = set(np.flatnonzero(np.bincount(tags)).tolist()) - {NO_ELEMENT, MISSING}
    if found <= {INTEGER, NEGATIVE} or found <= {INTEGER, UNSIGNED}:
        values = encoded[:, 1:INTEGER_BYTES].copy().view("<u8" if UNSIGNED in found else "<i8")
        return as_ids(Column.of(values[:, 0], present))
    lengths = encoded[:, 1:_TEXT_START].copy().view("<u4")[:, 0].astype(np.int64)
    width = encoded.shape[1]
    if found not in ({STRING}, {UUID}) or lengths[present].max() > width - _TEXT_START:
        raise ValueError(
            "these bytes are not ids of one kind, as tensors() gives them. Pass its result "
            "unchanged. Floats above 2**24 are no ids, since they may have been rounded."
        )
    starts = encoded.ctypes.data + _TEXT_START + width * np.arange(len(encoded))
    column = Column.of(
        Strings(starts, np.where(present, lengths, MISSING_LENGTH), encoded), present
    )
    column.kind = "uuid" if UUID in found else None
    return as_ids(column)
