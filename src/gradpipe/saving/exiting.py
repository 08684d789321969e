"""Saves that are still being written when the program ends."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  # Its hook must run after this module's.
import contextlib
import ctypes
import os
import threading
import traceback

from .writing import Save

_unfinished: list[Save] = []
_ending = False


def finish_at_exit(save: Save) -> bool:
    """False if the program is ending already."""
    _unfinished[:] = [*(other for other in _unfinished if not other.finished), save]
    return not _ending


def _finish_all() -> None:
    global _ending
    _ending = True
    for save in _unfinished:
        try:
            if not save.finished:
                save.finish_alone()
        except Exception:
            traceback.print_exc()
            _fail_the_process()


def _fail_the_process() -> None:
    """Python gives a hook no say in the exit status. This sets it after Python has shut down."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        system = ctypes.CDLL(None)
        system["__cxa_atexit"](system["_exit"], ctypes.c_void_p(1), None)


try:  # Unlike `atexit`, this runs while clients of object stores can still start threads.
    threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
except RuntimeError:
    _ending = True
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unfinished.clear)
