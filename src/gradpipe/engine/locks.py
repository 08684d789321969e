"""Tables' locks, which one call may take many of."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_RLock = type(threading.RLock())
_all_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
_held_for_fork: list[threading.RLock] = []


def new_lock() -> threading.RLock:
    lock = threading.RLock()
    _all_locks.add(lock)
    return lock


class Locks:
    """Locks that are always taken in one order, so that two groups of tables cannot deadlock."""

    def __init__(self, locks: Iterable[threading.RLock]) -> None:
        self._locks = sorted(locks, key=id)

    def run(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call a function with all locks held.

        A lookup holds no signal back, and a KeyboardInterrupt in a loop would leave some locks
        taken. So taking and freeing them are each one call into C, which runs a lazy iterator.
        """
        taken: list[bool] = []
        acquisitions = map(_RLock.acquire, self._locks)
        releases = map(_RLock.release, itertools.compress(self._locks, taken))
        try:
            taken.extend(acquisitions)
            return function(*arguments)
        finally:
            list(releases)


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


def _before_fork() -> None:
    """Take all locks, so that a child inherits no table that is half updated."""
    for lock in sorted(_all_locks, key=id):
        lock.acquire()
        _held_for_fork.append(lock)


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
