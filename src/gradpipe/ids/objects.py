"""Reading a list of Python's own objects: numbers, strings, lists of those, and missing values."""

from __future__ import annotations

import contextlib
import itertools
import operator
from typing import Any

import numpy as np
from numpy import ndarray

from .column import Column, offsets_for
from .keys import NESTED, refusal
from .strings import Strings

_NOTHING = {"NoneType", "NAType", "NaTType", "MaskedConstant"}
_DTYPE = operator.attrgetter("dtype")


def read(items: list[Any]) -> Column:
    with contextlib.suppress(TypeError):
        return Column.of(Strings.from_str(items)) if items else Column.missing(0)
    kinds = set(map(type, items))
    present = _present(items, kinds)
    if present is not None:
        items = list(itertools.compress(items, present.tolist()))
        kinds = set(map(type, items))
    if any(map(_is_list, kinds)):
        return _lists(items, kinds, present)
    column = _scalars(items, kinds)
    return column if present is None else column.spread(present)


def _is_list(kind: type) -> bool:
    return hasattr(kind, "__len__") and not issubclass(kind, str | bytes | dict | np.generic)


def _present(items: list[Any], kinds: set[type]) -> ndarray | None:
    nothing = {kind for kind in kinds if kind.__name__ in _NOTHING}
    floats = {kind for kind in kinds if issubclass(kind, float | np.floating)}
    if not (nothing or floats):
        return None
    each = list(map(type, items))
    missing = np.fromiter(map(nothing.__contains__, each), bool, len(each))
    if floats:
        chosen = list(map(floats.__contains__, each))
        missing[chosen] = np.isnan(np.fromiter(itertools.compress(items, chosen), np.float64))
    return ~missing if missing.any() else None


def _scalars(items: list[Any], kinds: set[type]) -> Column:
    if all(issubclass(kind, str) for kind in kinds):
        return read(items)
    if all(issubclass(kind, str | bytes) for kind in kinds):
        if kinds != {bytes}:
            items = [item.encode() if isinstance(item, str) else bytes(item) for item in items]
        return Column.of(Strings.from_bytes(items))
    if bool not in kinds and all(issubclass(kind, int | np.integer) for kind in kinds):
        return Column.of(_integers(items, kinds))
    numbers = int | float | np.integer | np.floating
    if bool not in kinds and all(issubclass(kind, numbers) for kind in kinds):
        narrow = next((kind for kind in (np.float16, np.float32) if kind in kinds), np.float64)
        return Column.of(np.array(items, narrow))
    raise refusal(" and ".join(sorted(kind.__name__ for kind in kinds)))


def _integers(items: list[Any], kinds: set[type]) -> ndarray:
    if kinds == {np.uint64}:
        return np.array(items, np.uint64)
    items = items if kinds == {int} else list(map(int, items))
    for dtype in (np.int64, np.uint64):
        with contextlib.suppress(OverflowError):
            return np.array(items, dtype)
    raise ValueError(
        f"ids run from {min(items)} to {max(items)}, which fits neither int64 nor uint64. "
        "Pass them as strings."
    )


def _lists(items: list[Any], kinds: set[type], present: ndarray | None) -> Column:
    """A missing list is one missing element."""
    if not all(map(_is_list, kinds)):
        raise ValueError("ids are lists in some examples and not in others. Make them all lists.")
    if not kinds <= {list, tuple, ndarray}:
        items = [np.asarray(item) if hasattr(item, "__array__") else item for item in items]
    sizes = np.fromiter(map(len, items), np.int64, len(items))
    filled = list(itertools.compress(items, sizes.tolist()))
    alike = kinds == {ndarray} and len(set(map(_DTYPE, filled))) == 1
    if alike and filled[0].ndim == 1 and filled[0].dtype.kind in "iuf":
        column = Column.of(np.concatenate(filled))
    else:
        column = read(list(itertools.chain.from_iterable(filled)))
    if column.offsets is not None:
        raise ValueError(NESTED)
    if present is not None:
        every = np.ones(len(present), np.int64)
        every[present] = sizes
        column, sizes = column.spread(np.repeat(present, every)), every
    column.offsets = offsets_for(sizes)
    return column
