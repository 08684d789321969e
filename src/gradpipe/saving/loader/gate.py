"""Keeping a model's calls apart from the moment at which it gets another version."""

from __future__ import annotations

import collections
import contextlib
import inspect
import os
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from gradpipe.common.signals import deliver

_FIRST_PATIENCE = 0.01  # Seconds for which new calls wait for those that are under way.
_gates: weakref.WeakSet[Gate] = weakref.WeakSet()


class Gate:
    """Any number of threads may hold it open. It is closed only while none does."""

    def __init__(self) -> None:
        self._holds: collections.Counter[int] = collections.Counter()  # By thread.
        self.forget_other_threads()
        _gates.add(self)

    def forget_other_threads(self) -> None:
        for thread in set(self._holds) - {threading.get_ident()}:
            del self._holds[thread]
        self._changed = threading.Condition()
        self._closer: int | None = None  # The thread that has closed it, or is trying to.

    @contextlib.contextmanager
    def held_open(self) -> Iterator[None]:
        thread = threading.get_ident()
        is_counted = False
        try:
            with self._changed:
                while self._closer not in (None, thread) and thread not in self._holds:
                    self._changed.wait()
                self._holds[thread] += 1
                is_counted = True
            yield
        finally:
            with self._changed:
                self._holds[thread] -= is_counted
                if not self._holds[thread]:
                    del self._holds[thread]
                    self._changed.notify_all()

    def check_not_held(self) -> None:
        if threading.get_ident() in self._holds:
            raise RuntimeError(
                "No version can be applied inside hold(), or inside a call of the model. Restore "
                "before or after it, or on another thread."
            )

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """Wait until no thread holds it open, and keep them out meanwhile.

        New calls must wait, or there might always be one under way. But they should not wait for
        a long one, so they are let through in between, and each attempt is twice as patient.
        """
        patience = _FIRST_PATIENCE
        while not self._try_to_close(patience):
            deliver()
            patience *= 2
        try:
            yield
        finally:
            with self._changed:
                self._closer = None
                self._changed.notify_all()

    def _try_to_close(self, seconds: float) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._closer is None)
            self._closer = threading.get_ident()
            if self._changed.wait_for(lambda: not self._holds, seconds):
                return True
            self._closer = None
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._holds, 4 * seconds)
            return False


def _after_fork() -> None:
    for gate in _gates:
        gate.forget_other_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class GuardedMethod:
    """Takes the place of a model's method, and holds a gate open while that runs.

    It does not keep the model alive. A copy or a pickle of the model gets the plain method.
    """

    def __init__(self, model: object, name: str, gate: Gate) -> None:
        self._model = weakref.ref(model)
        self._gate = gate
        self._replaced = vars(model).get(name)  # Another library may have done the same.
        self._function = getattr(type(model), name, None)
        self.__name__ = name
        self.__signature__ = inspect.signature(self.unguarded())

    def unguarded(self) -> Callable[..., Any]:
        if self._replaced is not None:
            return self._replaced
        assert self._function is not None
        return types.MethodType(self._function, self._model())

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        with self._gate.held_open():
            return self.unguarded()(*arguments, **options)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        if self._replaced is None:  # The copy has no attributes yet, so this finds its class's.
            return getattr, (self._model(), self.__name__)
        return _itself, (self._replaced,)


def _itself(method: object) -> object:
    return method
