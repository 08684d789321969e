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

_turns: set[tuple[int, Path]] = set()  # The threads that have a turn, each with its file.
_lock_descriptors: set[int] = set()

if sys.platform == "win32":

    def try_lock(descriptor: int, *, shared: bool = False) -> bool | None:
        return None

    def unlock(descriptor: int) -> None:
        os.close(descriptor)

else:
    import fcntl

    def try_lock(descriptor: int, *, shared: bool = False) -> bool | None:
        """Take the lock if it is free, and say so. None if the file system has no locks."""
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:
            return False if error.errno in (errno.EAGAIN, errno.EACCES) else None
        return True

    def unlock(descriptor: int) -> None:
        """Unlock and close. Closing alone would leave the lock with a child that was forked."""
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _let_go_in_child() -> None:
    """Take a fork's share in the locks away, or they would outlast a parent that is killed."""
    for descriptor in _lock_descriptors:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), descriptor, inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)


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
    end = time.monotonic() + patience
    pause = 0.001
    while True:
        descriptor = os.open(file, os.O_RDONLY if shared else os.O_RDWR | os.O_CREAT, 0o666)
        _lock_descriptors.add(descriptor)
        try:
            taken = try_lock(descriptor, shared=shared)
            if taken and _is_at(descriptor, file):
                yield descriptor
                return
        finally:
            _lock_descriptors.discard(descriptor)
            unlock(descriptor)
        if taken is None or time.monotonic() > end:
            yield None
            return
        deliver()
        pause = min(2 * pause, 0.05)
        time.sleep(pause)


@contextlib.contextmanager
def has_readers(file: Path) -> Iterator[bool]:
    """Say whether anyone holds a shared lock on a file. If not, none can take one meanwhile."""
    try:
        descriptor = os.open(file, os.O_RDWR)  # NFS locks only what may be written.
    except (FileNotFoundError, PermissionError):
        yield False
        return
    with contextlib.ExitStack() as while_open:
        while_open.callback(unlock, descriptor)
        taken = try_lock(descriptor)
        if taken is None:  # Windows neither deletes nor renames a file that is open.
            while_open.close()
        yield taken is False


@contextlib.contextmanager
def taking_turns(file: Path, patience: float) -> Iterator[None]:
    """Keep other threads and processes out, by a file that is there only meanwhile. It may nest."""
    turn = threading.get_ident(), file
    if turn in _turns:
        yield
        return
    with locked(file, patience=patience) as descriptor:
        _turns.add(turn)
        try:
            yield
        finally:
            _turns.remove(turn)
            if descriptor is not None:
                with contextlib.suppress(OSError):
                    file.unlink()
