"""Strings as kernels see them, wherever their bytes lie."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from gradpipe.kernels import text as kernels

MISSING = -1  # The length of a string that is missing, which kernels pass over.
MAX_BYTES = 2**30  # Of one string.
_SALT = secrets.randbits(63)


@dataclass(eq=False, slots=True)
class Strings:
    """Each string's address and its length in bytes, as two int64 vectors.

    The vectors may be changed in place. ``owner`` keeps the bytes alive.
    """

    starts: ndarray
    lengths: ndarray
    owner: object

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: ndarray | slice) -> Strings:
        return Strings(self.starts[index], self.lengths[index], self.owner)

    @classmethod
    def empty(cls, count: int, owner: object) -> Strings:
        return cls(np.empty(count, np.int64), np.empty(count, np.int64), owner)

    @classmethod
    def joined(cls, parts: Sequence[Strings]) -> Strings:
        starts = np.concatenate([part.starts for part in parts])
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(starts, lengths, [part.owner for part in parts])

    @classmethod
    def from_offsets(cls, offsets: ndarray, address: int, owner: object) -> Strings:
        """Find adjacent strings, from where each starts after ``address`` and the last one ends."""
        strings = cls.empty(len(offsets) - 1, owner)
        offsets = offsets.astype(np.int64)
        if not kernels.from_offsets(offsets, address, strings.starts, strings.lengths):
            raise ValueError("its strings' offsets fall, so it is damaged. Read it again.")
        return strings

    @classmethod
    def from_lengths(cls, data: ndarray, lengths: ndarray) -> Strings:
        """Find the strings of these lengths that follow one another in uint8 ``data``."""
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        if offsets[-1] != len(data):
            raise ValueError("the strings' lengths do not add up")
        return cls.from_offsets(offsets, data.ctypes.data, data)

    @classmethod
    def from_rows(cls, matrix: ndarray) -> Strings:
        """Take each row of a uint8 matrix for a string."""
        return cls.from_lengths(matrix.reshape(-1), np.full(len(matrix), matrix.shape[1]))

    @classmethod
    def from_bytes(cls, items: Sequence[bytes] | ndarray) -> Strings:
        lengths = np.fromiter(map(len, items), np.int64, len(items))
        return cls.from_lengths(np.frombuffer(b"".join(items), np.uint8), lengths)

    @classmethod
    def from_str(cls, items: Sequence[str]) -> Strings:
        """Encode all of the text at once. Raises a TypeError if any item is not text."""
        data = np.frombuffer("\0".join(items).encode(), np.uint8)
        strings = cls.empty(len(items), data)
        if items and not kernels.from_separated(data, strings.starts, strings.lengths):
            return cls.from_bytes([item.encode() for item in items])  # Some hold the separator.
        return strings

    def packed(self) -> ndarray:
        """Copy all the bytes into one uint8 vector."""
        data = np.empty(self.lengths.sum(), np.uint8)
        kernels.join(self.starts, self.lengths, data)
        return data

    def keys(self) -> ndarray:
        """Copy the strings into an object array of ``bytes``."""
        data = self.packed().tobytes()
        bounds = [0, *np.cumsum(self.lengths).tolist()]
        keys = [data[start:end] for start, end in itertools.pairwise(bounds)]
        return np.fromiter(keys, object, len(keys))

    def shown(self, number: int) -> str:
        """Quote the start of one string, for a message."""
        (key,) = self[number : number + 1].keys()
        return repr(key[:80].decode(errors="replace"))

    def hashes(self) -> ndarray:
        """Give each string's `gradpipe.ids.keys.string_hash`."""
        hashes = np.empty(len(self), np.int64)
        kernels.lasting_hashes(self.starts, self.lengths, hashes)
        return hashes

    def equal(self, text: bytes) -> ndarray:
        """Say which of the strings equal ``text``."""
        equal = np.empty(len(self), bool)
        kernels.compare(self.starts, self.lengths, np.frombuffer(text, np.uint8), equal)
        return equal

    def unify(self, numbers: ndarray) -> None:
        """Give strings that are equal the same one of their ``numbers``, in place."""
        most_distinct = min(len(numbers), len(self))
        slots = np.full(2 << most_distinct.bit_length(), -1, np.int64)  # A hash table, half full.
        kernels.unify(self.starts, self.lengths, numbers, _SALT, slots)


class FieldStrings(Mapping[int, Strings]):
    """The strings of a batch's fields, by the numbers of those fields that have any.

    Attributes:
        spans: ``[fields, 2]``: where each field's strings start and stop among ``all``.
    """

    __slots__ = "_fields", "all", "spans"

    def __init__(self, all_strings: Strings, spans: ndarray, fields: Sequence[int]) -> None:
        self.all = all_strings
        self.spans = spans
        self._fields = fields

    @classmethod
    def adjacent(cls, all_strings: Strings, counts: ndarray) -> FieldStrings:
        """Give each field so many of the strings."""
        stops = counts.cumsum()
        spans = np.stack([stops - counts, stops], axis=1)
        return cls(all_strings, spans, np.flatnonzero(counts).tolist())

    @classmethod
    def of(cls, by_field: Mapping[int, Strings], fields: int) -> FieldStrings:
        """Join the strings of some of so many fields, which come in their order."""
        if not by_field:
            return NO_STRINGS
        parts = list(by_field.values())
        counts = np.zeros(fields, np.int64)
        counts[list(by_field)] = [len(part) for part in parts]
        return cls.adjacent(Strings.joined(parts), counts)

    def __getitem__(self, field: int) -> Strings:
        if field not in self._fields:
            raise KeyError(field)
        start, stop = self.spans[field].tolist()
        return self.all[start:stop]

    def __contains__(self, field: object) -> bool:
        return field in self._fields

    def __iter__(self) -> Iterator[int]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def select(self, fields: Sequence[int]) -> FieldStrings:
        """Keep these fields, which are then known by their places in that list."""
        places = [place for place, field in enumerate(fields) if field in self._fields]
        return FieldStrings(self.all, self.spans[list(fields)], places) if places else NO_STRINGS


NO_STRINGS = FieldStrings(Strings.empty(0, None), np.empty((0, 2), np.int64), ())
