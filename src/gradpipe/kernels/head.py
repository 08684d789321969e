"""The record through which kernels see one table, so that one call can serve many.

A *cell* is an int64 that holds a head's address. A store keeps its cell for life, and points it at
a new head when it loads other contents.
"""

from __future__ import annotations

import ctypes
from typing import Any

from gradpipe.kernels.runtime.jit import inline
from gradpipe.kernels.runtime.machine import int64s, record_view


class _Fields:
    # Rows. Record `p` is at `chunks[p >> shift] + (p & (2**shift - 1)) * stride`.
    dim: int
    chunks: int
    shift: int
    stride: int
    half: int  # Whether rows are bfloat16. Their state never is.
    unreachable: int  # Whether records are on a device, so that kernels keep only their marks.
    state_1: int  # The byte offsets from a row of the per-element states that rules use.
    state_2: int
    state_3: int
    element_floats: int  # Of all per-element states, which follow the row.
    row_floats: int  # Of the states that are one number for each row.
    fresh_state: int  # The address of a new row's state: those floats, then these.
    row_state: int  # The address of the first row's numbers, and the bytes to the next row's.
    row_state_stride: int
    marks: int  # Likewise a row's last update and last change, as uint32; 0 if it has none.
    state_token: int  # Stands for the last list of states that Python found the records to suit.

    # First values: `first_a + first_b * noise`.
    seed: int
    first_kind: int
    first_a: float
    first_b: float

    # The index. Positions below `extent` are in use or listed at `free`.
    buckets: int
    bucket_count: int
    salt: int
    count: int
    extent: int
    free: int
    departures: int  # The address of a list of the ids that have left, and its length.
    departed: int
    epoch: int  # It changes when any id gains or loses a position, and differs between tables.

    # What has been reserved: `count` may reach `row_limit`, and `budget` rows may still be added.
    row_limit: int
    budget: int

    # Counters
    clock: int  # Updates so far. Unlike `steps`, it never starts again.
    steps: int  # The optimizer's step count.
    revision: int  # Changes so far, by updates and by hand.
    hits: int
    misses: int
    admissions: int
    evictions: int

    # The ids that have changed: see `stores.changes`. `logged` counts on when the log is full.
    log: int
    log_size: int
    logged: int
    logged_after: int  # A revision. An id that has changed since then is in the log already.

    # Catching up: the address of a `history`, or 0, and three functions that use it.
    history: int
    gather_caught_up: int
    catch_up: int
    pass_time: int

    # Admission: two generations, each with a tally or `sketch_bytes` counters.
    keep_admitted: int  # A function, like `enqueue` and `evict`: compiled only if a table needs it.
    min_count: int
    sketch_size: int
    sketch_bytes: int
    sketch_current: int
    sketch_previous: int
    sightings: int
    sketch_updates: int
    generation: int
    tally_salt: int  # 0 if it keeps no tallies.
    tally: int
    tally_slots: int
    tally_room: int  # For so many more ids.
    old_tally: int
    old_slots: int

    # Eviction. A limit of 0 is none, and so is an address of 0.
    enqueue: int
    evict: int
    max_rows: int
    ttl: int
    scores: int
    floor: int
    by_use: int  # The addresses of queues: see `eviction.Queue`.
    by_score: int


def layout_of(fields: type) -> list[tuple[str, type]]:
    """Make a ctypes layout from a class's annotations."""
    kinds: dict[str, type] = {"int": ctypes.c_int64, "float": ctypes.c_double}
    return [(name, kinds[kind]) for name, kind in fields.__annotations__.items()]


class Head(ctypes.Structure, _Fields):
    _fields_ = layout_of(_Fields)


HITS, MISSES, LOGGED = (getattr(Head, name).offset for name in ("hits", "misses", "logged"))
STALE = 0  # An epoch that no table has.

head_at = record_view(layout_of(_Fields))


@inline
def head_address(cell: int) -> int:
    return int64s(cell, 1)[0]


@inline
def head_in(cell: int) -> Any:
    return head_at(head_address(cell))
