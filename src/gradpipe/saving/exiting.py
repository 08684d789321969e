"""Saves that are still being written when the program ends."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  # Its hook must run after this module's.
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


def _finish_all() -> None:
    global _ending
    _ending = True
    for save in _unfinished:
        try:
            if not save.finished:
                save.finish_alone()
        except Exception:
            traceback.print_exc()
            if not hasattr(sys, "gradpipe_failed_exit"):
                vars(sys)["gradpipe_failed_exit"] = _FailedExit()


try:  # Unlike `atexit`, this runs while clients of object stores can still start threads.
    threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
except RuntimeError:
    _ending = True
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unfinished.clear)
