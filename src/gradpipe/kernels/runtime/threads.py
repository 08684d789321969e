"""The threads that kernels run on.

Numba's own threading layers are not used: one aborts on concurrent calls, and the other hangs
after a fork and competes with the framework's threads. Where the framework has an OpenMP team,
kernels borrow it. Elsewhere they use a crew of threads that wait in compiled code.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable

from numpy import ndarray

from gradpipe.common.signals import held
from gradpipe.common.thread_count import thread_count

from .jit import native
from .machine import call, int64s
from .parallel import MAX_THREADS, new_team

# The floats that tasks must move before another thread pays. OpenMP's threads spin between
# regions, while the crew's must be woken.
_OPENMP_WORTHWHILE = 30_000
_CREW_WORTHWHILE = 300_000

# The crew's state: the lock functions, a lock on the whole, the present call, and two locks for
# each helper, which are released to start it and when it is done.
_ACQUIRE, _RELEASE, _BUSY, _ENTRY, _ARGUMENTS, _HELPERS = range(6)
_SIZE = _HELPERS + 2 * MAX_THREADS


def _serve(address: int, helper: int) -> int:
    crew = int64s(address, _SIZE)
    while call(crew[_ACQUIRE], (crew[_HELPERS + 2 * helper], 1)):
        call(crew[_ENTRY], (crew[_ARGUMENTS],))
        call(crew[_RELEASE], (crew[_HELPERS + 2 * helper + 1],))
    return 0


def _launch(entry: int, arguments: int, threads: int, address: int) -> int:
    crew = int64s(address, _SIZE)
    if not call(crew[_ACQUIRE], (crew[_BUSY], 0)):  # It is working for another caller.
        return call(entry, (arguments,))
    crew[_ENTRY] = entry
    crew[_ARGUMENTS] = arguments
    for helper in range(threads - 1):
        call(crew[_RELEASE], (crew[_HELPERS + 2 * helper],))
    call(entry, (arguments,))
    for helper in range(threads - 1):
        if not call(crew[_ACQUIRE], (crew[_HELPERS + 2 * helper], 0)):  # Else it never woke.
            call(crew[_ACQUIRE], (crew[_HELPERS + 2 * helper + 1], 1))
    call(crew[_RELEASE], (crew[_BUSY],))
    return 0


def _c_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


class _Crew:
    """Its locks are the interpreter's plain ones, which every system has and which need no GIL."""

    def __init__(self) -> None:
        python = ctypes.pythonapi
        self._new_lock = ctypes.PYFUNCTYPE(ctypes.c_int64)(("PyThread_allocate_lock", python))
        self._take = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_int)(
            ("PyThread_acquire_lock", python)
        )
        self.state = (ctypes.c_int64 * _SIZE)()
        self.state[_ACQUIRE] = _c_address(python, "PyThread_acquire_lock")
        self.state[_RELEASE] = _c_address(python, "PyThread_release_lock")
        self.state[_BUSY] = self._new_lock()
        self.launch = native(_launch)
        self._serve = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_int64)(native(_serve))
        self._helpers = 0

    def hire(self, helpers: int) -> None:
        while self._helpers < helpers:
            for at in (_HELPERS + 2 * self._helpers, _HELPERS + 2 * self._helpers + 1):
                self.state[at] = self._new_lock()
                self._take(self.state[at], 1)
            arguments = ctypes.addressof(self.state), self._helpers
            self._helpers += 1
            try:
                threading.Thread(None, self._serve, "gradpipe", arguments, daemon=True).start()
            except RuntimeError:  # No thread can be had. The caller does the absent one's share.
                continue


class _Process:
    def __init__(self) -> None:
        self.forked = False
        self.lock = threading.Lock()
        self.crew: _Crew | None = None

    def after_fork(self) -> None:
        self.forked = True  # The parent's threads are gone, and OpenMP would wait for ever.


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.after_fork)


class Threads:
    """``count()`` threads. ``openmp`` is a loaded library whose OpenMP team may be borrowed."""

    def __init__(self, count: Callable[[], int], openmp: ctypes.CDLL | None = None) -> None:
        self._count = count
        self._openmp = 0
        if openmp is not None and hasattr(openmp, "GOMP_parallel"):
            self._openmp = _c_address(openmp, "GOMP_parallel")
        self._worthwhile = _OPENMP_WORTHWHILE if self._openmp else _CREW_WORTHWHILE
        self._teams: dict[int, ndarray] = {}

    def team(self, work: int) -> ndarray:
        """Return the team (see `parallel`) for a kernel that moves about ``work`` floats."""
        count = 1 if _process.forked or work < self._worthwhile else self._count()
        if count not in self._teams:
            self._teams[count] = self._assemble(min(count, MAX_THREADS))
        return self._teams[count]

    def _assemble(self, count: int) -> ndarray:
        if self._openmp or count == 1:
            return new_team(count, self._openmp, self._worthwhile)
        with held, _process.lock:
            crew = _process.crew = _process.crew or _Crew()
            crew.hire(count - 1)
        return new_team(count, crew.launch, self._worthwhile, ctypes.addressof(crew.state))


DEFAULT_THREADS = Threads(thread_count)
