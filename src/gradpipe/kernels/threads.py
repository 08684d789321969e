"""Running kernels on several threads.

Numba's own threading layers are not used: one aborts on concurrent calls, and the other hangs
after a fork and competes with the framework's threads. Kernels release the GIL, so plain threads
will do, and where the framework has an OpenMP team the work runs on that team.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

# Below this many floats, waking a thread costs more than it saves.
MIN_PARALLEL_WORK = 400_000

_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.py_object)
_executor = ThreadPoolExecutor(256, "gradpipe")  # Threads start only when they are needed.
_forked = False
_local = threading.local()
_states_to_keep = iter(range(256))  # One is lost if its thread ends, so their number is limited.


def _after_fork() -> None:
    global _forked
    _forked = True  # The parent's threads are gone, and OpenMP would wait for them for ever.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@_CALLBACK
def _enter(job: tuple[Callable[[], None], int]) -> None:
    work, caller = job
    # ctypes makes a thread state for each call on a foreign thread, unless the last one is held.
    foreign = not hasattr(_local, "busy") and threading.get_ident() != caller
    if foreign and next(_states_to_keep, None) is not None:
        ctypes.pythonapi.PyGILState_Ensure()
    work()


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _spans(count: int, pieces: int) -> list[tuple[int, int]]:
    return [(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]


class Pool:
    """``count()`` threads. ``openmp`` is a loaded library whose OpenMP team may be borrowed."""

    def __init__(self, count: Callable[[], int], openmp: Any = None) -> None:
        self._count = count
        self._team = getattr(openmp, "GOMP_parallel", None)
        if self._team is not None:
            self._team.argtypes = [_CALLBACK, ctypes.py_object, ctypes.c_uint, ctypes.c_uint]
            self._team.restype = None

    def threads(self, work: int) -> int:
        """How many threads are worth using to move ``work`` floats."""
        if work < MIN_PARALLEL_WORK or _forked or getattr(_local, "busy", False):
            return 1
        return min(self._count(), 2 * work // MIN_PARALLEL_WORK)

    def ranges(self, count: int, work: int) -> list[tuple[int, int]]:
        """``range(count)`` in pieces, a few for each thread."""
        threads = self.threads(work)
        if threads == 1:
            return [(0, count)]
        pieces = threads * min(-(-work // (threads * MIN_PARALLEL_WORK)), 4)
        return _spans(count, pieces)

    def over(self, task: Callable[[int, int], T], count: int, work: int) -> list[T]:
        """Call ``task(start, stop)`` on ranges that cover ``range(count)``."""
        if self.threads(work) == 1:
            return [task(0, count)]
        return self.run([partial(task, *span) for span in self.ranges(count, work)], work)

    def run(self, tasks: Sequence[Callable[[], T]], work: int) -> list[T]:
        """Run every task, and return the results in order. Tasks must not depend on each other."""
        threads = min(len(tasks), self.threads(work))
        if threads <= 1:
            return [task() for task in tasks]
        results: list[Any] = [None] * len(tasks)
        errors: list[BaseException] = []
        # Neighbouring tasks often write to neighbouring memory, so each thread starts far apart.
        shares = [iter(range(*span)) for span in _spans(len(tasks), threads)]
        arrivals = itertools.count()

        def drain() -> None:
            _local.busy = True
            first = next(arrivals) % threads
            for number in itertools.chain(*shares[first:], *shares[:first]):
                try:
                    results[number] = tasks[number]()
                except BaseException as error:
                    errors.append(error)
            _local.busy = False

        if self._team is not None:
            self._team(_enter, (drain, threading.get_ident()), self._count(), 0)
        else:
            helpers = [_executor.submit(drain) for _ in range(threads - 1)]
            drain()
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        if errors:
            raise errors[0]
        return results


DEFAULT_POOL = Pool(available_cores)
