"""A scratch file of equal slots, in the operating system's page cache.

Runs of slots are written through a mapping. Scattered ones are read by ``pread``, since a page
fault maps its neighbours too, which is up to seven times slower and counts as the process's memory.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy import ndarray

from gradpipe.kernels import cache
from gradpipe.kernels.runtime.memory import HUGE_PAGE
from gradpipe.kernels.runtime.threads import Threads

_PREPARE_WRITE = 23  # Linux's MADV_POPULATE_WRITE, which fails where a store would raise SIGBUS.
_HINTS_PER_WAIT = 32  # Asking for so many pages takes as long as waiting for one.
_FIRST_LOOK = 64  # The records that are read before it is known whether the file is cold.


@functools.cache
def _pread() -> int:
    return ctypes.cast(ctypes.CDLL(None).pread, ctypes.c_void_p).value or 0


def _disk_reads() -> int:
    """The pages that this process has had from a disk."""
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock * 512 // mmap.PAGESIZE if sys.platform == "linux" else usage.ru_majflt


class RecordFile:
    """It has no name, so it goes when the table or the process does, however that ends."""

    def __init__(self, folder: Path, stride: int) -> None:
        self.folder, self.stride, self.slots = folder, stride, 0
        self._cold = False  # Whether the last read had to wait for the disk.
        with self._explained():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, prefix="gradpipe-") as file:
                self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"A table cannot keep its records in {self.folder}: {error.strerror}. It is "
                "unchanged. Free some space, set max_rows, or give OnDisk another folder",
            ) from error

    def grow(self, slots: int) -> None:
        """The disk's space is claimed now, so that it cannot run out in a later write."""
        old, size = self.slots * self.stride, slots * self.stride
        with self._explained():
            try:
                self._claim(old, size)
                pages = mmap.mmap(self.descriptor, size)
            except OSError:
                os.ftruncate(self.descriptor, old)
                raise
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        self._pages, self._address = pages, np.frombuffer(pages, np.uint8).ctypes.data
        self.slots = slots

    def _claim(self, start: int, stop: int) -> None:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self.descriptor, start, stop - start)
            return
        while start < stop:
            start += os.pwrite(self.descriptor, bytes(min(stop - start, HUGE_PAGE)), start)

    def _advise(self, advice: int, start: int, stop: int, unit: int = mmap.PAGESIZE) -> None:
        start -= start % unit
        self._pages.madvise(advice, start, stop + -stop % unit - start)

    def read(self, slots: ndarray, addresses: ndarray, threads: Threads) -> None:
        """Copy rising slots to memory. If many come from the disk, all are asked for at once."""
        offsets, before, done = slots * self.stride, _disk_reads(), 0
        while done < len(slots):
            stop = len(slots) if self._cold else min(8 * done or _FIRST_LOOK, len(slots))
            for offset in offsets[done:].tolist() if self._cold else ():
                self._advise(mmap.MADV_WILLNEED, offset, offset + self.stride)
            self._read(offsets[done:stop], addresses[done:stop], threads)
            self._cold, done = (_disk_reads() - before) * _HINTS_PER_WAIT > stop, stop

    def _read(self, offsets: ndarray, addresses: ndarray, threads: Threads) -> None:
        team, sizes = threads.team(len(offsets) * cache.READ_WORK), np.empty(len(offsets), np.int64)
        cache.read(team, _pread(), self.descriptor, offsets, addresses, self.stride, sizes)
        for number in np.flatnonzero(sizes != self.stride).tolist():  # Python knows the reason.
            with self._explained():
                data = os.pread(self.descriptor, self.stride, offsets[number])
                if len(data) < self.stride:
                    raise OSError(errno.EIO, "its file has been cut short")
            ctypes.memmove(addresses.item(number), data, self.stride)

    def write(self, slots: ndarray, addresses: ndarray) -> None:
        """The reverse, one huge page at a time. If it raises, only these slots have changed."""
        offsets = slots * self.stride
        firsts = np.flatnonzero(np.diff(offsets // HUGE_PAGE, prepend=-1)).tolist()
        for first, last in zip(firsts, [*firsts[1:], len(offsets)], strict=False):
            start, stop = offsets.item(first), offsets.item(last - 1) + self.stride
            with self._explained():
                self._prepare_write(start, stop)
            cache.copy(addresses[first:last], self._address + offsets[first:last], self.stride // 4)
            self._advise(mmap.MADV_DONTNEED, start, stop, HUGE_PAGE)

    def _prepare_write(self, start: int, stop: int) -> None:
        """A file system that copies on write may run out of space that was claimed."""
        try:
            if sys.platform == "linux":
                self._advise(_PREPARE_WRITE, start, stop)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Which is a kernel before 5.14.
                raise OSError(errno.ENOSPC, "the disk is full or has failed") from error
