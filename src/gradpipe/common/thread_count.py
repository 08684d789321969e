"""How many threads the kernels use."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from . import checks

_chosen: int | None = None


class _Limits(NamedTuple):
    most: int
    without_framework: int


def _variable(name: str, default: int) -> int:
    """Read a count. OpenMP's may be a list, with one for each level of nesting."""
    text = os.environ.get(name, "").partition(",")[0].strip()
    return int(text) if text.isdecimal() and int(text) else default


@functools.cache
def _limits() -> _Limits:
    import joblib  # It takes a tenth of a second, which a small job need not pay.

    cores = joblib.cpu_count()  # It knows of affinity, and of a container's quota.
    most = min(cores, _variable("NUMBA_NUM_THREADS", cores))
    return _Limits(most, min(most, _variable("OMP_NUM_THREADS", most)))


def thread_count(of_framework: int = 0) -> int:
    """A framework's own count, if it has one, goes before ``OMP_NUM_THREADS``."""
    if _chosen is not None:
        return _chosen
    limits = _limits()
    return min(of_framework, limits.most) if of_framework else limits.without_framework


def set_num_threads(count: int | None) -> None:
    """Set how many threads the kernels use, in every front end. Results do not depend on it.

    Args:
        count: With None, the default: the framework's setting, or else ``OMP_NUM_THREADS``, but no
            more than ``NUMBA_NUM_THREADS``, the process's cores and its container's CPU quota.

    Example:
        >>> gp.set_num_threads(1)
        >>> gp.set_num_threads(None)
    """
    global _chosen
    if count is not None:
        checks.integer("count", count)
    _chosen = None if count is None else int(count)
    _limits.cache_clear()
