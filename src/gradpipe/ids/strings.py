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

MISSING = -1  # A length.
MAX_BYTES = 2**30  # Of one string.
_SALT = secrets.randbits(63)


@dataclass(eq=False, slots=True)
class Strings:
    """Each string's address and its length in bytes, as int64 vectors of this object's own.

    ``owner`` keeps the bytes alive.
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
        starts, lengths = [part.starts for part in parts], [part.lengths for part in parts]
        return cls(np.concatenate(starts), np.concatenate(lengths), [part.owner for part in parts])

    @classmethod
    def from_offsets(cls, offsets: ndarray, address: int, owner: object) -> Strings:
        strings = cls.empty(len(offsets) - 1, owner)
        offsets = offsets.astype(np.int64)
        if not kernels.from_offsets(offsets, address, strings.starts, strings.lengths):
            raise ValueError("its strings' offsets fall, so it is damaged. Read it again.")
        return strings

    @classmethod
    def from_lengths(cls, data: ndarray, lengths: ndarray) -> Strings:
        """From uint8 ``data`` in which they follow one another."""
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        if offsets[-1] != len(data):
            raise ValueError("the strings' lengths do not add up")
        return cls.from_offsets(offsets, data.ctypes.data, data)

    @classmethod
    def from_bytes(cls, items: Sequence[bytes] | ndarray) -> Strings:
        lengths = np.fromiter(map(len, items), np.int64, len(items))
        return cls.from_lengths(np.frombuffer(b"".join(items), np.uint8), lengths)

    @classmethod
    def from_str(cls, items: Sequence[str]) -> Strings:
        """Raises a TypeError if there is anything else among them."""
        data = np.frombuffer("\0".join(items).encode(), np.uint8)
        strings = cls.empty(len(items), data)
        if items and not kernels.from_separated(data, strings.starts, strings.lengths):
            return cls.from_bytes(list(map(str.encode, items)))
        return strings

    def packed(self) -> ndarray:
        """All the bytes, as uint8."""
        data = np.empty(self.lengths.sum(), np.uint8)
        kernels.join(self.starts, self.lengths, data)
        return data

    def keys(self) -> ndarray:
        """An object array of bytes."""
        ends = np.cumsum(self.lengths).tolist()
        spans = map(slice, itertools.chain([0], ends), ends)
        return np.fromiter(map(self.packed().tobytes().__getitem__, spans), object, len(ends))

    def hashes(self) -> ndarray:
        hashes = np.empty(len(self), np.int64)
        kernels.lasting_hashes(self.starts, self.lengths, hashes)
        return hashes

    def equal(self, text: bytes) -> ndarray:
        equal = np.empty(len(self), bool)
        kernels.compare(self.starts, self.lengths, np.frombuffer(text, np.uint8), equal)
        return equal

    def unify(self, numbers: ndarray) -> None:
        """In place, give the same one of their ``numbers`` to strings that are equal."""
        slots = np.full(2 << min(len(numbers), len(self)).bit_length(), -1, np.int64)
        kernels.unify(self.starts, self.lengths, numbers, _SALT, slots)

    def addresses(self) -> tuple[int, int]:
        return address_of(self.starts), address_of(self.lengths)
