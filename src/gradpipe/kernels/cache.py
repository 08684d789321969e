"""Keeping some of a file's records in memory: see `gradpipe.engine.storage.disk`.

Each position has a byte of *flags*. Its low bits are a credit, which reading raises and the
passing of the clock's hand lowers.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.jit import kernel
from gradpipe.kernels.runtime.machine import address, call, prefetch
from gradpipe.kernels.runtime.parallel import spread

from .rows import copy_floats, prefetch_floats

MOST_CREDIT = 7
FILED = 32
HELD = 64
PINNED = 128
READ_WORK = 1024  # A read costs as much as moving this many floats.
_AHEAD = 4
_TASK_READS = 64


@kernel
def pin(flags: ndarray, positions: ndarray, credit: bool, missing: ndarray) -> tuple[int, int]:
    """List the distinct positions that are not held. Returns their number, and the others'."""
    misses = hits = 0
    for i, position in enumerate(positions):
        prefetch(address(flags) + positions[np.uint64(min(i + 48, len(positions) - 1))])
        if position >= 0:
            flag = flags[np.uint32(position)]
            first = flag < PINNED
            is_held = flag & HELD != 0
            earns = credit & first & is_held & (flag & MOST_CREDIT < MOST_CREDIT)
            flags[np.uint32(position)] = (flag | PINNED) + earns
            missing[misses] = position
            misses += first & (not is_held)
            hits += first & is_held
    return misses, hits


@kernel
def unpin(flags: ndarray, positions: ndarray) -> None:
    for position in positions:
        if position >= 0:
            flags[np.uint32(position)] &= PINNED - 1


@kernel
def unfile(flags: ndarray, positions: ndarray, slots: ndarray, taken: ndarray) -> None:
    """These records are about to change, so their copies in the file give up their slots."""
    for position in positions:
        if position >= 0 and flags[position] & FILED:
            flags[position] -= FILED
            taken[slots[position]] = False


@kernel
def choose_frames(
    flags: ndarray, owners: ndarray, chosen: ndarray, hand: int, frames: ndarray
) -> int:
    """Fill ``frames`` from those that are not pinned, and return where the hand stops.

    ``owners`` has each frame's position plus 1, or 0. ``chosen`` is false before and after.
    """
    count = 0
    while count < len(frames):
        flag = flags[owners[hand] - 1] if owners[hand] else 0
        if flag < PINNED and flag & MOST_CREDIT:
            flags[owners[hand] - 1] = flag - 1
        elif flag < PINNED and not chosen[hand]:
            frames[count] = hand
            chosen[hand] = True
            count += 1
        hand = hand + 1 if hand + 1 < len(owners) else 0
    for frame in frames:
        chosen[frame] = False
    return hand


@kernel
def next_free(taken: ndarray, start: int, slots: ndarray) -> int:
    """Fill ``slots`` with the free ones from ``start`` on, going round, and return what follows."""
    count = 0
    while count < len(slots):
        slots[count] = start
        count += not taken[start]
        start = start + 1 if start + 1 < len(taken) else 0
    return start


@kernel
def copy(sources: ndarray, targets: ndarray, floats: int) -> None:
    """Between pairs of addresses."""
    for i in range(len(sources)):
        if i + _AHEAD < len(sources):
            prefetch_floats(sources[i + _AHEAD], floats)
            prefetch_floats(targets[i + _AHEAD], floats)
        copy_floats(sources[i], targets[i], floats)


class _Read(NamedTuple):
    pread: int
    descriptor: int
    offsets: ndarray
    addresses: ndarray
    size: int
    sizes: ndarray


@spread
def _read_some(job: _Read, number: int) -> None:
    for i in range(number * _TASK_READS, min((number + 1) * _TASK_READS, len(job.offsets))):
        job.sizes[i] = call(job.pread, (job.descriptor, job.addresses[i], job.size, job.offsets[i]))


@kernel
def read(
    team: ndarray,
    pread: int,
    descriptor: int,
    offsets: ndarray,
    addresses: ndarray,
    size: int,
    sizes: ndarray,
) -> None:
    """Read ``size`` bytes from each offset, and fill ``sizes`` with what C's ``pread`` returns."""
    job = _Read(pread, descriptor, offsets, addresses, size, sizes)
    _read_some(team, job, -(-len(offsets) // _TASK_READS), len(offsets) * READ_WORK)
