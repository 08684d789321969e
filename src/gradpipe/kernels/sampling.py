"""Uniform draws from an index, which depend on its ids and its salt, and not on its history.

The range of hashes is cut into cells of about eight ids. A draw names a cell and a rank, and is
made again if the cell has no id of that rank.
"""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.jit import kernel

from .head import head_at
from .index import ids_near, mix

_CELL_IDS = 8
RANKS = 32  # One cell in 10**10 has more.


@kernel
def sample(table: int, seed: int, members: ndarray, out: ndarray) -> None:
    """Fill ``out`` with ids drawn uniformly from a table. ``members`` has room for `RANKS` ids."""
    head = head_at(table)
    done = 0
    cells = max(head.count // _CELL_IDS, 1)
    while done < len(out):
        seed = np.int64(np.uint64(seed) + np.uint64(0x9E3779B97F4A7C15))  # type: ignore[assignment]
        draw = mix(seed)
        cell = ((draw >> 32) & 0xFFFFFFFF) * cells >> 32
        rank = draw & (RANKS - 1)
        neighbours = members[: ids_near(head, cell, cells, members)]
        for key in neighbours[: len(neighbours) * (rank < len(neighbours))]:
            below = 0
            for other in neighbours:
                below += other < key
            if below == rank:
                out[done] = key
                done += 1
