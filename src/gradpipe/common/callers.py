"""Reading the call stack: for a warning's place, and for each front end's ``quirks.py``."""

from __future__ import annotations

import itertools
import sys
import warnings
from collections.abc import Iterator
from types import FrameType

_LIBRARIES = ("gradpipe", "torch", "keras", "tensorflow")


def frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """Go through the running calls, outwards from ``start`` or else from the caller."""
    return _outwards(start or sys._getframe(1))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def called_from(module: str, depth: int | None = None) -> bool:
    """Say whether one of the nearest ``depth`` callers is in a module whose name ends so."""
    return any(module_of(frame).endswith(module) for frame in itertools.islice(frames(), depth))


def warn(message: str) -> None:
    """Warn at the line of the user's own code, so that each such line is reported once."""
    inside = itertools.takewhile(lambda f: module_of(f).partition(".")[0] in _LIBRARIES, frames())
    warnings.warn(message, stacklevel=sum(1 for _ in inside) + 1)
