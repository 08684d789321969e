"""A table's strings, and their handles.

Entries follow one another: an int64 handle, a uint32 length, a uint16 stamp, and the text, padded
to four bytes. Two hash tables with linear probing find them, by text and by handle. A slot is 0, or
has an entry's offset in words in its low bits and more bits of the hash in the others.

Nothing is removed. When the arena is full, `rebuild` keeps the entries that are still needed.
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.jit import inline, kernel
from gradpipe.kernels.runtime.machine import (
    address,
    atomic_add,
    load32,
    load64,
    prefetch,
    record_view,
    store64,
    uint16s,
    uint32s,
)
from gradpipe.kernels.runtime.parallel import piece_of, spread

from .head import head_at, layout_of
from .index import find, mix, prefetch_bucket
from .lookup import PROBE_WORK, first_id
from .text import lasting_hash, move, quick_hash, same_text

FIRST_ENTRY = 4
HEADER = 14
TASK_STRINGS = 2048
_BLOCK = 32
_STAMPS = 0xFFFF


class _Fields:
    data: int
    end: int
    capacity: int
    count: int
    limit: int  # Of `count`.
    by_text: int
    by_handle: int
    slots: int
    offset_bits: int  # A mask.
    salt: int
    handle_bits: int  # A mask: the bits of a hash that make a handle. Tests make them collide.
    collisions: int  # Strings whose handle is not their hash.
    generation: int  # An entry's stamp has the low bits of the last in which it was needed.
    stamped: int  # In this generation.


class Record(ctypes.Structure, _Fields):
    _fields_ = layout_of(_Fields)


_arena_at = record_view(layout_of(_Fields))


@inline
def _size(length: int) -> int:
    return (HEADER + length + 3) & ~3


@inline
def _home(arena: Record, hashed: int) -> np.uint64:
    return ((np.uint64(hashed) >> np.uint64(32)) * np.uint64(arena.slots)) >> np.uint64(32)


@inline
def _after(arena: Record, at: int) -> np.uint64:
    following = np.uint64(at) + np.uint64(1)
    return np.uint64(0) if following == np.uint64(arena.slots) else following


@inline
def _candidate(arena: Record, index: int, at: int, hashed: int) -> tuple[Any, int]:
    """Return the first entry from slot ``at`` on that may have this hash, or 0, and its slot."""
    slots = uint32s(index, arena.slots)
    bits = arena.offset_bits
    slot = np.int64(slots[at])
    while slot != 0 and (slot ^ hashed) & 0xFFFFFFFF & ~bits != 0:
        at = _after(arena, at)
        slot = np.int64(slots[at])
    return (arena.data + 4 * (slot & bits) if slot else 0), at


@inline
def _has_text(entry: int, start: int, length: int) -> bool:
    return load32(entry + 8) == length and same_text(entry + HEADER, start, length)


@inline
def _with_text(arena: Record, start: int, length: int) -> int:
    hashed = quick_hash(start, length, arena.salt)
    entry, at = _candidate(arena, arena.by_text, _home(arena, hashed), hashed)
    while entry and not _has_text(entry, start, length):
        entry, at = _candidate(arena, arena.by_text, _after(arena, at), hashed)
    return entry


@inline
def _with_handle(arena: Record, handle: int) -> int:
    hashed = mix(handle ^ arena.salt)
    entry, at = _candidate(arena, arena.by_handle, _home(arena, hashed), hashed)
    while entry and load64(entry) != handle:
        entry, at = _candidate(arena, arena.by_handle, _after(arena, at), hashed)
    return entry


@inline
def _free_handle(arena: Record, hashed: int) -> int:
    handle = hashed & arena.handle_bits
    while _with_handle(arena, handle):
        handle = (handle + 1) & (2**63 - 1)
    return handle


@inline
def _hashes(arena: Record, entry: int) -> tuple[int, int]:
    by_text = quick_hash(entry + HEADER, load32(entry + 8), arena.salt)
    return by_text, mix(load64(entry) ^ arena.salt)


@inline
def _link(arena: Record, index: int, hashed: int, entry: int) -> None:
    slots = uint32s(index, arena.slots)
    at = _home(arena, hashed)
    while slots[at]:
        at = _after(arena, at)
    slots[at] = (hashed & ~arena.offset_bits) | (entry - arena.data) // 4


@inline
def _age(arena: Record, entry: int) -> np.int64:
    return (arena.generation - np.int64(uint16s(entry + 12, 1)[0])) & _STAMPS


@inline
def _stamp(arena: Record, entry: int, age: int) -> None:
    arena.stamped += age == 0 and _age(arena, entry) != 0
    uint16s(entry + 12, 1)[0] = (arena.generation - age) & _STAMPS


class _Resolve(NamedTuple):
    arenas: ndarray
    spans: ndarray
    starts: ndarray
    lengths: ndarray
    firsts: ndarray
    handles: ndarray
    collisions: int


@spread
def _resolve_pieces(job: _Resolve, number: int) -> None:
    field, piece = piece_of(job.firsts, number)
    arena = _arena_at(job.arenas[field])
    first, end = job.spans[field, 0], job.spans[field, 1]
    handles = job.handles[first:end]
    starts = job.starts[first:end]
    lengths = job.lengths[first:end]
    last = min((piece + 1) * TASK_STRINGS, len(handles))
    block = np.int64(_BLOCK)
    # Three passes, each a block behind the last, so that their cache misses overlap.
    for front in range(piece * TASK_STRINGS, last + 2 * block, block):
        for i in range(np.uint64(front), np.uint64(min(front + block, last))):
            handles[i] = hashed = quick_hash(starts[i], max(lengths[i], 0), arena.salt)
            prefetch(arena.by_text + 4 * np.int64(_home(arena, hashed)))
        middle = max(front - block, piece * TASK_STRINGS)
        for i in range(np.uint64(middle), np.uint64(min(front, last))):
            entry, _ = _candidate(arena, arena.by_text, _home(arena, handles[i]), handles[i])
            handles[i] = entry
            prefetch(entry)
            prefetch(entry + HEADER + lengths[i])
        back = max(front - 2 * block, piece * TASK_STRINGS)
        for i in range(np.uint64(back), np.uint64(min(middle, last))):
            entry = handles[i]
            start = starts[i]
            length = lengths[i]
            if length < 0:
                continue
            if entry and not _has_text(entry, start, length):
                entry = _with_text(arena, start, length)
            if entry:
                handles[i] = load64(entry)
            else:
                hashed = lasting_hash(start, length)
                handles[i] = _free_handle(arena, hashed)
                if handles[i] != hashed:
                    atomic_add(job.collisions, 1)


@kernel
def resolve(
    team: ndarray,
    arenas: ndarray,
    spans: ndarray,
    starts: ndarray,
    lengths: ndarray,
    ids: ndarray,
    offsets: ndarray,
    bags: int,
    scratch: ndarray,
    handles: ndarray,
) -> bool:
    """Copy a batch's ``ids`` (see `lookup`) to ``handles``, with a handle for each string's number.

    Each field has the address of an arena, or 0 if it has integers. ``spans`` says which of the
    strings are each field's, and its numbers count from the first of those. An unknown string gets
    the handle that it would be given. Those of negative length are passed over. ``scratch`` has a
    word for each string and each field, and two more. Returns whether each handle is its hash.
    """
    firsts = scratch[1 : len(arenas) + 2]
    of_strings = scratch[len(arenas) + 2 :]
    scratch[0] = firsts[0] = 0
    for field, arena in enumerate(arenas):
        tasks = (spans[field, 1] - spans[field, 0] + TASK_STRINGS - 1) // TASK_STRINGS
        firsts[field + 1] = firsts[field] + (tasks if arena else 0)
        scratch[0] += _arena_at(arena).collisions if arena else 0
    job = _Resolve(arenas, spans, starts, lengths, firsts, of_strings, address(scratch))
    _resolve_pieces(team, job, firsts[-1], 2 * PROBE_WORK * len(starts))
    for field, arena in enumerate(arenas):
        first = np.uint64(first_id(offsets, field * bags))
        for i in range(first, np.uint64(first_id(offsets, (field + 1) * bags))):
            handles[i] = of_strings[np.uint64(spans[field, 0] + ids[i])] if arena else ids[i]
    return scratch[0] == 0


class _Remember(NamedTuple):
    arenas: ndarray
    spans: ndarray
    starts: ndarray
    lengths: ndarray
    numbers: ndarray
    left: ndarray
    positions: ndarray
    current: ndarray
    handles: ndarray
    hashed: bool
    training: bool


@spread
def _remember_field(job: _Remember, field: int) -> None:
    arena = _arena_at(job.arenas[field])
    starts = job.starts[job.spans[field, 0] :]
    lengths = job.lengths[job.spans[field, 0] :]
    for i in range(job.left[0, field], job.left[1, field] if job.arenas[field] else 0):
        has_row = len(job.positions) and job.positions[i] >= 0
        if job.current[field] if has_row else not job.training:
            continue
        start = starts[job.numbers[i]]
        length = lengths[job.numbers[i]]
        entry = _with_text(arena, start, length)
        if not entry:
            if arena.count == arena.limit or arena.end + _size(length) > arena.capacity:
                job.left[0, field] = i
                return
            hashed = job.handles[i] if job.hashed else lasting_hash(start, length)
            entry = arena.data + arena.end
            handle = _free_handle(arena, hashed)
            store64(entry, handle)
            uint32s(entry + 8, 1)[0] = length
            _stamp(arena, entry, 1)
            move(start, entry + HEADER, length)
            by_text, by_handle = _hashes(arena, entry)
            _link(arena, arena.by_text, by_text, entry)
            _link(arena, arena.by_handle, by_handle, entry)
            arena.end += _size(length)
            arena.count += 1
            arena.collisions += handle != hashed
        _stamp(arena, entry, 0)
        job.handles[i] = load64(entry)
    job.left[0, field] = job.left[1, field]


@kernel
def remember(
    team: ndarray,
    arenas: ndarray,
    spans: ndarray,
    starts: ndarray,
    lengths: ndarray,
    numbers: ndarray,
    left: ndarray,
    positions: ndarray,
    current: ndarray,
    handles: ndarray,
    hashed: bool,
    training: bool,
) -> bool:
    """Keep the strings that get a gradient, and set their ``handles``, which may be ``hashed``.

    Those with a position are kept already if their field's are ``current``, and outside
    ``training`` those with none get no gradient. ``left`` is ``[2, fields]``: where the ids that
    are yet to be done start and stop. Returns whether all are done. If not, a field's first is one
    that found no room.
    """
    job = _Remember(
        arenas, spans, starts, lengths, numbers, left, positions, current, handles, hashed, training
    )
    _remember_field(team, job, len(arenas), PROBE_WORK * len(numbers))
    count = 0
    for field in range(len(arenas)):
        count += left[1, field] - left[0, field]
    return count == 0


@kernel
def locate(record: int, handles: ndarray, starts: ndarray, lengths: ndarray, age: int) -> bool:
    """Find the handles' texts, or return False. They get the ``age``, unless it is negative."""
    arena = _arena_at(record)
    for i, handle in enumerate(handles):
        coming = mix(handles[min(i + _BLOCK, len(handles) - 1)] ^ arena.salt)
        prefetch(arena.by_handle + 4 * np.int64(_home(arena, coming)))
        entry = _with_handle(arena, handle)
        if not entry:
            return False
        starts[i] = entry + HEADER
        lengths[i] = load32(entry + 8)
        if age >= 0:
            _stamp(arena, entry, age)
    return True


