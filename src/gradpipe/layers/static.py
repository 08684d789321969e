"""A whole table as arrays, for both frameworks' ``to_static`` and ``all_rows``."""

from __future__ import annotations

from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy import ndarray

from gradpipe.ids.keys import Id
from gradpipe.ids.reading import padding_key
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS
from gradpipe.tables.stores.protocol import Placement, Store

RowDtype = Literal["float16", "int8"]
_CHUNK = 65536


class Frozen(NamedTuple):
    """What `contents` gives, with rows of the type that was asked for."""

    keys: ndarray
    rows: ndarray
    scales: ndarray | None  # float32 [rows, 1], by which int8 rows are multiplied.


def contents(store: Store) -> tuple[ndarray, ndarray]:
    """All keys in rising order (as int64, or bytes), and their rows with one of zeros after."""
    if store.placement is Placement.SHARDED:
        raise TypeError(
            "A ShardedTable's rows are on several ranks. Save it, build the model in one process "
            "with table=gp.Table.load(path), and use that."
        )
    with store.lock:
        keys = np.sort(store.keys())
        rows = np.zeros((len(keys) + 1, store.dim), np.float32)
        for at in range(0, len(keys), _CHUNK):
            part = keys[at : at + _CHUNK]
            rows[at : at + len(part)] = store.read(part, False, DEFAULT_THREADS).rows
    return keys, rows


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


def frozen(store: Store, row_dtype: str | None) -> Frozen:
    """An int8 row is ``round(row / scale)``, where ``scale = max(abs(row)) / 127``."""
    keys, rows = contents(store)
    if row_dtype is None:
        return Frozen(keys, rows, None)
    narrow = np.empty(rows.shape, row_dtype)
    scales = np.empty((len(rows), 1), np.float32) if row_dtype == "int8" else None
    for at in range(0, len(rows), _CHUNK):
        part = slice(at, at + _CHUNK)
        peaks = np.abs(rows[part]).max(1, keepdims=True)
        with np.errstate(over="ignore", invalid="ignore"):
            read = peaks.astype(np.float16) if scales is None else peaks / 127 * 127
        if len(unfit := np.flatnonzero(~np.isfinite(read))):
            (key,) = store.space.public(keys[at + unfit[:1]]).tolist()
            raise _cannot_hold(row_dtype, key, peaks[unfit[0], 0])
        if scales is None:
            narrow[part] = rows[part]
        else:
            scales[part] = steps = peaks / 127
            narrow[part] = np.rint(rows[part] / np.where(steps > 0, steps, 1)).clip(-127, 127)
    return Frozen(keys, narrow, scales)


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


def strides(count: int) -> list[int]:
    """A binary search of ``count`` sorted ids, for runtimes that have none.

    Start at 0, and take each stride unless it leads to a greater id than the one sought.
    """
    result = []
    while count > 1:
        result.append(count // 2)
        count -= count // 2
    return result


def all_rows(store: Store, padding_id: Id | None) -> tuple[ndarray, ndarray]:
    """The ids as ``keys()`` lists them, but for the padding, and their rows."""
    keys, rows = contents(store)
    order = public_order(keys, store.space.kind, padding_id)
    return store.space.public(keys[order]), rows[order]


def public_order(keys: ndarray, kind: str | None, padding_id: Id | None) -> ndarray:
    """Where those ids are among what `contents` gave."""
    order = np.argsort(keys.view(np.uint64)) if kind == "uint64" else np.arange(len(keys))
    if padding_id is None or not len(keys):
        return order
    return order[keys[order] != padding_key(padding_id, kind)]
