"""The other workers, as far as a sharded table needs them."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy import ndarray

from gradpipe.common.saved import Json

T = TypeVar("T")

# The types that an error keeps on the other ranks. Any other is raised there as the last.
_ERRORS = FileNotFoundError, FileExistsError, ValueError, MemoryError, OSError


class Peers(Protocol):
    """The collectives that shards need."""

    rank: int
    size: int

    def exchange(self, parts: Sequence[ndarray], sizes: list[int] | None = None) -> list[ndarray]:
        """Send the bytes ``parts[r]`` to worker ``r``, and return what each sent to this one.

        Knowing the ``sizes`` of that saves a round trip.
        """

    def meet(self, seconds: float) -> bool:
        """Say whether all workers call this within that time."""


def everyones(peers: Peers, value: T) -> list[T]:
    """Return each worker's value, which is JSON data."""
    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    return [json.loads(part.tobytes()) for part in peers.exchange([text] * peers.size)]


def together(peers: Peers | None, action: Callable[[], T]) -> list[T]:
    """Return every worker's result, as JSON data. If the action fails for any, all raise."""
    if peers is None:
        return [action()]
    failure = None
    try:
        outcome: Json = {"result": action()}
    except Exception as error:
        kind = next((n for n, kind in enumerate(_ERRORS) if isinstance(error, kind)), -1)
        failure = error
        outcome = {"error": f"it failed on rank {peers.rank}: {error}", "kind": kind}
    outcomes = everyones(peers, outcome)
    if failure is not None:
        raise failure
    for outcome in outcomes:
        if "error" in outcome:
            raise _ERRORS[outcome["kind"]](outcome["error"])
    return [outcome["result"] for outcome in outcomes]


def on_first_rank(peers: Peers | None, action: Callable[[], Any]) -> Any:
    """Give every worker what the action returns, as JSON data, or raises on the first."""
    is_first = peers is None or peers.rank == 0
    return together(peers, action if is_first else lambda: None)[0]


def own_result(peers: Peers | None, action: Callable[[], T]) -> T:
    """Return this worker's result, of any type. If the action fails for any, all raise."""
    results: list[T] = []
    together(peers, lambda: results.append(action()))
    return results[0]
