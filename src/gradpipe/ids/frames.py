"""Finding each field's column in a frame or a matrix."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from . import arrow
from .reading import library_of

_MOST_COLUMNS_SHOWN = 50  # In an error.


def columns_by_name(frame: object, names: Sequence[str]) -> dict[str, Any]:
    """Find these columns in a frame, which must have names for them."""
    columns = named_columns(frame, names)
    if columns is None:
        raise ValueError(
            f"The input, a {type(frame).__name__}, has no columns named {list(names)}. Pass a "
            "dict, a data frame or an Arrow table that has them."
        )
    return dict(zip(names, columns, strict=True))


def named_columns(frame: Any, names: Sequence[str]) -> list[Any] | None:
    """Find these columns in a mapping, a frame, an Arrow table, a record array or a named tuple.

    Gives None for anything whose columns have no names, such as a matrix.
    """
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
        f"The input lacks {missing}. Its columns are {shown}{more}. Give it a column with the "
        "exact name of each field."
    )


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
