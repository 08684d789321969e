"""Reading one column of ids or weights, as a user holds it. No library is imported for that."""

from __future__ import annotations

import uuid
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from . import arrow, objects
from .column import Column
from .conversion import as_kind
from .keys import TEXT_KINDS, UNEVEN, Id, MixedIds, check_kind, naming, refusal

EXACT_IN_FLOAT64 = 2**53  # Below this, float64 holds every integer.
_INT64 = np.dtype(np.int64)
_SCALAR_TYPES = {str, bytes, bytearray, int, type(None)}
_OBJECTS_OR_TEXT = "OUST"  # NumPy's kinds of dtype.


class ParsedIds(NamedTuple):
    """Ids of which none is missing. An empty list has no ``kind``."""

    keys: ndarray
    kind: str | None
    shape: tuple[int, ...]


def column_of(
    given: object, *, of_frame: bool = False, allow_lists: bool = False, kind: str | None = None
) -> Column:
    """Read and check a column of ids.

    Args:
        given: Any container of ids.
        of_frame: Whether it is a frame's column, where blanks turn integers into float64.
        allow_lists: Whether a Python list may hold lists of different lengths.
        kind: A declared kind, to which numbers of any type and their text are converted.
    """
    if type(given) is ndarray and given.dtype == _INT64 and given.size:
        return as_kind(Column(given.ravel(), given.shape, None, None, None, "int64"), kind)
    if isinstance(given, Column):
        return as_kind(given, kind)
    try:
        column = _read(given)
    except MixedIds:
        if kind is None:
            raise
        column = _read(objects.as_text(given))
    if column.offsets is not None and isinstance(given, list | tuple) and not allow_lists:
        raise ValueError(UNEVEN)
    if column.values.dtype == np.float64 and column.values.size:
        if not (of_frame or kind) and not _is_of_a_frame_library(given):
            raise refusal("float64")
        _convert_whole_floats(column)
    return as_kind(as_ids(column), kind)


def as_ids(column: Column) -> Column:
    """Check that a column holds ids, set its kind, and make its values int64, all in place."""
    if column.values.dtype.kind in "bMO":
        _convert_to_integers(column)
    values = column.values
    present = column.present
    if values.dtype.kind == "f" and values.size:
        raise refusal(values.dtype.name)
    has_ids = len(values) if present is None else present.any()
    if not has_ids:
        column.values = np.zeros(len(values), np.int64)
        column.strings = None
        column.kind = None
    elif column.strings is not None:
        column.kind = column.kind or "string"
    elif values.dtype.kind in "iu":
        is_uint64 = values.dtype.kind == "u" and values.dtype.itemsize == 8
        column.kind = "uint64" if is_uint64 else "int64"
        values = np.ascontiguousarray(values, column.kind).view(np.int64)
        column.values = values if present is None else values * present
    else:
        raise refusal(values.dtype.name)
    return column


def _convert_to_integers(column: Column) -> None:
    """Turn a column's booleans into 0 and 1, its dates into days, or its decimals into integers."""
    values = column.values
    if values.dtype.kind == "O":
        values = objects.read(np.where(column.mask, values, 0).tolist()).values
    elif values.dtype.kind == "M":
        present = column.mask & ~np.isnat(values)
        days = values.astype("datetime64[D]")
        if (present & (days != values)).any():
            raise TypeError(
                f"ids are {values.dtype.name} with times of day, and only dates are ids. Round "
                "them to days, or pass whole numbers such as hours."
            )
        column.present = None if present.all() else present
        values = days.view(np.int64)
    column.values = values.astype(np.int64) if values.dtype == bool else values


def _convert_whole_floats(column: Column) -> None:
    """Turn a column's float64 values into integers, and its NaNs into missing values."""
    present = column.mask & ~np.isnan(column.values)
    values = np.where(present, column.values, 0)
    is_whole = (np.abs(values) < EXACT_IN_FLOAT64) & (values == np.floor(values))
    if not is_whole.all():
        raise ValueError(
            f"ids are float64, and {values[is_whole.argmin()]} is not a whole number below 2**53, "
            "which is all that those hold exactly. Read the column as strings, or as nullable "
            "integers (in pandas, dtype='Int64')."
        )
    column.values = values.astype(np.int64)
    column.present = None if present.all() else present


def weights_of(given: object, ids: Column | None) -> ndarray:
    """Read weights as a float32 vector, and check that each of the ``ids``, if given, has one."""
    weights = _read(given)
    if ids is None:
        ids = Column.of(weights.values)
    if weights.strings is not None or weights.values.dtype.kind not in "fiu":
        raise TypeError("weights are not numbers. Pass one float for each id.")
    both_are_lists = weights.offsets is not None and ids.offsets is not None
    counts_differ = len(weights.values) != len(ids.values)
    if counts_differ or (both_are_lists and not np.array_equal(weights.sizes, ids.sizes)):
        raise ValueError("weights differ from ids in shape. Pass one weight for each id.")
    if weights.present is not None and (ids.mask & ~weights.present).any():
        raise ValueError("some ids have a missing weight. Fill those in.")
    return np.where(ids.mask, weights.values, 0).astype(np.float32)


