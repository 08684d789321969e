"""A scratch file of equal seats, each for one record, in the operating system's page cache.

Runs of seats are written through a mapping. Scattered ones are read by ``pread``, since a page
fault maps its neighbours too, which is up to seven times slower and counts as the process's memory.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import itertools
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
def _address_of_pread() -> int:
    return ctypes.cast(ctypes.CDLL(None).pread, ctypes.c_void_p).value or 0


def _disk_reads() -> int:
    """Return the number of pages that this process has had from a disk."""
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock * 512 // mmap.PAGESIZE if sys.platform == "linux" else usage.ru_majflt


class RecordFile:
    """A file without a name, so it goes when the table or the process does, however that ends."""

    def __init__(self, folder: Path, stride: int) -> None:
        self.folder = folder
        self.stride = stride
        self.seats = 0
        self._cold = False  # Whether the last read had to wait for the disk.
        with self._explaining_errors():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, prefix="gradpipe-") as file:
                self.descriptor = os.dup(file.fileno())
        closer = weakref.finalize(self, os.close, self.descriptor)
        closer.atexit = False  # A handler may still save the table at exit.

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Free some space, set max_rows, or give OnDisk another folder"
            if error.errno == errno.EMFILE:
                remedy = (
                    "Each table on disk keeps two files open, and four while it is loaded or gets "
                    "an optimizer's state. Raise ulimit -n, or keep the small tables on the host"
                )
            raise OSError(
                error.errno,
                f"A table cannot keep its records in {self.folder}: {error.strerror}. It is "
                f"unchanged. {remedy}",
            ) from error

    def grow(self, seats: int) -> None:
        """Claim the disk's space for so many seats, so that it cannot run out in a later write."""
        old_size = self.seats * self.stride
        new_size = seats * self.stride
        with self._explaining_errors():
            try:
                self._claim(old_size, new_size)
                pages = mmap.mmap(self.descriptor, new_size)
            except OSError:
                os.ftruncate(self.descriptor, old_size)
                raise
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        self._pages = pages
        self._address = np.frombuffer(pages, np.uint8).ctypes.data
        self.seats = seats

    def _claim(self, start: int, stop: int) -> None:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self.descriptor, start, stop - start)
            return
        while start < stop:
            start += os.pwrite(self.descriptor, bytes(min(stop - start, HUGE_PAGE)), start)

    def _advise(self, advice: int, start: int, stop: int, unit: int = mmap.PAGESIZE) -> None:
        """Call ``madvise`` on a range of bytes, which is widened to whole units."""
        start -= start % unit
        stop += -stop % unit
        self._pages.madvise(advice, start, stop - start)

    def read(self, seats: ndarray, addresses: ndarray, threads: Threads) -> None:
        """Copy rising seats to memory. If many come from the disk, all are asked for at once."""
        offsets = seats * self.stride
        reads_before = _disk_reads()
        done = 0
        while done < len(seats):
            if self._cold:
                stop = len(seats)
                for offset in offsets[done:].tolist():
                    self._advise(mmap.MADV_WILLNEED, offset, offset + self.stride)
            else:
                stop = min(8 * done or _FIRST_LOOK, len(seats))
            self._read(offsets[done:stop], addresses[done:stop], threads)
            self._cold = (_disk_reads() - reads_before) * _HINTS_PER_WAIT > stop
            done = stop

    def _read(self, offsets: ndarray, addresses: ndarray, threads: Threads) -> None:
        team = threads.team(len(offsets) * cache.READ_WORK)
        sizes = np.empty(len(offsets), np.int64)
        pread = _address_of_pread()
        cache.read(team, pread, self.descriptor, offsets, addresses, self.stride, sizes)
        for failed in np.flatnonzero(sizes != self.stride).tolist():  # Python can tell the reason.
            with self._explaining_errors():
                data = os.pread(self.descriptor, self.stride, offsets[failed])
                if len(data) < self.stride:
                    raise OSError(errno.EIO, "its file has been cut short")
            ctypes.memmove(addresses.item(failed), data, self.stride)

    def write(self, seats: ndarray, addresses: ndarray) -> None:
        """Copy records to rising seats, by huge pages. If it raises, no other seat has changed."""
        offsets = seats * self.stride
        first_of_each_page = np.flatnonzero(np.diff(offsets // HUGE_PAGE, prepend=-1)).tolist()
        for first, last in itertools.pairwise([*first_of_each_page, len(offsets)]):
            start = offsets.item(first)
            stop = offsets.item(last - 1) + self.stride
            with self._explaining_errors():
                self._prepare_write(start, stop)
            cache.copy(addresses[first:last], self._address + offsets[first:last], self.stride // 4)
            self._advise(mmap.MADV_DONTNEED, start, stop, HUGE_PAGE)

    def _prepare_write(self, start: int, stop: int) -> None:
        """Raise now if a file system that copies on write has run out of the claimed space."""
        try:
            if sys.platform == "linux":
                self._advise(_PREPARE_WRITE, start, stop)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Linux before 5.14 does not know the advice.
                raise OSError(errno.ENOSPC, "the disk is full or has failed") from error
