"""``min_count``: counting how often ids without a row have been seen."""

from __future__ import annotations

import secrets

import numpy as np
from numpy import ndarray

from gradpipe.kernels import admission as kernels
from gradpipe.kernels.head import Head
from gradpipe.kernels.runtime import memory

COUNTERS_PER_SIGHTING = 16
LARGEST_SKETCH = 4096
_MAX_LOAD, _LOAD_AFTER_GROWTH = 0.75, 0.5
_NO_ENTRIES, NO_COUNTERS = np.empty(0, kernels.ENTRY), np.empty((2, 0), np.uint8)

Moment = tuple[int, int]  # A generation, and the updates that it has had.


class Sightings:
    """Counts in two generations, of which the older is dropped in turn.

    A generation ends after ``size`` sightings or `GENERATION_UPDATES` updates, so a sighting is
    remembered for one to two. Each has a tally, which is exact and grows with what it holds. A
    ``size`` of up to `LARGEST_SKETCH` has a count-min sketch of fixed size instead. Format
    version 1 had one at any size: once loaded, that counts beside the tallies until it ages out.
    """

    def __init__(self, head: Head, min_count: int, size: int) -> None:
        self._head, self.exact = head, size > LARGEST_SKETCH
        head.keep_admitted, head.min_count, head.sketch_size = kernels.admitter(), min_count, size
        head.tally_salt = secrets.randbits(62) + 1 if self.exact else 0
        self._width = -(-size * COUNTERS_PER_SIGHTING // kernels.BLOCK) * kernels.BLOCK
        self._tallies: dict[int, ndarray] = {}  # By generation.
        self._use_sketch(NO_COUNTERS if self.exact else memory.zeros((2, self._width), np.uint8))

    def _use_sketch(self, counters: ndarray) -> None:
        head, self._counters, self._sketched_in = self._head, counters, self._head.generation
        head.sketch_current, head.sketch_previous = (half.ctypes.data for half in counters)
        head.sketch_bytes = counters.shape[1]

    def _drop_the_aged(self) -> None:
        now = self._head.generation
        self._tallies = {age: tally for age, tally in self._tallies.items() if age >= now - 1}
        if self.exact and self._counters.size and now >= self._sketched_in + 2:
            self._use_sketch(NO_COUNTERS)

    @property
    def now(self) -> Moment:
        return self._head.generation, self._head.sketch_updates

    @property
    def bytes(self) -> int:
        self._drop_the_aged()
        return self._counters.nbytes + sum(tally.nbytes for tally in self._tallies.values())

    @property
    def counters(self) -> ndarray:
        """The sketch: uint8 ``[2, n]``, the current generation first."""
        self._drop_the_aged()
        head = self._head
        counters = self._counters[:: 1 if head.sketch_current < head.sketch_previous else -1]
        return counters if not self.exact or counters.any() else NO_COUNTERS

    def reserve(self, extra: int) -> None:
        """Make room for so many more ids."""
        self._drop_the_aged()
        if self.exact and extra > self._head.tally_room:
            self._grow(self._head.generation, extra)

    def _grow(self, generation: int, extra: int) -> ndarray:
        head, old = self._head, self._tallies.get(generation, _NO_ENTRIES)
        old = old[old["word"] > 0]
        tally = memory.zeros((int((len(old) + extra) / _LOAD_AFTER_GROWTH) + 8,), kernels.ENTRY)
        self._enter(tally, old["id"], old["word"])
        self._tallies[generation], place = tally, (tally.ctypes.data, len(tally))
        if generation == head.generation:
            head.tally, head.tally_slots = place
            head.tally_room = int(_MAX_LOAD * len(tally)) - len(old)
        else:
            head.old_tally, head.old_slots = place
        return tally

    def _enter(self, tally: ndarray, ids: ndarray, words: ndarray) -> int:
        entries = np.array(ids, np.int64), np.array(words, np.uint32)
        return kernels.enter(tally.ctypes.data, len(tally), self._head.tally_salt, *entries)

    def tallied(self, age: int, since: Moment = (-1, 0)) -> tuple[ndarray, ndarray]:
        """The ids in rising order and their counts, in the current generation or the one before."""
        generation = self._head.generation - age
        tally = self._tallies.get(generation, _NO_ENTRIES)
        if generation < since[0]:
            tally = _NO_ENTRIES
        tally = tally[tally["word"] >= ((since[1] + 1) << 8 if generation == since[0] else 1)]
        order = np.argsort(tally["id"])
        return tally["id"][order], tally["word"][order].astype(np.uint8)

    # Loading

    def absorb(self, counters: ndarray, sightings: int, updates: int) -> None:
        """Take in one shard's saved sketch, if it had one.

        Each id is counted on one shard alone. A sum would count again the copies that every shard
        gets when their number changes.
        """
        if counters.shape[1] != self._width and (counters.size or not self.exact):
            raise ValueError("it has another sketch_size. Build the table with the same one")
        if counters.any():
            if not self._counters.size:
                self._use_sketch(memory.zeros(counters.shape, np.uint8))
            np.maximum(self._counters, counters, out=self._counters)
        self._head.sightings += sightings
        self._head.sketch_updates = max(self._head.sketch_updates, updates)

    def add(self, age: int, ids: ndarray, counts: ndarray) -> None:
        """Take in what `tallied` gave."""
        head = self._head
        if self.exact and len(ids):
            generation = head.generation - age
            enough = not age and len(ids) <= head.tally_room
            tally = self._tallies[generation] if enough else self._grow(generation, len(ids))
            head.tally_room -= self._enter(tally, ids, counts) * (not age)
