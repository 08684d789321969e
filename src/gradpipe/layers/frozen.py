"""A whole table as arrays, for ``to_static``."""

from __future__ import annotations

from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy import ndarray

from gradpipe.ids.keys import Id
from gradpipe.ids.reading import padding_key
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS
from gradpipe.tables.stores.protocol import Placement, Store

RowDtype = Literal["float16", "int8"]
_ROWS_AT_ONCE = 65536
_INT8_PEAK = 127


class FrozenTable(NamedTuple):
    """A copy of all of a table's rows.

    Attributes:
        keys: In rising order, as int64 or as bytes.
        rows: One for each key, and then one of zeros for all other ids.
        scales: For int8 rows, the float32 ``[rows, 1]`` by which they are multiplied.
    """

    keys: ndarray
    rows: ndarray
    scales: ndarray | None = None


def check_row_dtype(row_dtype: object, *, already_static: bool) -> None:
    if row_dtype is None:
        return
    if not isinstance(row_dtype, str) or row_dtype not in get_args(RowDtype):
        raise ValueError(
            f"row_dtype is {row_dtype!r}, which rows cannot be stored as. Pass the string "
            "'float16' or 'int8', or None to keep them as they are."
        )
    if already_static:
        raise ValueError(
            "row_dtype cannot change a layer that is static already. Pass the model that it was "
            "made from."
        )


def refuse_shards(store: Store) -> None:
    if store.placement is Placement.SHARDED:
        raise TypeError(
            "A ShardedTable's rows are on several ranks. Save it, build the model in one process "
            "with table=gp.Table.load(path), and use that."
        )


def freeze(store: Store, row_dtype: str | None = None) -> FrozenTable:
    """Copy a table, with rows of float32 or of a narrower type."""
    refuse_shards(store)
    with store.lock:
        keys = np.sort(store.keys())
        rows = np.zeros((len(keys) + 1, store.dim), np.float32)
        for start in range(0, len(keys), _ROWS_AT_ONCE):
            some_keys = keys[start : start + _ROWS_AT_ONCE]
            found = store.read(some_keys, False, DEFAULT_THREADS)
            rows[start : start + len(some_keys)] = found.rows
    table = FrozenTable(keys, rows)
    return table if row_dtype is None else _narrowed(table, row_dtype, store)


def _narrowed(table: FrozenTable, row_dtype: str, store: Store) -> FrozenTable:
    """Round the rows. An int8 row is ``round(row / scale)``, with ``scale = max(|row|) / 127``."""
    narrow_rows = np.empty(table.rows.shape, row_dtype)
    scales = np.empty((len(table.rows), 1), np.float32) if row_dtype == "int8" else None
    for start in range(0, len(table.rows), _ROWS_AT_ONCE):
        span = slice(start, start + _ROWS_AT_ONCE)
        rows = table.rows[span]
        peaks = np.abs(rows).max(1, keepdims=True)
        unfit = np.flatnonzero(~_can_hold(row_dtype, peaks))
        if len(unfit):
            (key,) = store.space.public(table.keys[start + unfit[:1]]).tolist()
            raise _cannot_hold(row_dtype, key, peaks[unfit[0], 0])
        if scales is None:
            narrow_rows[span] = rows
        else:
            scales[span] = peaks / _INT8_PEAK
            divisors = np.where(scales[span] > 0, scales[span], 1)
            narrow_rows[span] = np.rint(rows / divisors).clip(-_INT8_PEAK, _INT8_PEAK)
    return FrozenTable(table.keys, narrow_rows, scales)


def _can_hold(row_dtype: str, peaks: ndarray) -> ndarray:
    """Say of each row's largest value whether it is finite when it is stored and read back."""
    with np.errstate(over="ignore", invalid="ignore"):
        if row_dtype == "float16":
            return np.isfinite(peaks.astype(np.float16))
        return np.isfinite(peaks / _INT8_PEAK * _INT8_PEAK)


def _cannot_hold(row_dtype: str, key: Id, peak: float) -> ValueError:
    if not np.isfinite(peak):
        remedy = "Remove or replace that row, and train with gp.SkipNonFinite()."
    elif row_dtype == "float16":
        remedy = "Its limit is 65504. Pass row_dtype='int8', which scales each row, or None."
    else:
        remedy = "Pass row_dtype=None."
    return ValueError(
        f"The row of id {key!r} has a value of size {peak:g}, which {row_dtype} rows cannot hold. "
        + remedy
    )


def listed_spans(keys: ndarray, kind: str | None, padding_id: Id | None) -> list[tuple[int, int]]:
    """Give the runs of a `FrozenTable`'s keys in the order of ``keys()``, without the padding."""
    negatives = int(np.searchsorted(keys, 0)) if kind == "uint64" else 0
    spans = [(negatives, len(keys)), (0, negatives)]
    padding = position_of(keys, kind, padding_id)
    for number, (start, stop) in enumerate(spans):
        if padding is not None and start <= padding < stop:
            return [*spans[:number], (start, padding), (padding + 1, stop), *spans[number + 1 :]]
    return spans


def position_of(keys: ndarray, kind: str | None, id: Id | None) -> int | None:
    """Find an id among a `FrozenTable`'s keys, if it is given and is there."""
    if id is None or not len(keys):
        return None
    key = padding_key(id, kind)
    position = int(np.searchsorted(keys, key)[0])
    return position if position < len(keys) and keys[position] == key[0] else None
