"""The compiler's settings, in one place."""

from __future__ import annotations

import functools
import types
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numba

from .._signals import held

P = ParamSpec("P")
T = TypeVar("T")

CHECKED = bool(numba.config.BOUNDSCHECK)

# No fastmath: it assumes that there is no NaN, and lets results differ between processors.
# No reference counts: threads would contend for those of the arrays that they share.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

# Numba's cache misses an edit to a callee in another file, so cache entries are named after all
# of this package's source.
_SOURCE = zlib.crc32(b"".join(p.read_bytes() for p in sorted(Path(__file__).parent.glob("*.py"))))


def _cached(compiler: Callable[..., Any], function: Callable[..., object]) -> Any:
    function.__qualname__ += f"_{_SOURCE:08x}"
    try:
        return compiler(cache=not CHECKED, **_OPTIONS)(function)
    except RuntimeError:  # No writable cache folder: compile in every process.
        return compiler(**_OPTIONS)(function)


def kernel(function: Callable[P, T]) -> Callable[P, T]:
    """A loop that Python calls. It is compiled on first use and cached on disk."""
    compiled = _cached(functools.partial(numba.njit, nogil=True, no_cfunc_wrapper=True), function)

    def call(*arguments: P.args, **_: P.kwargs) -> T:
        if compiled.overloads:
            return compiled(*arguments)
        with held:  # The compiler would swallow a KeyboardInterrupt in one of its callbacks.
            return compiled(*arguments)

    return call


def inline(function: Callable[..., T]) -> Callable[..., Any]:
    """A helper that only kernels call. Numba's integer types mix freely, so it has no signature."""
    return numba.njit(forceinline=True, **_NO_WRAPPERS, **_OPTIONS)(function)


def view(function: Callable[..., T]) -> Callable[..., T]:
    """A helper that returns an array. Without reference counts, Numba allows that only inlined."""
    return numba.njit(inline="always", **_OPTIONS)(function)


_natives: list[object] = []  # Their code lives as long as they do.


def native(function: Callable[..., int], **constants: object) -> int:
    """The address of a function of integers, compiled with these values for its module's names.

    Kernels reach it by `machine.call`. So only the widths and rules in use are ever compiled, and
    one batch may mix them. Each has a cache file to itself.
    """
    code = function.__code__
    copy = types.FunctionType(code, {**function.__globals__, **constants})
    copy.__qualname__ += "".join(f"_{getattr(c, '__name__', c)}" for c in constants.values())
    signature = numba.int32(*[numba.int64] * code.co_argcount)
    with held:
        compiled = _cached(functools.partial(numba.cfunc, signature), copy)
    _natives.append(compiled)
    return compiled.address
