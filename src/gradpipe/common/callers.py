"""Who is calling: for a warning's place, and for the few stock tools that offer no other hook."""

from __future__ import annotations

import itertools
import sys
import warnings
from collections.abc import Iterator
from types import FrameType

_LIBRARIES = ("gradpipe", "torch", "keras", "tensorflow")


def frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """The running calls, from ``start`` or else the caller of this outwards."""
    return _outwards(start or sys._getframe(1))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def called_from(module: str, depth: int | None = None) -> bool:
    """Whether one of the nearest ``depth`` callers is in a module whose name ends so."""
    return any(module_of(frame).endswith(module) for frame in itertools.islice(frames(), depth))


def warn(message: str) -> None:
    """Warn at the line of the user's own code, so that each such line is reported once."""
    inside = itertools.takewhile(lambda f: module_of(f).partition(".")[0] in _LIBRARIES, frames())
    warnings.warn(message, stacklevel=sum(1 for _ in inside) + 1)
