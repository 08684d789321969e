"""Saves that are still being written when the program ends."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  # Its hook must run after this module's.
import contextlib
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable

from .writing import Save

_unfinished: list[Save] = []
_ending = False


def finish_at_exit(save: Save) -> bool:
    """Have the program wait for a save before it ends. Returns False if it is ending already."""
    _unfinished[:] = [*(other for other in _unfinished if not other.finished), save]
    return not _ending


class _FailedExit:
    """Ends the process with status 1 when it is destroyed.

    Python gives a hook no say in the exit status. It clears ``sys`` last, so an object that lies
    there outlasts the other hooks, and the files that the program has left open.
    """

    def __del__(self, exit: Callable[[int], object] = os._exit) -> None:
        exit(1)


def _fail_after_other_threads() -> None:
    """End a child of ``multiprocessing``, which leaves by ``os._exit`` and so clears nothing."""
    for thread in threading.enumerate():
        if not (thread.daemon or thread in (threading.current_thread(), threading.main_thread())):
            thread.join()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


def _finish_all() -> None:
    global _ending
    _ending = True
    has_failed = False
    for save in _unfinished:
        try:
            if not save.finished:
                save.finish_alone()
        except Exception:
            traceback.print_exc()
            has_failed = True
    if has_failed:
        vars(sys)["gradpipe_failed_exit"] = _FailedExit()
        if multiprocessing.parent_process() is not None:
            with contextlib.suppress(RuntimeError):  # The interpreter is ending in the usual way.
                threading.Thread(target=_fail_after_other_threads, daemon=False).start()


try:  # Unlike `atexit`, this runs while clients of object stores can still start threads.
    threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
except RuntimeError:
    _ending = True
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unfinished.clear)
