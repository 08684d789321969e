"""An optimizer's state for one row.

A *slot* is one piece of that state, such as Adam's ``m``. A *record* is a row followed by its
slots, in order, as one float32 vector.
"""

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

    def size(self, dim: int) -> int:
        """Return how many floats this slot takes in the record of a row of width ``dim``."""
        return dim if self.per_element else 1


Slots = tuple[Slot, ...]

_tokens: dict[Slots, int] = {}
_new_tokens = itertools.count(1)


def token_of(slots: Slots) -> int:
    """Return a positive number that stands for these slots in this process.

    Kernels cannot compare tuples of slots, so they compare these numbers.
    """
    token = _tokens.get(slots)
    if token is None:
        token = _tokens.setdefault(slots, next(_new_tokens))  # Another thread may have been first.
    return token


def shapes(slots: Slots) -> list[tuple[str, bool]]:
    """List each slot's name and whether it is per element, leaving out its first value.

    Two optimizers for which these lists are equal can use each other's state.
    """
    return [(slot.name, slot.per_element) for slot in slots]


def width(slots: Slots, dim: int) -> int:
    """Return how many floats of state follow the row in a record."""
    return sum(slot.size(dim) for slot in slots)


def columns(slots: Slots, dim: int) -> dict[str, slice]:
    """Map each slot's name to its columns in a record."""
    by_name = {}
    start = dim
    for slot in slots:
        stop = start + slot.size(dim)
        by_name[slot.name] = slice(start, stop)
        start = stop
    return by_name


@functools.lru_cache(256)
def fresh_state(slots: Slots, dim: int) -> ndarray:
    """Return a new row's state as a float32 vector. It is cached, so do not change it."""
    first_values = np.array([slot.initial for slot in slots], np.float32)
    return np.repeat(first_values, [slot.size(dim) for slot in slots])


def fresh_records(count: int, slots: Slots, dim: int) -> ndarray:
    """Make ``count`` records, each with a row of zeros and a new row's state."""
    records = np.zeros((count, dim + width(slots, dim)), np.float32)
    records[:, dim:] = fresh_state(slots, dim)
    return records
