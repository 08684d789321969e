"""The compiler's settings, in one place."""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
import types
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numba
from numba.core import event

from gradpipe.common.file_locks import taking_turns
from gradpipe.common.signals import held

P = ParamSpec("P")
T = TypeVar("T")

CHECKED = bool(numba.config.BOUNDSCHECK)
_PATIENCE = 120  # Seconds to wait for another process that compiles. It may have been stopped.

# No fastmath: it assumes that there is no NaN, and lets results differ between processors.
# No reference counts: threads would contend for those of the arrays that they share.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

# Numba's cache misses an edit to a callee in another file, so cache entries are named after all
# of the kernels' source.
_SOURCE_FILES = sorted(Path(__file__).parents[1].rglob("*.py"))
_SOURCE = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCE_FILES))


class _Notice(event.Listener):
    """Tells a terminal, once, why the program pauses. Loading from the cache is no such pause."""

    is_due = True

    def on_start(self, _: event.Event) -> None:
        if self.is_due and sys.stderr is not None and sys.stderr.isatty():
            print(
                "gradpipe is compiling its loops for this processor. That takes some seconds, and "
                "later runs reuse them. `gradpipe warm` does it ahead of time.",
                file=sys.stderr,
            )
        self.is_due = False

    def on_end(self, _: event.Event) -> None:
        pass


_notice = _Notice()


def _in_turn(compiler: Callable[P, T], source: Callable[..., object]) -> Callable[P, T]:
    """Make processes take turns to run ``compiler``, which compiles the function ``source``.

    Numba's cache has no lock, and two processes that add to one index can break it for good.
    """

    def call(*arguments: P.args, **options: P.kwargs) -> T:
        with contextlib.ExitStack() as stack:
            stack.enter_context(held)  # The compiler's callbacks would swallow a KeyboardInterrupt.
            stack.enter_context(event.install_listener("numba:run_pass", _notice))
            if (folder := cache_folder()) is None:
                return compiler(*arguments, **options)
            with contextlib.suppress(OSError):
                stack.enter_context(taking_turns(folder / "gradpipe.lock", _PATIENCE))
            try:
                return compiler(*arguments, **options)
            except (EOFError, pickle.UnpicklingError):  # A power cut has left a file half written.
                for file in _cache_folder_of(source).glob(f"*_{_SOURCE:08x}-*.nb[ic]"):
                    file.unlink(missing_ok=True)
                return compiler(*arguments, **options)

    return call


def _cache_folder_of(function: Callable[..., object]) -> Path:
    return Path(numba.njit(cache=True)(function).stats.cache_path)


@functools.cache
def cache_folder() -> Path | None:
    """Return the runtime's cache, or None if none can be written and every process compiles."""
    try:
        return None if CHECKED else _cache_folder_of(lambda: 0)
    except RuntimeError:
        return None


def _named(function: Callable[P, T]) -> Callable[P, T]:
    function.__qualname__ += f"_{_SOURCE:08x}"
    return function


def kernel(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a loop that Python calls. It is compiled on first use and cached on disk."""
    options = {"cache": cache_folder() is not None, "nogil": True, "no_cfunc_wrapper": True}
    compiled = numba.njit(**options, **_OPTIONS)(_named(function))
    compiled.compile = _in_turn(compiled.compile, function)
    return compiled


def inline(function: Callable[..., T]) -> Callable[..., Any]:
    """Mark a helper that only kernels call. It has no signature, since Numba's integers mix."""
    compiled = numba.njit(forceinline=True, **_NO_WRAPPERS, **_OPTIONS)(function)
    for_types = compiled.get_call_template

    def for_plain_types(arguments: Sequence[object], keywords: object) -> object:
        """Spare a compilation for each constant argument. Inlining folds those in anyway."""
        return for_types(tuple(map(numba.types.unliteral, arguments)), keywords)

    compiled.get_call_template = for_plain_types
    return compiled


def view(function: Callable[..., T]) -> Callable[..., T]:
    """Mark a helper that returns an array, which Numba allows only if it is inlined."""
    return numba.njit(inline="always", **_OPTIONS)(function)


_natives: list[object] = []  # Their code lives as long as they do.


def native(function: Callable[..., int], **constants: object) -> int:
    """Compile a function of integers with these values for its globals, and return its address.

    Kernels reach it by `machine.call`. So only the widths and rules in use are ever compiled, and
    one batch may mix them. Each has a cache file to itself.
    """
    code = function.__code__
    copy = types.FunctionType(code, {**function.__globals__, **constants})
    copy.__qualname__ += "".join(f"_{getattr(c, '__name__', c)}" for c in constants.values())
    signature = numba.int32(*[numba.int64] * code.co_argcount)
    compiler = numba.cfunc(signature, cache=cache_folder() is not None, **_OPTIONS)
    compiled = _in_turn(compiler, function)(_named(copy))
    _natives.append(compiled)
    return compiled.address
