"""Reading a list of Python's own objects: numbers, strings, lists of those, and missing values."""

from __future__ import annotations

import contextlib
import datetime
import decimal
import itertools
import uuid
from typing import Any

import numpy as np
from numpy import ndarray

from .column import Column, offsets_for
from .conversion import as_uuids
from .keys import NESTED, MixedIds, refusal
from .strings import Strings

_DEEPEST = 32
_MISSING_TYPES = {"NoneType", "NAType", "NaTType", "MaskedConstant"}


def read(items: list[Any], in_lists: bool = False) -> Column:
    """Read a list whose items are all of one sort, but for the missing ones."""
    if not items:
        return Column.missing(0)
    try:
        return Column.of(Strings.from_str(items))
    except TypeError:
        pass  # Not all are text.
    types = _types_of(items)
    present = _find_present(items, types)
    if present is not None:
        items = _chosen(items, present)
        types = _types_of(items)
    if any(_is_list(item_type) for item_type in types):
        if in_lists:
            raise ValueError(NESTED)
        return _read_lists(items, types, present)
    column = _read_scalars(items, types)
    return column if present is None else column.spread(present)


def _types_of(items: list[Any]) -> set[type]:
    return set(map(type, items))


def _chosen(items: list[Any], flags: ndarray) -> list[Any]:
    """Keep the items whose flags are not zero."""
    return list(itertools.compress(items, flags.tolist()))


def _have_type(items: list[Any], types: set[type]) -> ndarray:
    """Say of each item whether its type is one of these."""
    return np.array([type(item) in types for item in items])


def _is_list(item_type: type) -> bool:
    is_scalar = issubclass(item_type, str | bytes | bytearray | dict | np.generic)
    return hasattr(item_type, "__len__") and not is_scalar


def _find_present(items: list[Any], types: set[type]) -> ndarray | None:
    """Say which items are neither None, NA nor NaN, or give None if that is all of them."""
    missing_types = {item_type for item_type in types if item_type.__name__ in _MISSING_TYPES}
    float_types = {item_type for item_type in types if issubclass(item_type, float | np.floating)}
    if not missing_types and not float_types:
        return None
    missing = _have_type(items, missing_types) if missing_types else np.zeros(len(items), bool)
    if float_types:
        is_float = _have_type(items, float_types)
        missing[is_float] = np.isnan(np.array(_chosen(items, is_float), np.float64))
    return ~missing if missing.any() else None


def _read_scalars(items: list[Any], types: set[type]) -> Column:
    def all_are(*allowed: type) -> bool:
        return all(issubclass(item_type, allowed) for item_type in types)

    if all_are(str):
        return read(items)
    if all_are(str, bytes, bytearray):
        if types != {bytes}:
            items = [item.encode() if isinstance(item, str) else bytes(item) for item in items]
        return Column.of(Strings.from_bytes(items))
    if all_are(int, np.integer, np.bool_):
        return Column.of(_integer_array(items, types))
    if all_are(int, np.integer, float, np.floating):
        # A narrow float may have lost an id's digits, so its type must not be hidden.
        narrowest = next((dtype for dtype in (np.float16, np.float32) if dtype in types), float)
        return Column.of(np.array(items, narrowest))
    if all_are(int, np.integer, decimal.Decimal):
        return Column.of(_integer_array([_whole(item) for item in items], {int}))
    if all_are(datetime.date, np.datetime64) and not any(map(_has_time_zone, items)):
        return Column.of(np.array(items, "datetime64[us]"))
    if all_are(uuid.UUID):
        return as_uuids(Column.of(Strings.from_bytes([item.bytes for item in items])))
    names = " and ".join(sorted(item_type.__name__ for item_type in types))
    if all_are(str, bytes, int, np.integer, float, uuid.UUID):
        raise MixedIds(f"ids are {names}. Pass ids of one kind, or declare kind= for the table.")
    raise refusal(names)


def _has_time_zone(date: object) -> bool:
    return getattr(date, "tzinfo", None) is not None


def _whole(number: Any) -> int:
    if isinstance(number, decimal.Decimal):
        is_small = number.is_finite() and number.copy_abs() < 2**64
        if not is_small or number != number.to_integral_value():
            raise ValueError(f"the id {number} is no whole number of 64 bits. Pass ids as strings.")
    return int(number)


def check_nesting(given: list[Any] | tuple[Any, ...]) -> set[type]:
    """Refuse lists that are nested too deep for any reader, and return the types in them."""
    level = [given]
    types: set[type] = set()
    for _ in range(_DEEPEST):
        found = set(map(type, itertools.chain.from_iterable(level)))
        types |= found
        if not found & {list, tuple}:
            return types
        items = itertools.chain.from_iterable(level)
        level = list({id(item): item for item in items if type(item) in (list, tuple)}.values())
    raise ValueError(f"ids are lists nested over {_DEEPEST} deep, or that hold themselves.")


def as_text(item: Any, depth: int = 0) -> Any:
    """Spell the whole numbers and UUIDs among nested lists, and leave all else as it is."""
    item = item.tolist() if hasattr(item, "tolist") else item
    if isinstance(item, list | tuple) and depth < _DEEPEST:
        return [as_text(inner, depth + 1) for inner in item]
    if isinstance(item, uuid.UUID):
        return str(item)
    is_whole_float = isinstance(item, float) and item.is_integer() and abs(item) < 2**53
    return str(int(item)) if isinstance(item, int) or is_whole_float else item


def _integer_array(items: list[Any], types: set[type]) -> ndarray:
    """Give the integers as int64 if they fit, and else as uint64."""
    if types == {np.uint64}:
        return np.array(items, np.uint64)
    if types != {int}:
        items = list(map(int, items))
    for dtype in (np.int64, np.uint64):
        with contextlib.suppress(OverflowError):
            return np.array(items, dtype)
    raise ValueError(
        f"ids run from {min(items)} to {max(items)}, which fits neither int64 nor uint64. "
        "Pass them as strings."
    )


def _read_lists(lists: list[Any], types: set[type], present: ndarray | None) -> Column:
    """Read the lists that are ``present``. Each missing one becomes one missing element."""
    if not all(_is_list(list_type) for list_type in types):
        raise ValueError("ids are lists in some examples and not in others. Make them all lists.")
    if not types <= {list, tuple, ndarray}:
        lists = [_as_sequence(item) for item in lists]
    sizes = np.fromiter(map(len, lists), np.int64, len(lists))
    filled_lists = _chosen(lists, sizes)
    if types == {ndarray} and _are_vectors_of_one_type(filled_lists):
        column = Column.of(np.concatenate(filled_lists))
    else:
        column = read(list(itertools.chain.from_iterable(filled_lists)), in_lists=True)
    if present is None:
        column.offsets = offsets_for(sizes)
        return column
    all_sizes = np.zeros(len(present), np.int64)
    all_sizes[present] = sizes
    column.offsets = offsets_for(all_sizes)
    return column.spread_lists(present)


def _as_sequence(item: Any) -> Any:
    if isinstance(item, np.ma.MaskedArray):
        return item.tolist()  # It has None for what is masked.
    return np.asarray(item) if hasattr(item, "__array__") else item


def _are_vectors_of_one_type(arrays: list[ndarray]) -> bool:
    """Say whether NumPy can join these arrays of numbers without converting any."""
    if len({array.dtype for array in arrays}) != 1:
        return False
    return arrays[0].ndim == 1 and arrays[0].dtype.kind in "iuf"
