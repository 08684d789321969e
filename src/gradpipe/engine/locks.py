"""Tables' locks, which one call may take many of."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

from gradpipe.common.signals import held

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_RLock: Any = type(threading.RLock())
_all_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
_held_for_fork: list[threading.RLock] = []


class _Read(NamedTuple):
    """A read that holds none of its tables' ``locks``. It holds ``running`` until it ends."""

    locks: frozenset[threading.RLock]
    thread: int
    running: threading.Lock


_reads: set[_Read] = set()


def _wait_for_reads(locks: Sequence[threading.RLock]) -> None:
    """Let other threads finish reading tables whose locks this one holds. No read can begin."""
    for read in list(_reads):
        if read.thread != threading.get_ident() and not read.locks.isdisjoint(locks):
            with read.running:
                pass


class _TableLock(_RLock):
    """A ``with`` block on it has the table to itself."""

    def __enter__(self) -> None:
        try:
            self.acquire()
            if _reads:
                _wait_for_reads([self])
        except BaseException:  # A signal's handler has raised.
            if self._is_owned():
                self.release()
            raise


def new_lock() -> threading.RLock:
    lock = _TableLock()
    _all_locks.add(lock)
    return lock


class Locks:
    """Locks that are always taken in one order, so that two groups of tables cannot deadlock."""

    def __init__(self, locks: Iterable[threading.RLock]) -> None:
        self._distinct = frozenset(locks)
        self._locks = sorted(self._distinct, key=id)

    def run(
        self, function: Callable[[*Arguments], T], *arguments: *Arguments, alone: bool = True
    ) -> T:
        """Call a function with all locks held, and if ``alone``, after all reads have ended.

        A lookup holds no signal back, and a KeyboardInterrupt in a loop would leave some locks
        taken. So taking and freeing them are each one call into C, which runs a lazy iterator.
        """
        taken: list[bool] = []
        acquisitions = map(_RLock.acquire, self._locks)
        releases = map(_RLock.release, itertools.compress(self._locks, taken))
        try:
            taken.extend(acquisitions)
            if _reads and alone:
                _wait_for_reads(self._locks)
            return function(*arguments)
        finally:
            list(releases)

    def read(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call a function that changes no table and takes no lock, beside other threads' reads.

        The main thread keeps the locks meanwhile, unless it holds signals back. A handler may need
        them, and would wait for ever for a thread that has taken them and waits for this read.
        """
        thread = threading.get_ident()
        if thread == held.main and not held.depth:
            return self.run(function, *arguments, alone=False)
        read = _Read(self._distinct, thread, threading.Lock())
        with read.running:
            try:
                self.run(_reads.add, read, alone=False)
                return function(*arguments)
            finally:
                _reads.discard(read)


@contextlib.contextmanager
def set_aside(locks: Iterable[threading.RLock]) -> Iterator[None]:
    """Free those of the locks that this thread holds, and take them again afterwards.

    A signal's handler may interrupt a lookup, and then runs with that lookup's locks. If it waited
    so for a thread that needs one, neither would go on. The lookup expects a handler to change its
    tables, so other threads may too. Call this with signals held.
    """
    freed: list[threading.RLock] = []
    for lock in sorted(locks, key=id):
        with contextlib.suppress(RuntimeError):  # This thread does not hold it, or no longer.
            while True:
                lock.release()
                freed.append(lock)
    try:
        yield
    finally:
        for lock in freed:
            lock.acquire()
        _wait_for_reads(freed)


def _before_fork() -> None:
    """Take all locks, so that a child inherits no table that is half updated."""
    for lock in sorted(_all_locks, key=id):
        lock.acquire()
        _held_for_fork.append(lock)
    _wait_for_reads(_held_for_fork)


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
