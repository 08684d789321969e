"""Row storage for tables that are larger than memory: a cache of records, and a file behind it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy import ndarray

from gradpipe.common.signals import held
from gradpipe.engine.index import MAX_ROWS
from gradpipe.engine.options import OnDisk, Options
from gradpipe.ids.keys import NO_POSITIONS
from gradpipe.kernels import cache
from gradpipe.kernels.cache import FILED, HELD
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS, Threads
from gradpipe.optim.slots import Slots

from .record_file import RecordFile
from .rows import KernelRows

_BLOCK_BYTES = 16 << 20
_SLOTS_PER_RECORD = 1.5


class DiskRows(KernelRows):
    """Kernels see chunks of one record each, which have addresses only while they are held.

    A step's records are held in the cache's *frames*. Those that find no frame, and those that are
    read or set by hand, are *spilled* into a buffer until the next miss or lookup.

    A record that has changed goes to the next free slot, not back to its own. So a batch's writes
    lie together, as they do in a swap file; the file's spare slots are for that.
    """

    def __init__(self, options: Options, slots: Slots) -> None:
        super().__init__(options, slots)
        assert isinstance(options.storage, OnDisk)
        self._file, self._process = (
            RecordFile(Path(options.storage.folder), self._stride),
            os.getpid(),
        )
        self._frame_count = min(options.storage.cache_bytes // self._stride, MAX_ROWS)
        self._capacity = self._hand = self._next_slot = 0
        self._addresses = np.empty(0, np.int64)  # This and the next two are by position.
        self._flags, self._slots = np.empty(0, np.uint8), np.empty(0, np.uint32)
        self._taken = np.empty(0, bool)  # By slot.
        self._frames, self._owners, self._chosen = self._new_cache(0)
        self._spilled, self._spill = NO_POSITIONS, np.empty(0, np.uint8)

    def _new_cache(self, frames: int) -> tuple[ndarray, ndarray, ndarray]:
        records = memory.zeros((frames, self._stride), np.uint8, small_start=True)
        return records, memory.zeros((frames,), np.int32), memory.zeros((frames,), bool)

    @property
    def capacity(self) -> int:
        return self._capacity

    def reserve(self, count: int, in_use: int) -> None:
        self._check_process()
        if count <= self._capacity:
            return
        count = max(count, self._capacity + min(self._capacity // 8, 2**30 // self._stride))
        slots = max(int(count * _SLOTS_PER_RECORD), self._file.slots + 1)
        by_position = self._small, self._addresses, self._flags, self._slots
        grown = [memory.grown(array, count, self._capacity) for array in by_position]
        taken = memory.grown(self._taken, slots, self._file.slots)
        self._file.grow(slots)
        self._small, self._addresses, self._flags, self._slots = grown
        self._taken, self._capacity = taken, count

    def _layout(self) -> ndarray:
        return np.array([self._addresses.ctypes.data, 0, self._stride])

    def memory_for(self, count: int) -> int:
        return super().memory_for(count) + 15 * count

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                "A table on disk cannot be used in a forked process, since its parent goes on "
                "changing the file. Look rows up in the main process, or start with 'spawn'."
            )

    def hold(self, positions: ndarray, writing: bool, threads: Threads) -> None:
        if len(self._frames) < self._frame_count:
            self._frames, self._owners, self._chosen = self._new_cache(self._frame_count)
        self._hold(positions, writing, self._frame_count, threads)

    def _held(self, positions: ndarray, writing: bool) -> Iterator[slice]:
        block = max(_BLOCK_BYTES // self._stride, 1)
        for start in range(0, len(positions), block):
            self._hold(positions[start : start + block], writing, 0, DEFAULT_THREADS)
            yield slice(start, start + block)

    def _hold(self, positions: ndarray, writing: bool, frames: int, threads: Threads) -> None:
        """``frames`` is how many it may use. If it raises, every record is still somewhere."""
        self._check_process()
        flags, missing = self._flags, memory.empty((len(positions) + 1,), np.int32)
        positions = memory.plain(positions, np.int32)
        with held:
            try:
                is_lookup = frames > 0 and not writing
                misses, hits = cache.pin(flags, positions, is_lookup, missing)
                if len(self._spilled) and (misses or is_lookup):
                    cache.unpin(flags, positions)
                    self._put_away(self._spilled)
                    self._spilled, self._spill = NO_POSITIONS, np.empty(0, np.uint8)
                    misses, hits = cache.pin(flags, positions, False, missing)
                if misses:
                    self._bring(missing[:misses], min(misses, max(frames - hits, 0)), threads)
            finally:
                cache.unpin(flags, positions)
            if writing:
                cache.unfile(flags, positions, self._slots, self._taken)

    def _bring(self, positions: ndarray, framed: int, threads: Threads) -> None:
        frames, spilled = np.empty(framed, np.int64), positions[framed:].copy()
        spill = memory.zeros((len(spilled) * self._stride,), np.uint8)
        self._hand = cache.choose_frames(
            self._flags, self._owners, self._chosen, self._hand, frames
        )
        owners = self._owners[frames]
        self._put_away(owners[owners > 0] - 1)
        self._owners[frames] = 0
        addresses = np.append(
            self._frames.ctypes.data + frames * self._stride,
            spill.ctypes.data + np.arange(len(spilled)) * self._stride,
        )
        filed = np.flatnonzero(self._flags[positions] & FILED)  # The others have had no value.
        pairs = np.sort(self._slots[positions[filed]].astype(np.int64) << 31 | filed)
        self._file.read(pairs >> 31, addresses[pairs & 2**31 - 1], threads)
        self._owners[frames], self._addresses[positions] = positions[:framed] + 1, addresses
        self._flags[positions] |= HELD
        self._spilled, self._spill = spilled, spill

    def _put_away(self, positions: ndarray) -> None:
        changed = positions[self._flags[positions] & FILED == 0]
        slots, taken = np.empty(len(changed), np.int64), self._taken[: self._file.slots]
        self._next_slot = cache.next_free(taken, self._next_slot, slots)
        slots.sort()
        self._file.write(slots, self._addresses[changed])
        taken[slots], self._slots[changed], self._flags[positions] = True, slots, FILED
