"""What both frameworks' ``to_static`` need of a table."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from ..kernels.threads import DEFAULT_THREADS
from ..stores.protocol import Placement, Store


def contents(store: Store) -> tuple[ndarray, ndarray]:
    """All keys in rising order (as int64, or bytes), and their rows with one of zeros after."""
    if store.placement is Placement.SHARDED:
        raise TypeError(
            "A ShardedTable's rows are on several ranks. Save it, build the model in one process "
            "with table=gp.Table.load(path), and make that static."
        )
    with store.lock:
        keys = np.sort(store.keys())
        rows = np.zeros((len(keys) + 1, store.dim), np.float32)
        for at in range(0, len(keys), 65536):
            part = keys[at : at + 65536]
            rows[at : at + len(part)] = store.read(part, False, DEFAULT_THREADS).rows
    return keys, rows
