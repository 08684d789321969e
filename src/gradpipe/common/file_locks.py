"""Locks between processes, which the system frees when their holder dies."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from .signals import deliver

_mine: dict[tuple[int, str], bool] = {}  # By thread and file.

if sys.platform == "win32":

    def try_lock(descriptor: int, *, shared: bool = False) -> bool | None:
        return None

    def unlock(descriptor: int) -> None:
        os.close(descriptor)

else:
    import fcntl

    def try_lock(descriptor: int, *, shared: bool = False) -> bool | None:
        """Whether the lock was free and is now taken. None if the file system has no locks."""
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:
            return False if error.errno in (errno.EAGAIN, errno.EACCES) else None
        return True

    def unlock(descriptor: int) -> None:
        """Closing alone would leave the lock with any child that was forked meanwhile."""
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _is_at(descriptor: int, file: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), os.stat(file))
    return False


@contextlib.contextmanager
def locked(file: Path, *, shared: bool = False, patience: float = math.inf) -> Iterator[int | None]:
    """Wait for a lock on the file that is at this path now, and yield its descriptor.

    That is None if there are no locks here, or ``patience`` seconds have passed. Only an exclusive
    lock creates the file. Signals' handlers run during the wait.
    """
    end, pause = time.monotonic() + patience, 0.001
    while True:
        descriptor = os.open(file, os.O_RDONLY if shared else os.O_RDWR | os.O_CREAT, 0o666)
        try:
            taken = try_lock(descriptor, shared=shared)
            if taken and _is_at(descriptor, file):
                yield descriptor
                return
        finally:
            unlock(descriptor)
        if taken is None or time.monotonic() > end:
            yield None
            return
        deliver()
        time.sleep(pause := min(2 * pause, 0.05))


@contextlib.contextmanager
def taking_turns(file: Path, patience: float = math.inf) -> Iterator[bool]:
    """Keep other threads and processes out, by a file that is there only meanwhile.

    It may be nested. Yields whether they really are kept out.
    """
    key = threading.get_ident(), os.path.realpath(file)
    if key in _mine:
        yield _mine[key]
        return
    with locked(file, patience=patience) as descriptor:
        _mine[key] = descriptor is not None
        try:
            yield _mine[key]
        finally:
            if _mine.pop(key) or patience == math.inf:
                with contextlib.suppress(OSError):
                    file.unlink()
