"""Columns as users hold them. No library is imported to read its objects."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from . import arrow, objects
from .column import Column
from .keys import NO_IDS, UNEVEN, Id, check_kind, naming, refusal

_EXACT = 2**53
_MOST_SHOWN = 50  # Of a frame's columns, in an error.
_SCALARS = {str, bytes, int, type(None)}


def column_of(given: object, *, named: bool = False, lists: bool = False) -> Column:
    """Ids. A ``named`` column is a frame's, where blanks make float64 of integers.

    With ``lists``, a list of Python's lists may be uneven.
    """
    if type(given) is ndarray and given.dtype == NO_IDS.dtype and given.size:
        return Column(given.ravel(), given.shape, kind="int64")
    if isinstance(given, Column):
        return given
    column = _read(given)
    if column.offsets is not None and isinstance(given, list | tuple) and not lists:
        raise ValueError(UNEVEN)
    return checked(column, column.values.dtype == np.float64 and (named or _is_of_a_frame(given)))


def checked(column: Column, whole_floats: bool = False) -> Column:
    """The column that was read, with its kind, and with ids as its values."""
    values, present = column.values, column.present
    if values.dtype.kind == "f" and values.size:
        if not whole_floats:
            raise refusal(values.dtype.name)
        values, present = _whole(values, column.mask & ~np.isnan(values))
    if not (len(values) if present is None else present.any()):
        column.values, column.strings = np.zeros(len(values), np.int64), None
    elif column.strings is not None:
        column.kind = "string"
    elif values.dtype.kind in "iu":
        column.kind = "uint64" if values.dtype.str[1:] == "u8" else "int64"
        values = np.ascontiguousarray(values, column.kind).view(np.int64)
        column.values = values if present is None else values * present
    else:
        raise refusal(values.dtype.name)
    column.present = present
    return column


def weights_of(given: object, ids: Column | None) -> ndarray:
    """A float32 vector, with a weight for each of the ``ids`` if those are known."""
    weights = _read(given)
    ids = ids or Column.of(weights.values)
    if weights.strings is not None or weights.values.dtype.kind not in "fiu":
        raise TypeError("weights are not numbers. Pass one float for each id.")
    uneven = weights.offsets is not None and ids.offsets is not None
    if len(weights.values) != len(ids.values) or (uneven and (weights.sizes != ids.sizes).any()):
        raise ValueError("weights differ from ids in shape. Pass one weight for each id.")
    if weights.present is not None and (ids.mask & ~weights.present).any():
        raise ValueError("some ids have a missing weight. Fill those in.")
    return np.where(ids.mask, weights.values, 0).astype(np.float32)


def _whole(values: ndarray, present: ndarray) -> tuple[ndarray, ndarray | None]:
    values = np.where(present, values, 0)
    if not (usable := (np.abs(values) < _EXACT) & (values == np.floor(values))).all():
        raise ValueError(
            f"ids are float64, and {values[usable.argmin()]} is not a whole number below 2**53, "
            "which is all that those hold exactly. Read the column as strings, or as nullable "
            "integers (in pandas, dtype='Int64')."
        )
    return values.astype(np.int64), None if present.all() else present


def _library(given: object) -> str:
    return type(given).__module__.partition(".")[0]


def _is_of_pandas(given: object) -> bool:
    return any(kind.__module__.startswith("pandas") for kind in type(given).__mro__[:-1])


def _is_of_a_frame(given: object) -> bool:
    return type(given) is arrow.Exported or _is_of_pandas(given) or arrow.is_arrow(given)


def _has_polars_objects(given: object) -> bool:
    """Say whether it is a column of Python's objects, which polars exports as their addresses."""
    dtype = getattr(given, "dtype", None)
    while hasattr(dtype, "inner"):
        dtype = dtype.inner  # type: ignore[union-attr]
    return type(dtype).__name__ == "Object" and hasattr(given, "to_list")