@kernel
def survey(record: int, table: int, handles: ndarray, ages: ndarray, sizes: ndarray) -> None:
    """List each entry's handle, size and age. The age is -1 if it has a row in ``table``."""
    arena = _arena_at(record)
    entry = arena.data + FIRST_ENTRY
    for i in range(len(handles)):
        handles[i] = load64(entry)
        ages[i] = _age(arena, entry)
        sizes[i] = _size(load32(entry + 8))
        entry += sizes[i]
    for i in range(len(handles) if table else 0):
        prefetch_bucket(head_at(table), handles[min(i + _BLOCK, len(handles) - 1)])
        if find(head_at(table), handles[i]) >= 0:
            ages[i] = -1


@kernel
def rebuild(record: int, old_data: int, kept: ndarray) -> None:
    """Move the ``kept`` entries to the arena's data, which may be the old, and its empty slots."""
    arena = _arena_at(record)
    source = old_data + FIRST_ENTRY
    arena.end = FIRST_ENTRY
    arena.count = 0
    for keep in kept:
        size = _size(load32(source + 8))
        if keep:
            if source != arena.data + arena.end:
                move(source, arena.data + arena.end, size)
            arena.end += size
            arena.count += 1
        source += size
    entry = ahead = arena.data + FIRST_ENTRY
    for i in range(arena.count + _BLOCK):
        if i < arena.count:
            by_text, by_handle = _hashes(arena, ahead)
            prefetch(arena.by_text + 4 * np.int64(_home(arena, by_text)))
            prefetch(arena.by_handle + 4 * np.int64(_home(arena, by_handle)))
            ahead += _size(load32(ahead + 8))
        if i >= _BLOCK:
            by_text, by_handle = _hashes(arena, entry)
            _link(arena, arena.by_text, by_text, entry)
            _link(arena, arena.by_handle, by_handle, entry)
            entry += _size(load32(entry + 8))
