"""Turning integers into decimal text and back, and splitting text. Strings are as in `text`."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.jit import inline, kernel
from gradpipe.kernels.runtime.machine import address, load8, store64

ROOM = 24  # Three words hold the 20 characters of any int64 or uint64.
_ZERO = ord("0")
_MINUS = ord("-")
_SPACE = ord(" ")
_OPENING = ord("[")
_CLOSING = ord("]")
_TEN = np.uint64(10)
_EIGHT_DIGITS = np.uint64(10**8)
_POWERS_OF_TEN = np.array([10**n for n in range(1, 20)], np.uint64)
_ONE = np.uint64(1)
_LARGEST_INT64 = np.uint64(2**63 - 1)
_LARGEST_UINT64 = np.uint64(2**64 - 1)


@inline
def _eight_digits(number: int) -> np.int64:
    """Spell a number below 10**8 in the bytes of a word. Each step halves all parts at once."""
    high = np.uint64(number) // np.uint64(10_000)
    fours = high | (np.uint64(number) - high * np.uint64(10_000)) << np.uint64(32)
    high = (fours * np.uint64(10_486) >> np.uint64(20)) & np.uint64(0x0000007F0000007F)
    twos = high | (fours - high * np.uint64(100)) << np.uint64(16)
    high = (twos * np.uint64(103) >> np.uint64(10)) & np.uint64(0x000F000F000F000F)
    ones = high | (twos - high * _TEN) << np.uint64(8)
    return np.int64(ones | np.uint64(0x3030303030303030))


@kernel
def spell(ids: ndarray, signed: bool, text: ndarray, starts: ndarray, lengths: ndarray) -> None:
    """Write each id in decimal. ``text`` has `ROOM` bytes for each."""
    for i, key in enumerate(ids):
        is_negative = signed and key < 0
        rest = np.uint64(-key) if is_negative else np.uint64(key)
        length = 1
        for power in _POWERS_OF_TEN:
            length += rest >= power
        end = ROOM * (i + 1)
        for at in range(end - 8, end - 8 - length, -8):
            store64(address(text) + at, _eight_digits(rest % _EIGHT_DIGITS))
            rest //= _EIGHT_DIGITS
        text[end - length - 1] = _MINUS
        lengths[i] = length + is_negative
        starts[i] = address(text) + end - lengths[i]


@kernel
def parse(starts: ndarray, lengths: ndarray, signed: bool, ids: ndarray) -> int:
    """Undo `spell`. Returns the number of the first string that it could not have written, or -1.

    An empty or missing string gives 0.
    """
    for i in range(len(ids)):
        ids[i] = 0
        if lengths[i] <= 0:
            continue
        is_negative = signed and load8(starts[i]) == _MINUS
        first = starts[i] + is_negative
        end = starts[i] + lengths[i]
        if first == end or (load8(first) == _ZERO and lengths[i] > 1):
            return i
        limit = _LARGEST_INT64 + np.uint64(is_negative) if signed else _LARGEST_UINT64
        value = np.uint64(0)
        for at in range(first, end):
            digit = np.uint64(load8(at) - _ZERO)
            if digit >= _TEN or value > (limit - digit) // _TEN:
                return i
            value = value * _TEN + digit
        ids[i] = np.int64(~value + _ONE) if is_negative else np.int64(value)
    return -1


@inline
def _is_at(start: int, end: int, separator: ndarray) -> bool:
    if end - start < len(separator):
        return False
    j = 0
    while j < len(separator) and load8(start + j) == separator[j]:
        j += 1
    return j == len(separator)


@kernel
def split(
    starts: ndarray, lengths: ndarray, separator: ndarray, pieces: ndarray, offsets: ndarray
) -> int:
    """Find the pieces between separators, without the spaces around them or the empty ones.

    ``pieces`` gets their starts and lengths in its two rows, and ``offsets`` each string's first.
    Returns the number of the first string that is in square brackets, or -1.
    """
    count = 0
    offsets[0] = 0
    for i in range(len(starts)):
        at = starts[i]
        end = at + lengths[i]
        if end - at > 1 and load8(at) == _OPENING and load8(end - 1) == _CLOSING:
            return i
        while at < end:
            first = at
            while at < end and not _is_at(at, end, separator):
                at += 1
            last = at
            while first < last and load8(first) == _SPACE:
                first += 1
            while first < last and load8(last - 1) == _SPACE:
                last -= 1
            if first < last:
                pieces[0, count] = first
                pieces[1, count] = last - first
                count += 1
            at += len(separator)
        offsets[i + 1] = count
    return -1