def parse(ids: object, kind: str | None = None) -> ParsedIds:
    return parsed(column_of(ids, kind=kind))


def parsed(column: Column) -> ParsedIds:
    """Give a column's keys, or raise if it has lists or missing values."""
    if column.offsets is not None:
        raise ValueError(UNEVEN)
    if column.present is not None:
        raise TypeError("some ids are missing, and a missing value has no row. Leave those out.")
    return ParsedIds(column.keys(), column.kind, column.shape)


def padding_key(padding_id: Id, kind: str | None) -> ndarray:
    """Give ``padding_id`` as a vector of one key, for a table whose ids are of this ``kind``."""
    padding = parse(padding_id, "uuid" if kind == "uuid" else None)
    if padding.shape:
        raise ValueError(f"padding_id is {padding_id!r}, which is not one id. Pass a single id.")
    with naming(f"padding_id {padding_id!r}"):
        check_kind(padding.keys, padding.kind, kind)
    return padding.keys[:1]


def padding_of_kind(padding_id: Id | None, kind: str | None) -> Id | None:
    """Give a layer's ``padding_id`` in its table's declared kind. A UUID becomes its text."""
    if isinstance(padding_id, uuid.UUID):
        padding_id = str(padding_id)
    if padding_id is None or kind is None or parse(padding_id).kind == kind:
        return padding_id
    with naming(f"padding_id {padding_id!r}"):
        keys = parse(padding_id, kind).keys
    return keys[0].decode() if kind in TEXT_KINDS else keys.view(kind).item()


def library_of(given: object) -> str:
    """Name the package that defines an object's class."""
    return type(given).__module__.partition(".")[0]


def _is_of_pandas(given: object) -> bool:
    """Say whether its class is one of pandas's, or derives from one."""
    return any(base.__module__.startswith("pandas") for base in type(given).__mro__[:-1])


def _is_of_a_frame_library(given: object) -> bool:
    return type(given) is arrow.ImportedColumn or _is_of_pandas(given) or arrow.is_arrow(given)


def _has_polars_objects(given: object) -> bool:
    """Say whether it is a column that polars exports in no type of Arrow's, or as addresses."""
    dtype: Any = getattr(given, "dtype", None)
    while hasattr(dtype, "inner"):
        dtype = dtype.inner
    return type(dtype).__name__ in ("Object", "Int128", "UInt128") and hasattr(given, "to_list")


def _read(given: Any) -> Column:
    """Read the values of any container, without checking what they are."""
    if type(given) is arrow.ImportedColumn:
        return arrow.read(given)
    if type(given) is list and given and type(given[0]) in _SCALAR_TYPES:
        return objects.read(given)
    if type(given) is list or type(given) is tuple:
        types = objects.check_nesting(given)
        if any(issubclass(item_type, bytearray | np.ma.MaskedArray) for item_type in types):
            return objects.read(list(given))  # NumPy would look into those, and drop the masks.
    elif type(given) is bytearray:
        given = bytes(given)
    is_whole_frame = hasattr(type(given), "columns")
    if isinstance(given, ndarray) or is_whole_frame:
        return _read_as_array(given)
    if _is_of_pandas(given) and hasattr(given, "dtype"):
        return _read_pandas(getattr(given, "array", given))
    if _has_polars_objects(given):
        return objects.read(given.to_list())
    if library_of(given) == "polars" and type(given.dtype).__name__ in ("Categorical", "Enum"):
        given = given.cast(str)  # Its export would list all categories.
    return arrow.read(given) if arrow.is_arrow(given) else _read_as_array(given)


def _read_as_array(given: Any) -> Column:
    """Read an array of any shape, or nested lists, or one value."""
    # Lists stay objects, since NumPy would turn mixed values into floats or strings.
    array = np.asarray(given) if hasattr(given, "__array__") else np.array(given, object)
    present = ~np.ma.getmaskarray(given) if isinstance(given, np.ma.MaskedArray) else None
    if array.dtype.kind not in _OBJECTS_OR_TEXT:
        return Column.of(array, present)
    if present is not None:
        array = array.astype(object)
        array[~present] = None
    column = objects.read(array.ravel().tolist())
    if column.offsets is None:
        column.shape = array.shape
    elif array.ndim != 1:
        raise ValueError(UNEVEN)
    return column


def _read_pandas(array: Any) -> Column:
    """Read the array behind a series or an index."""
    dtype = array.dtype
    if hasattr(dtype, "categories"):
        codes = array.codes.astype(np.int64)
        present = codes >= 0
        if len(dtype.categories) <= len(codes):
            return _read(dtype.categories).take(codes, present)
        return _read(dtype.categories.take(codes[present])).spread(present)
    if getattr(dtype, "storage", None) == "pyarrow":
        return arrow.read(array.__arrow_array__())
    if dtype.kind in "iu":
        missing = np.asarray(array.isna())
        if missing.any():
            return Column.of(array.to_numpy(f"{dtype.kind}{dtype.itemsize}", na_value=0), ~missing)
    return _read(np.asarray(array))
