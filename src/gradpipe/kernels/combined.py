"""Several kernels in one call, which spares small batches the trips through Python and the GIL."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from .index import probe
from .jit import kernel
from .merge import group, sort_positions
from .rows import pool
from .update import update


@kernel
def merge_and_pool(
    tag: tuple[bool, ...],
    chunks: ndarray,
    layout: ndarray,
    index: ndarray,
    salt: int,
    ids: ndarray,
    first: ndarray,
    seed: int,
    offsets: ndarray,
    factors: ndarray,
    out: ndarray,
    column: int,
    distinct: ndarray,
    scratch: ndarray,
    inverse: ndarray,
    starts: ndarray,
    sources: ndarray,
    sorted_factors: ndarray,
) -> tuple[int, int]:
    """`group`, `sort_positions`, a `probe` of the distinct ids only, and `pool`.

    Returns the number of distinct ids, and of positions whose id is absent.
    """
    count, zero = group(ids, salt, scratch, distinct, inverse, starts), np.int64(0)
    found, slots, absent = sources, scratch, 0  # Both are free for the moment.
    probe(index, salt, distinct, found, zero, count, zero - 1)
    for i in range(len(ids)):
        slots[i] = found[np.uint64(inverse[i])]
        absent += slots[i] < 0
    bags = len(out)
    pool(tag, chunks, layout, slots, ids, first, seed, offsets, factors, out, column, zero, bags)
    sort_positions(inverse, starts, offsets, factors, sources, sorted_factors)
    return count, absent


@kernel
def probe_and_update(
    tag: tuple[bool, ...],
    chunks: ndarray,
    layout: ndarray,
    places: ndarray,
    slots: ndarray,
    grads: ndarray,
    formula: int,
    settings: ndarray,
    scale: float,
    index: ndarray,
    salt: int,
    ids: ndarray,
    stamp: int,
    start: int,
    stop: int,
) -> int:
    """Update the ids that have rows, and count those that do not."""
    absent = probe(index, salt, ids, slots, start, stop, stamp)
    update(tag, chunks, layout, places, slots, grads, formula, settings, scale, start, stop)
    return absent
