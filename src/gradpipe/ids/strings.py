"""Strings as kernels see them, wherever their bytes lie."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from gradpipe.kernels import text as kernels
from gradpipe.kernels.runtime.machine import address_of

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

    def addresses(self) -> tuple[int, int]:
        """Give the addresses of ``starts`` and ``lengths``, for a kernel."""
        return address_of(self.starts), address_of(self.lengths)
