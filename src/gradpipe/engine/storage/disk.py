"""Row storage for tables that are larger than memory: a cache of records, and a file behind it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy import ndarray

from gradpipe.engine.members.index import MAX_ROWS
from gradpipe.engine.options import OnDisk, Options
from gradpipe.ids.keys import NO_POSITIONS
from gradpipe.kernels import cache
from gradpipe.kernels.cache import FILED, HELD
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS, Threads
from gradpipe.optim.slots import Slots

from .record_file import RecordFile
from .rows import Addressing, KernelRows, blocks

_BLOCK_BYTES = 16 << 20
_SEATS_PER_RECORD = 1.5
_BOOKKEEPING_BYTES = 15  # For each record: its address, its flags, its seat, and the seats' flags.
_NO_BYTES = np.empty(0, np.uint8)


class DiskRows(KernelRows):
    """Records in a file, which kernels see as chunks of one record each.

    A record has an address only while it is *held* in memory. A step's records are held in the
    cache's *frames*. Those that find no frame, and those that are read or set by hand, are
    *spilled* into a buffer until the next miss or lookup.

    The file is a row of *seats*. A record that has changed goes to the next free seat, not back to
    its own. So a batch's writes lie together, as in a swap file; the spare seats are for that.

    Even reading moves records, so callers hold signals back.
    """

    def __init__(self, options: Options, slots: Slots) -> None:
        super().__init__(options, slots)
        assert isinstance(options.storage, OnDisk)
        self._file = RecordFile(Path(options.storage.folder), self._stride)
        self._process = os.getpid()
        self._capacity = 0
        # By position:
        self._addresses = np.empty(0, np.int64)
        self._flags = np.empty(0, np.uint8)
        self._seats = np.empty(0, np.uint32)
        # The file:
        self._seat_is_taken = np.empty(0, bool)
        self._next_seat = 0
        # The cache, which takes its memory at the first step:
        self._frame_count = min(options.storage.cache_bytes // self._stride, MAX_ROWS)
        self._clock_hand = 0
        self._make_frames(0)
        self._spilled_positions = NO_POSITIONS
        self._spill_buffer = _NO_BYTES

    def _make_frames(self, count: int) -> None:
        frames = memory.zeros((count, self._stride), np.uint8, small_start=True)
        occupants = memory.zeros((count,), np.int32)
        self._frame_is_chosen = memory.zeros((count,), bool)
        self._occupants = occupants  # By frame: its record's position plus one, or 0 if it is free.
        self._frames = frames

    @property
    def capacity(self) -> int:
        return self._capacity

    def reserve(self, count: int, in_use: int) -> None:
        self._check_process()
        before = self._capacity
        if count <= before:
            return
        least_growth = min(before // 8, 2**30 // self._stride)
        count = max(count, before + least_growth)
        seat_count = max(int(count * _SEATS_PER_RECORD), self._file.seats + 1)
        side_table = memory.grown(self._side_table, count, before)
        addresses = memory.grown(self._addresses, count, before)
        flags = memory.grown(self._flags, count, before)
        seats = memory.grown(self._seats, count, before)
        seat_is_taken = memory.grown(self._seat_is_taken, seat_count, self._file.seats)
        self._file.grow(seat_count)
        # Nothing can fail from here on.
        self._side_table = side_table
        self._addresses = addresses
        self._flags = flags
        self._seats = seats
        self._seat_is_taken = seat_is_taken
        self._capacity = count

    def _addressing(self) -> Addressing:
        return Addressing(self._addresses.ctypes.data, 0, self._stride)

    def memory_for(self, count: int) -> int:
        return super().memory_for(count) + _BOOKKEEPING_BYTES * count

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                "A table on disk cannot be used in a forked process, since its parent goes on "
                "changing the file. Look rows up in the main process, or start with 'spawn'."
            )

    def hold(self, positions: ndarray, writing: bool, threads: Threads) -> None:
        if len(self._frames) < self._frame_count:
            self._make_frames(self._frame_count)
        self._hold(positions, writing, self._frame_count, threads)

    def _reachable_in_turn(self, positions: ndarray, writing: bool) -> Iterator[slice]:
        for block in blocks(len(positions), max(_BLOCK_BYTES // self._stride, 1)):
            self._hold(positions[block], writing, 0, DEFAULT_THREADS)
            yield block

    def _hold(self, positions: ndarray, writing: bool, most_frames: int, threads: Threads) -> None:
        """Give these records addresses. If that raises, every record is still somewhere."""
        self._check_process()
        flags = self._flags
        positions = memory.plain(positions, np.int32)
        missing = memory.empty((len(positions) + 1,), np.int32)
        is_lookup = most_frames > 0 and not writing
        try:
            misses, hits = cache.pin(flags, positions, is_lookup, missing)
            if len(self._spilled_positions) and (misses or is_lookup):
                cache.unpin(flags, positions)
                self._empty_spill_buffer()
                misses, hits = cache.pin(flags, positions, False, missing)
            if misses:
                free_frames = max(most_frames - hits, 0)
                self._bring(missing[:misses], min(misses, free_frames), threads)
        finally:
            cache.unpin(flags, positions)
        if writing:
            cache.unfile(flags, positions, self._seats, self._seat_is_taken)

    def _empty_spill_buffer(self) -> None:
        self._put_away(self._spilled_positions)
        self._spilled_positions = NO_POSITIONS
        self._spill_buffer = _NO_BYTES

    def _free_frames(self, count: int) -> ndarray:
        """Put away the records of the least needed frames, and return those frames' numbers."""
        frames = np.empty(count, np.int64)
        self._clock_hand = cache.choose_frames(
            self._flags, self._occupants, self._frame_is_chosen, self._clock_hand, frames
        )
        occupants = self._occupants[frames]
        self._put_away(occupants[occupants > 0] - 1)
        self._occupants[frames] = 0
        return frames

    def _bring(self, positions: ndarray, framed: int, threads: Threads) -> None:
        """Read records from the file: the first ``framed`` into frames, and spill the others."""
        spilled = positions[framed:].copy()
        spill_buffer = memory.zeros((len(spilled) * self._stride,), np.uint8)
        frames = self._free_frames(framed)
        addresses = np.append(
            self._frames.ctypes.data + frames * self._stride,
            spill_buffer.ctypes.data + np.arange(len(spilled)) * self._stride,
        )
        filed = np.flatnonzero(self._flags[positions] & FILED)  # The others have had no value.
        # A seat and its record's number share one integer, since those sort faster than by argsort.
        by_seat = np.sort((self._seats[positions[filed]].astype(np.int64) << 31) | filed)
        self._file.read(by_seat >> 31, addresses[by_seat & (2**31 - 1)], threads)
        self._occupants[frames] = positions[:framed] + 1
        self._addresses[positions] = addresses
        self._flags[positions] |= HELD
        self._spilled_positions = spilled
        self._spill_buffer = spill_buffer

    def _put_away(self, positions: ndarray) -> None:
        """Stop holding these records, after writing those that have changed to the file."""
        changed = positions[(self._flags[positions] & FILED) == 0]
        seats = np.empty(len(changed), np.int64)
        seat_is_taken = self._seat_is_taken[: self._file.seats]
        self._next_seat = cache.next_free(seat_is_taken, self._next_seat, seats)
        seats.sort()
        self._file.write(seats, self._addresses[changed])
        seat_is_taken[seats] = True
        self._seats[changed] = seats
        self._flags[positions] = FILED
