"""The compiler's settings, in one place."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

CHECKED = bool(numba.config.BOUNDSCHECK)

# No fastmath: it assumes that there is no NaN, and lets results differ between processors.
# No reference counts: threads would contend for those of the arrays that they share.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}

# Numba's cache misses an edit to a callee in another file, so cache entries are named after all
# of this package's source.
_SOURCE = zlib.crc32(b"".join(p.read_bytes() for p in sorted(Path(__file__).parent.glob("*.py"))))


def kernel(function: Callable[..., Any]) -> Any:
    """A loop that Python calls. It is compiled on first use and cached on disk."""
    function.__qualname__ += f"_{_SOURCE:08x}"
    try:
        return numba.njit(cache=not CHECKED, **_OPTIONS)(function)
    except RuntimeError:  # No writable cache folder: compile in every process.
        return numba.njit(**_OPTIONS)(function)


def inline(function: Callable[..., Any]) -> Any:
    """A helper that only kernels call."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(
        function
    )
