"""Finding each field's column in a frame or a matrix."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from . import arrow
from .reading import library_of

ColumnName = Any  # Text, or a number if a file had no header.
_MOST_COLUMNS_SHOWN = 50  # In an error.


def columns_by_name(frame: object, names: Sequence[str]) -> dict[str, Any]:
    """Find these columns in a frame, which must have names for them."""
    columns = named_columns(frame, names)
    if columns is None:
        raise ValueError(
            f"The input, a {type(frame).__name__}, has no columns named {list(names)}. Pass a "
            "dict, a data frame, an Arrow table or a list of records that has them."
        )
    return dict(zip(names, columns, strict=True))


def named_columns(frame: Any, names: Sequence[str]) -> list[Any] | None:
    """Find these columns in a mapping, a frame, an Arrow table, a record array or a named tuple.

    Gives None for anything whose columns have no names, such as a matrix.
    """
    if are_records(frame):
        frame = joined_records(frame)
    available = _column_names(frame)
    if available is None:
        return None
    missing = [name for name in names if name not in available]
    if missing:
        only_numbered = list(available) == list(range(len(available)))  # As pandas does.
        if only_numbered and not isinstance(frame, Mapping):
            return None
        raise _lacks_columns(missing, list(available))
    if library_of(frame) == "pyarrow":
        return arrow.columns_of(frame.select(names), len(names))
    if isinstance(frame, tuple):
        return [getattr(frame, name) for name in names]
    return [frame[name] for name in names]


def are_records(given: Any) -> bool:
    """Say whether it is a list with a mapping for each example."""
    return type(given) in (list, tuple) and bool(given) and isinstance(given[0], Mapping)


def joined_records(records: Sequence[Any]) -> dict[Any, list[Any]]:
    """Make a column of each key. It has a missing value for a record without that key."""
    if not all(isinstance(record, Mapping) for record in records):
        raise TypeError("Some records are no mappings. Pass a dict for each example.")
    if len(records) == 1:
        return {name: [value] for name, value in records[0].items()}
    names = dict.fromkeys(itertools.chain.from_iterable(records))
    return {name: [record.get(name) for record in records] for name in names}


def _column_names(frame: Any) -> Collection[object] | None:
    if isinstance(frame, Mapping):
        return frame.keys()
    if isinstance(frame, tuple):
        return getattr(frame, "_fields", None)
    if isinstance(frame, ndarray):
        return frame.dtype.names
    if hasattr(frame, "__getitem__"):
        return dict.fromkeys(getattr(frame, "column_names", None) or getattr(frame, "columns", ()))
    return None


def _lacks_columns(missing: list[str], available: list[object]) -> ValueError:
    shown = available[:_MOST_COLUMNS_SHOWN]
    more = f" and {len(available) - len(shown)} more" if len(available) > len(shown) else ""
    return ValueError(
        f"The input lacks {missing}. Its columns are {shown}{more}. "
        f"{_likely_cause(missing[0], available)}Give it a column with the exact name of each field."
    )


def _likely_cause(name: str, available: list[object]) -> str:
    """Say in a sentence why a column may be missing, or give nothing."""
    by_plain_name = {str(column).strip("\ufeff\"' \t").casefold(): column for column in available}
    wanted = str(name).casefold()
    if wanted in by_plain_name:
        return f"{by_plain_name[wanted]!r} differs from {name!r} only in case, spacing or quotes. "
    for plain_name, column in by_plain_name.items():
        for separator in ";\t|, ":
            if wanted in [part.strip("\"' ") for part in plain_name.split(separator)]:
                return f"{column!r} has it inside: was the file's separator {separator!r}? "
    nearest = difflib.get_close_matches(wanted, by_plain_name, 1)
    if nearest:
        return f"The nearest to {name!r} is {by_plain_name[nearest[0]]!r}. "
    is_nameless = [
        not text or text.startswith(("unnamed: ", "_duplicated_")) for text in by_plain_name
    ]
    if len(available) == 1 or any(is_nameless):
        return "Has the file a title row above its header? "
    return ""


def fields_first(matrix: object, names: Sequence[str]) -> ndarray:
    """Turn ids of shape ``[..., fields]`` into ``[fields, ...]``."""
    array = matrix if isinstance(matrix, ndarray) else np.array(matrix, object)
    check_matrix_shape(array.shape, names)
    return array.T if array.ndim == 2 else np.moveaxis(array, -1, 0)


def check_matrix_shape(shape: Sequence[int | None], names: Sequence[str]) -> None:
    """Raise unless the last axis has one id for each field."""
    if len(shape) < 2 or shape[-1] not in (len(names), None):
        raise ValueError(
            f"ids have shape {tuple(shape)}, but there are {len(names)} fields. "
            f"Pass [batch, {len(names)}], or a dict by field name."
        )
