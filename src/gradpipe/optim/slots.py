"""An optimizer's state for one row. A *record* is the row and then its slots, in order."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import numpy as np
from numpy import ndarray


class Slot(NamedTuple):
    name: str
    initial: float = 0.0
    per_element: bool = True  # Otherwise it is one number for the row.
    additive: bool = False  # A running sum, so asynchronous workers may add their changes.


Slots = tuple[Slot, ...]

_tokens: dict[Slots, int] = {}
_new_tokens = itertools.count(1)


def token_of(slots: Slots) -> int:
    """A number that stands for these slots in this process, for kernels to compare."""
    return _tokens.get(slots) or _tokens.setdefault(slots, next(_new_tokens))


def shapes(slots: Slots) -> list[tuple[str, bool]]:
    """What makes two optimizers' slots the same state."""
    return [(slot.name, slot.per_element) for slot in slots]


def width(slots: Slots, dim: int) -> int:
    """The floats of state in a record."""
    return sum(dim if slot.per_element else 1 for slot in slots)


def columns(slots: Slots, dim: int) -> dict[str, slice]:
    """Where each slot is in a record."""
    starts = [dim + width(slots[:i], dim) for i in range(len(slots) + 1)]
    return {slot.name: slice(starts[i], starts[i + 1]) for i, slot in enumerate(slots)}


@functools.lru_cache(256)
def fresh_state(slots: Slots, dim: int) -> ndarray:
    """A new row's state, as a float32 vector."""
    sizes = [dim if slot.per_element else 1 for slot in slots]
    return np.repeat(np.array([slot.initial for slot in slots], np.float32), sizes)


def fresh_records(count: int, slots: Slots, dim: int) -> ndarray:
    """Rows of zeros with new state."""
    records = np.zeros((count, dim + width(slots, dim)), np.float32)
    records[:, dim:] = fresh_state(slots, dim)
    return records
