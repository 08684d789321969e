"""Large allocations: aligned, on huge pages, and reused where page faults would dominate."""

from __future__ import annotations

import contextlib
import math
import mmap
import sys

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

HUGE_PAGE = 2 << 20
_LARGE = 128 << 10
_ITEM_BYTES: dict[type, int] = {np.float32: 4, np.int32: 4, np.int64: 8}
_KEPT_AT_MOST = 512 << 20


def _available() -> float:
    """Return the bytes that the system could still provide, or infinity if it does not say."""
    with contextlib.suppress(OSError), open("/proc/meminfo") as file:
        sizes = dict(line.split()[:2] for line in file)
        if "MemAvailable:" in sizes:
            return 1024 * (int(sizes["MemAvailable:"]) + int(sizes.get("SwapFree:", 0)))
    return math.inf


def require(size: int) -> None:
    """Refuse in time: Linux grants a mapping that it cannot back, and kills the process later."""
    if size >= HUGE_PAGE and size > _available():
        raise MemoryError(f"{size:,} bytes are needed, and fewer are free")


def zeros(shape: tuple[int, ...], dtype: DTypeLike, *, small_start: bool = False) -> ndarray:
    """Zeroed pages, which take memory only once written, and go back to the system when freed.

    ``small_start`` keeps the first stretch on ordinary pages, so that a small table stays small.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _LARGE:
        return _aligned(np.zeros(size + 64, np.uint8), 64)[:size].view(dtype).reshape(shape)
    require(size)
    try:
        if sys.platform == "win32":
            pages = mmap.mmap(-1, size + HUGE_PAGE)
        else:
            pages = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"the system refused {size:,} bytes") from error
    whole = np.frombuffer(pages, np.uint8)
    skipped = -whole.ctypes.data % HUGE_PAGE + (HUGE_PAGE // 2 if small_start else 0)
    if hasattr(mmap, "MADV_HUGEPAGE") and size >= HUGE_PAGE:
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, skipped)
    return _aligned(whole, HUGE_PAGE)[:size].view(dtype).reshape(shape)


def _aligned(buffer: ndarray, alignment: int) -> ndarray:
    return buffer[-buffer.ctypes.data % alignment :]


def grown(array: ndarray, length: int, in_use: int) -> ndarray:
    """Return ``array`` if it has ``length`` rows, or else a longer one with its rows in use."""
    if len(array) >= length:
        return array
    longer = zeros((max(length, len(array) * 3 // 2), *array.shape[1:]), array.dtype)
    longer[:in_use] = array[:in_use]
    return longer


class _Buffers:
    """Buffers by size. One is free when no array refers to it, so none is ever reused early.

    There is no lock, for which a signal's handler could wait for ever.
    """

    def __init__(self) -> None:
        self._by_size: dict[int, list[ndarray]] = {}
        self._bytes = 0

    def take(self, size: int) -> ndarray:
        step = 1 << (size.bit_length() - 2)
        size = -(-size // step) * step
        for buffer in self._by_size.get(size, ()):
            claim = buffer[:]
            # Views refer to the owner of the memory: `buffer` and `claim` do, as does this call.
            if sys.getrefcount(claim.base) == 3:
                return claim
        buffer = zeros((size,), np.uint8)
        claim = buffer[:]
        if self._bytes + size > _KEPT_AT_MOST:
            self._by_size = {}
            self._bytes = 0
        if size <= _KEPT_AT_MOST:
            self._by_size.setdefault(size, []).append(buffer)
            self._bytes += size
        return claim


_buffers = _Buffers()


def empty(shape: tuple[int, ...], dtype: type[np.generic] = np.float32) -> ndarray:
    """Return an uninitialised array, on pages that are already mapped if there are some."""
    count = shape[0] if len(shape) == 1 else math.prod(shape)
    if 4 * count < _LARGE:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, _buffers.take(count * _ITEM_BYTES[dtype]))


def plain(array: ndarray, dtype: DTypeLike) -> ndarray:
    """Return the array, or a copy, in the one form that kernels are compiled for."""
    return np.require(array, dtype, ["C", "W", "A"])


def copy(ids: ndarray) -> ndarray:
    """Copy an int64 vector into memory from `empty`."""
    twin = empty(ids.shape, np.int64)
    twin[:] = ids
    return twin
