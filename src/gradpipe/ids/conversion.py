"""Converting a checked column to a declared kind of id, and splitting text into lists."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy import ndarray

from gradpipe.kernels import spelling

from . import uuids
from .column import Column
from .strings import MISSING, Strings

NOT_SPELLED = (
    "is not the decimal spelling of an id of that kind, as 7 is and 007 is not. To keep such "
    "ids as they are written, declare kind='string'."
)
IN_BRACKETS = (
    "is a list that was written as text, whose brackets would become part of its ids. Parse the "
    "column first, as with ast.literal_eval."
)


def as_kind(column: Column, kind: str | None) -> Column:
    """Give the same ids in another kind, or raise if that would lose anything.

    UUIDs do not become strings here, since only their table knows in which form it has those.
    """
    if kind is None or column.kind in (None, kind):
        return column
    if kind == "uuid":
        return as_uuids(as_kind(column, "string"))
    if kind == "string":
        return column if column.kind == "uuid" else _spelled(column)
    if column.strings is not None:
        return _parsed(column, kind)
    if column.values.min() < 0:
        outside = column.values[column.values < 0].view(column.kind)[0]
        raise ValueError(f"the id {outside} does not fit kind={kind!r}. Declare kind='string'.")
    return with_kind(column, kind)


def _spelled(column: Column) -> Column:
    count = len(column.values)
    text = np.empty(spelling.ROOM * count, np.uint8)
    strings = Strings.empty(count, text)
    values = np.require(column.values, requirements=["C", "W"])
    spelling.spell(values, column.kind == "int64", text, strings.starts, strings.lengths)
    if column.present is not None:
        strings.lengths[~column.present] = MISSING
    return replace(column, values=np.arange(count), strings=strings, kind="string")


def one_string_for_each(column: Column) -> Strings:
    assert column.strings is not None
    if column.present is None:
        return column.strings[column.values]
    strings = column.strings[column.values * column.present]
    strings.lengths[~column.present] = MISSING
    return strings


def with_kind(column: Column, kind: str) -> Column:
    return replace(column, kind=kind)


def _with_rows_as_strings(column: Column, matrix: ndarray, present: ndarray, kind: str) -> Column:
    """Give each value of a column a row of a uint8 matrix as its string."""
    if not present.any():
        blank = np.zeros(len(matrix), np.int64)
        return replace(column, values=blank, strings=None, present=present, kind=None)
    strings = Strings.from_rows(matrix)
    strings.lengths[~present] = MISSING
    mask = None if present.all() else present
    return replace(column, values=np.arange(len(matrix)), strings=strings, present=mask, kind=kind)


def as_uuids(column: Column) -> Column:
    """Read a column's strings as UUIDs. Empty text is a blank."""
    strings = one_string_for_each(column)
    text = uuids.text_of(uuids.bytes_of(strings))
    return _with_rows_as_strings(column, text, strings.lengths > 0, "uuid")


def uuids_as_bytes(column: Column) -> Column:
    matrix = uuids.bytes_of(one_string_for_each(column))
    return _with_rows_as_strings(column, matrix, column.mask, "string")


def _parsed(column: Column, kind: str) -> Column:
    """Read text as integers. Empty text is a blank, as some readers of CSV give it."""
    strings = one_string_for_each(column)
    values = np.empty(len(strings), np.int64)
    wrong = spelling.parse(strings.starts, strings.lengths, kind == "int64", values)
    if wrong >= 0:
        raise ValueError(f"with kind={kind!r}, the text {strings.shown(wrong)} {NOT_SPELLED}")
    present = strings.lengths > 0
    return replace(
        column,
        values=values,
        strings=None,
        present=None if present.all() else present,
        kind=kind if present.any() else None,
    )


def split(column: Column, separator: str) -> Column:
    """Make a list of each text in a vector. A missing text becomes one missing element.

    A number counts as its text, since a reader takes a column of single ids for numbers.
    """
    if column.kind is None:
        return column.rows_as_bags()
    strings = one_string_for_each(as_kind(column, "string"))
    most = int((strings.lengths.sum() + 2 * len(strings)) // 2)
    pieces = np.empty((2, most), np.int64)
    offsets = np.empty(len(strings) + 1, np.int64)
    mark = np.frombuffer(bytearray(separator.encode()), np.uint8)
    wrong = spelling.split(strings.starts, strings.lengths, mark, pieces, offsets)
    if wrong >= 0:
        raise ValueError(f"the text {strings.shown(wrong)} {IN_BRACKETS}")
    count = offsets[-1]
    lists = Column.of(Strings(pieces[0, :count], pieces[1, :count], strings.owner))
    lists.offsets = offsets
    if count:
        lists.kind = "string"
    else:
        lists.strings = None
    return lists if column.present is None else lists.spread_lists(column.present)
