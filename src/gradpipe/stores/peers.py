"""The other workers, as far as a sharded table needs them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np
from numpy import ndarray

T = TypeVar("T")


class Peers(Protocol):
    """The one collective that shards need."""

    rank: int
    size: int

    def exchange(self, parts: Sequence[ndarray], sizes: list[int] | None = None) -> list[ndarray]:
        """Send the bytes ``parts[r]`` to worker ``r``, and return what each sent to this one.

        Knowing the ``sizes`` of that saves a round trip.
        """


def everyones(peers: Peers, value: T) -> list[T]:
    """Each worker's value, which is JSON data."""
    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    return [json.loads(part.tobytes()) for part in peers.exchange([text] * peers.size)]
