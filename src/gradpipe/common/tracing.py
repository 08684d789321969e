"""Whether a framework is recording a graph, in which what Python computes stays as it is."""

from collections.abc import Callable

checks: list[Callable[[], bool]] = []  # Each front end adds its own when it is imported.


def is_tracing() -> bool:
    return any(check() for check in checks)
