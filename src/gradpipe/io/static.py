"""A whole table as arrays, for both frameworks' ``to_static`` and ``all_rows``."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from ..ids.keys import Id
from ..ids.reading import padding_key
from ..kernels.threads import DEFAULT_THREADS
from ..stores.protocol import Placement, Store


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
        for at in range(0, len(keys), 65536):
            part = keys[at : at + 65536]
            rows[at : at + len(part)] = store.read(part, False, DEFAULT_THREADS).rows
    return keys, rows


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