def _read(given: Any) -> Column:
    if type(given) is arrow.Exported:
        return arrow.read(given)
    if type(given) is list and given and type(given[0]) in _SCALARS:
        return objects.read(given)
    if not isinstance(given, ndarray) and not hasattr(type(given), "columns"):
        if _is_of_pandas(given) and hasattr(given, "dtype"):
            return _from_pandas(getattr(given, "array", given))
        if _has_polars_objects(given):
            return objects.read(given.to_list())
        if _library(given) == "polars" and type(given.dtype).__name__ in ("Categorical", "Enum"):
            given = given.cast(str)  # Its export would list all categories.
        if arrow.is_arrow(given):
            return arrow.read(given)
    # Lists go through objects: NumPy would turn mixed values into floats or strings.
    array = np.asarray(given) if hasattr(given, "__array__") else np.array(given, object)
    shown = ~np.ma.getmaskarray(given) if isinstance(given, np.ma.MaskedArray) else None
    if array.dtype.kind not in "OUST":
        return Column.of(array, shown)
    if shown is not None:
        array = array.astype(object)
        array[~shown] = None
    column = objects.read(array.ravel().tolist())
    if column.offsets is None:
        column.shape = array.shape
    elif array.ndim != 1:
        raise ValueError(UNEVEN)
    return column


def _from_pandas(array: Any) -> Column:
    dtype = array.dtype
    if hasattr(dtype, "categories"):
        codes, words = array.codes.astype(np.int64), dtype.categories
        present = codes >= 0
        if len(words) <= len(codes):
            return _read(words).take(codes, present)
        return _read(words.take(codes[present])).spread(present)
    if getattr(dtype, "storage", None) == "pyarrow":
        return arrow.read(array.__arrow_array__())
    if dtype.kind in "iu" and (missing := np.asarray(array.isna())).any():
        return Column.of(array.to_numpy(f"{dtype.kind}{dtype.itemsize}", na_value=0), ~missing)
    return _read(np.asarray(array))


def parse(ids: object) -> tuple[ndarray, str | None, tuple[int, ...]]:
    """Keys, their kind and their shape, where each must be there. An empty list has no kind."""
    column = column_of(ids)
    if column.offsets is not None:
        raise ValueError(UNEVEN)
    if column.present is not None:
        raise TypeError("some ids are missing, and a missing value has no row. Leave those out.")
    return column.keys(), column.kind, column.shape


def padding_key(padding_id: Id, kind: str | None) -> ndarray:
    """``padding_id`` as one key of a table of ``kind`` ids."""
    keys, padding_kind, shape = parse(padding_id)
    if shape:
        raise ValueError(f"padding_id is {padding_id!r}, which is not one id. Pass a single id.")
    with naming(f"padding_id {padding_id!r}"):
        check_kind(keys, padding_kind, kind)
    return keys[:1]


def named_columns(inputs: Any, names: Sequence[str]) -> list[Any] | None:
    """The fields' columns of a mapping, frame, Arrow table, record array or named tuple.

    None if its columns have no names, as those of a matrix: then their order counts.
    """
    given: Collection[object]
    column: Callable[[str], object]
    if isinstance(inputs, Mapping):
        given, column = inputs.keys(), inputs.__getitem__
    elif isinstance(inputs, tuple) and hasattr(inputs, "_fields"):
        given, column = inputs._fields, inputs.__getattribute__
    elif isinstance(inputs, ndarray):
        given, column = inputs.dtype.names or (), inputs.__getitem__
    elif hasattr(inputs, "__getitem__"):
        listed = getattr(inputs, "column_names", None) or getattr(inputs, "columns", ())
        given, column = dict.fromkeys(listed), inputs.__getitem__
    else:
        return None
    if all(map(given.__contains__, names)):
        if _library(inputs) == "pyarrow":
            return arrow.columns_of(inputs.select(names), len(names))
        return list(map(column, names))
    present = list(given)
    if not isinstance(inputs, Mapping) and present == list(range(len(present))):
        return None  # It has no columns, or pandas has only numbered them.
    missing = [name for name in names if name not in given]
    more = f" and {len(present) - _MOST_SHOWN} more" if len(present) > _MOST_SHOWN else ""
    raise ValueError(
        f"The input lacks {missing}. Its columns are {present[:_MOST_SHOWN]}{more}. Give it a "
        "column with the exact name of each field."
    )


def columns_of(matrix: object, names: Sequence[str]) -> ndarray:
    """``[..., fields]`` with the fields first."""
    array = matrix if isinstance(matrix, ndarray) else np.array(matrix, object)
    check_columns(array.shape, names)
    return array.T if array.ndim == 2 else np.moveaxis(array, -1, 0)


def check_columns(shape: Sequence[int | None], names: Sequence[str]) -> None:
    if len(shape) < 2 or shape[-1] not in (len(names), None):
        raise ValueError(
            f"ids have shape {tuple(shape)}, but there are {len(names)} fields. "
            f"Pass [batch, {len(names)}], or a dict by field name."
        )
