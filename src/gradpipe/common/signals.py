"""Holding signals back while a change is half made.

Python runs a handler between any two bytecodes of the main thread. A lock does not keep it out,
and neither does a signal mask, since another thread then takes the signal. So while a change is
made, each Python handler is swapped for one that notes the signal, and is called afterwards.
A second Ctrl-C does not wait: it ends the process.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it at ten times the cost.
import ctypes
import itertools
import os
import threading
from collections.abc import Callable
from types import FrameType
from typing import Generic, TypeVar

T = TypeVar("T")
Handler = Callable[[int, FrameType | None], object]

PATIENCE = 1.0  # Seconds to wait for a peer before handlers run all the same.
_NUMBERS = sorted(_signal.valid_signals())
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else None
_Action = ctypes.c_char * 256  # Room for any system's struct sigaction.


def _install(number: int, handler: Handler) -> None:
    """Change Python's handler alone: a native library may have put its own in front of Python's."""
    if _sigaction is None:
        _signal.signal(number, handler)
        return
    action = _Action()
    _sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


class _Hold:
    """A context in which no handler runs. It may be nested, and does nothing on other threads."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.main = threading.get_ident()
        self.depth = 0
        self.noted: dict[int, _StandIn] = {}
        self.stand_ins: list[_StandIn] = []

    def __enter__(self) -> None:
        if threading.get_ident() != self.main:
            return
        if not self.depth:
            self.swap()
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        if threading.get_ident() != self.main:
            return
        if self.depth > 1:
            self.depth -= 1
        else:
            self.release()

    def swap(self) -> None:
        """Put a stand-in in the place of each Python handler."""
        # Every step asks about some sixty signals, so that loop runs in C.
        has_handler = map(callable, map(_signal.getsignal, _NUMBERS))
        for number in itertools.compress(_NUMBERS, has_handler):
            handler = _signal.getsignal(number)
            stand_in = handler if isinstance(handler, _StandIn) else _StandIn(number, handler)
            self.stand_ins.append(stand_in)
            _install(number, stand_in)

    def release(self) -> None:
        """Give the handlers back, and call those whose signals came."""
        try:
            self.depth = 0
            while self.stand_ins:
                self.stand_ins.pop().step_aside()
        finally:
            self.call_noted()

    def call_noted(self) -> None:
        if self.noted:
            try:
                number = next(iter(self.noted))
                stand_in = self.noted.pop(number)
                stand_in.handler(number, stand_in.frame)
            finally:  # One handler's exception does not cost another its signal.
                self.call_noted()


class _StandIn:
    """A handler that notes its signal, for the user's ``handler`` to be called later."""

    def __init__(self, number: int, handler: Handler) -> None:
        self.number = number
        self.handler = handler
        self.frame: FrameType | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not held.depth:  # The swap has not ended, or another handler's exception cut it short.
            self.handler(number, frame)
        elif number == _signal.SIGINT and number in held.noted:
            _signal.signal(number, _signal.SIG_DFL)
            _signal.raise_signal(number)
        else:
            held.noted[number] = self
            self.frame = frame

    def step_aside(self) -> None:
        if _signal.getsignal(self.number) is self:
            _install(self.number, self.handler)


held = _Hold()
held.main = threading.main_thread().ident or held.main


def _after_fork() -> None:
    if threading.get_ident() != held.main:  # This thread is now the main one, and holds nothing.
        held.forget()
    held.noted.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def deliver() -> bool:
    """Run the handlers whose signals have come, at a point inside `held` where all is whole.

    Returns whether there were any.
    """
    if not held.noted or threading.get_ident() != held.main:
        return False
    depth = held.depth
    try:
        held.release()
    finally:
        try:
            held.swap()
        finally:
            held.depth = depth
    return True


class Background(Generic[T]):
    """A call on a thread of its own. Unlike an executor, it works in a handler and at exit."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._outcome: list[T] = []
        self._error: BaseException | None = None
        self._done = threading.Event()
        try:
            threading.Thread(target=self._run, name="gradpipe", daemon=True).start()
        except RuntimeError:  # The interpreter is shutting down.
            self._run()

    def _run(self) -> None:
        try:
            self._outcome.append(self._function())
        except BaseException as error:
            self._error = error
        self._done.set()

    def wait(self, seconds: float | None = None) -> bool:
        return self._done.wait(seconds)

    def result(self) -> T:
        self.wait()
        if self._error is not None:
            raise self._error
        return self._outcome[0]


def patiently(function: Callable[[], T]) -> T:
    """Call a function that waits for a peer. If that takes long, signals are let through."""
    if not held.depth or threading.get_ident() != held.main:
        return function()
    call = Background(function)
    while not call.wait(PATIENCE):
        deliver()
    return call.result()
