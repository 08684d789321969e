"""Reading all of a call's columns in one pass, if they are alike. That spares Python for each."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from . import arrow, objects
from .column import Column
from .conversion import one_string_for_each
from .reading import as_ids
from .strings import Strings

_TEXT_OR_BLANK = {str, type(None)}


class TextColumns(Sequence[Column]):
    """Columns with one string, or a missing value, for each example. They follow one another."""

    def __init__(self, strings: Strings, present: ndarray | None, examples: int) -> None:
        self.strings = strings
        self.present = present
        self.examples = examples

    def __len__(self) -> int:
        return len(self.strings.starts) // self.examples

    def __getitem__(self, number: Any) -> Any:
        if not 0 <= number < len(self):
            raise IndexError(number)
        span = slice(number * self.examples, (number + 1) * self.examples)
        present = None if self.present is None else self.present[span]
        return as_ids(Column.of(self.strings[span], present))


def read_together(columns: Any) -> TextColumns | ndarray | None:
    """Read columns of one length that all have text, or all signed integers. Else give None.

    Integers come as ``[columns, ...]``.
    """
    if type(columns) is ndarray:
        return columns if columns.dtype.kind == "i" else None
    if type(columns) is TextColumns:
        return columns
    first = columns[0]
    if type(first) is ndarray:
        return _of_arrays(columns)
    types = set(map(type, columns))
    if types == {arrow.ImportedColumn}:
        text = arrow.text_of_all(columns)
        return None if text is None else TextColumns(*text, len(text[0]) // len(columns))
    if types != {list} or not first or set(map(len, columns)) != {len(first)}:
        return None
    first_types = {type(column[0]) for column in columns}
    if first_types <= _TEXT_OR_BLANK:
        return _of_text(list(itertools.chain.from_iterable(columns)), len(first))
    if first_types == {int} and set(map(type, itertools.chain.from_iterable(columns))) == {int}:
        try:
            return np.array(columns, np.int64)
        except OverflowError:
            return None
    return None


def _of_arrays(columns: Sequence[Any] | ndarray) -> ndarray | None:
    dtype = columns[0].dtype
    shape = columns[0].shape
    if dtype.kind != "i":
        return None
    if len(columns) == 1:
        return columns[0][None]
    for ids in columns:
        if type(ids) is not ndarray or ids.dtype != dtype or ids.shape != shape:
            return None
    return np.array(columns)


def _of_text(items: list[Any], examples: int) -> TextColumns | None:
    """Give None for all that the reader of one column should convert, or refuse by its name."""
    try:
        return TextColumns(Strings.from_str(items), None, examples)
    except UnicodeError:
        return None
    except TypeError:
        if set(map(type, items)) != _TEXT_OR_BLANK:
            return None
    try:
        column = objects.read(items)
    except UnicodeError:
        return None
    return TextColumns(one_string_for_each(column), column.present, examples)
