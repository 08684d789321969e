"""``min_count``: counting how often ids without a row have been seen."""

from __future__ import annotations

import math
import secrets
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.kernels import admission as kernels
from gradpipe.kernels.head import Head
from gradpipe.kernels.runtime import memory

COUNTERS_PER_SIGHTING = 16
LARGEST_SKETCH = 4096
NO_COUNTERS = np.empty((2, 0), np.uint8)
_MAX_LOAD = 0.75
_LOAD_AFTER_GROWTH = 0.5
_NO_ENTRIES = np.empty(0, kernels.ENTRY)
_COUNT_BITS = 8  # An entry's word has its count in these, and its last update's number above.


class Moment(NamedTuple):
    """A generation of the counts, and the number of updates that it has had."""

    generation: int
    updates: int


BEGINNING = Moment(-1, 0)


class Counts(NamedTuple):
    """Some ids, and how often each has been seen."""

    ids: ndarray
    counts: ndarray


class Sightings:
    """Counts in two generations, of which the older is dropped in turn.

    A generation ends after ``size`` sightings or `GENERATION_UPDATES` updates, so a sighting is
    remembered for one to two. Each has a *tally*, a hash table that is exact and grows with what it
    holds. A ``size`` of up to `LARGEST_SKETCH` has a count-min sketch of fixed size instead. Format
    version 1 had one at any size: once loaded, that counts beside the tallies until it ages out.
    """

    def __init__(self, head: Head, min_count: int, size: int) -> None:
        self._head = head
        self.exact = size > LARGEST_SKETCH
        head.keep_admitted = kernels.admitter()
        head.min_count = min_count
        head.sketch_size = size
        head.tally_salt = secrets.randbits(62) + 1 if self.exact else 0
        self._width = math.ceil(size * COUNTERS_PER_SIGHTING / kernels.BLOCK) * kernels.BLOCK
        self._tallies: dict[int, ndarray] = {}  # By generation.
        self._use_sketch(NO_COUNTERS if self.exact else memory.zeros((2, self._width), np.uint8))

    def _use_sketch(self, counters: ndarray) -> None:
        head = self._head
        self._counters = counters
        self._sketched_in = head.generation
        head.sketch_current = counters[0].ctypes.data
        head.sketch_previous = counters[1].ctypes.data
        head.sketch_bytes = counters.shape[1]

    def _drop_aged_counts(self) -> None:
        now = self._head.generation
        for generation in list(self._tallies):
            if generation < now - 1:
                del self._tallies[generation]
        if self.exact and self._counters.size and now >= self._sketched_in + 2:
            self._use_sketch(NO_COUNTERS)

    @property
    def now(self) -> Moment:
        return Moment(self._head.generation, self._head.sketch_updates)

    @property
    def bytes(self) -> int:
        self._drop_aged_counts()
        return self._counters.nbytes + sum(tally.nbytes for tally in self._tallies.values())

    @property
    def counters(self) -> ndarray:
        """The sketch, as uint8 ``[2, n]`` with the current generation first."""
        self._drop_aged_counts()
        if self.exact and not self._counters.any():
            return NO_COUNTERS
        halves_are_swapped = self._head.sketch_current > self._head.sketch_previous
        return self._counters[::-1] if halves_are_swapped else self._counters

    def reserve(self, extra: int) -> None:
        """Make room for so many more ids."""
        self._drop_aged_counts()
        if self.exact and extra > self._head.tally_room:
            self._grow(self._head.generation, extra)

    def _grow(self, generation: int, extra: int) -> None:
        """Move a generation's entries to a tally that has room for ``extra`` more."""
        head = self._head
        entries = self._tallies.get(generation, _NO_ENTRIES)
        entries = entries[entries["word"] > 0]
        size = int((len(entries) + extra) / _LOAD_AFTER_GROWTH) + 8
        tally = memory.zeros((size,), kernels.ENTRY)
        self._enter(tally, entries["id"], entries["word"])
        self._tallies[generation] = tally
        if generation == head.generation:
            head.tally = tally.ctypes.data
            head.tally_slots = size
            head.tally_room = int(_MAX_LOAD * size) - len(entries)
        else:
            head.old_tally = tally.ctypes.data
            head.old_slots = size

    def _enter(self, tally: ndarray, ids: ndarray, words: ndarray) -> int:
        """Put entries in a tally that has room for them, and return how many are new there."""
        ids = np.array(ids, np.int64)
        words = np.array(words, np.uint32)
        return kernels.enter(tally.ctypes.data, len(tally), self._head.tally_salt, ids, words)

    def erase(self, ids: ndarray) -> None:
        """Forget how often these ids have been seen. A sketch holds no ids, and stays."""
        ids = memory.plain(ids, np.int64)
        for tally in self._tallies.values():
            kernels.erase(tally.ctypes.data, len(tally), self._head.tally_salt, ids)

    def tallied(self, generation: int, since: Moment) -> Counts:
        """Return those of a generation's counts that have changed, in the order of their ids."""
        tally = self._tallies.get(generation, _NO_ENTRIES)
        if generation < since.generation:
            tally = _NO_ENTRIES
        lowest_word = (since.updates + 1) << _COUNT_BITS if generation == since.generation else 1
        entries = tally[tally["word"] >= lowest_word]
        entries = entries[entries["word"].astype(np.uint8) > 0]  # Not those that were erased.
        order = np.argsort(entries["id"])
        return Counts(entries["id"][order], entries["word"][order].astype(np.uint8))

    # Loading

    def add_sketch(self, counters: ndarray, sightings: int, updates: int) -> None:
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

    def add_tallied(self, age: int, ids: ndarray, counts: ndarray) -> None:
        """Take in saved counts of the current generation (age 0) or of the one before (age 1)."""
        if not self.exact or not len(ids):
            return
        head = self._head
        generation = head.generation - age
        if age or len(ids) > head.tally_room:
            self._grow(generation, len(ids))
        added = self._enter(self._tallies[generation], ids, counts)
        if not age:
            head.tally_room -= added
