"""Turning integers into decimal text and back, and splitting text. Strings are as in `text`."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.jit import inline, kernel
from gradpipe.kernels.runtime.machine import address, load8

MOST_CHARACTERS = 20  # Of any int64 or uint64.
_ZERO = ord("0")
_MINUS = ord("-")
_SPACE = ord(" ")
_OPENING = ord("[")
_CLOSING = ord("]")
_TEN = np.uint64(10)
_ONE = np.uint64(1)
_LARGEST_INT64 = np.uint64(2**63 - 1)
_LARGEST_UINT64 = np.uint64(2**64 - 1)


@kernel
def spell(ids: ndarray, signed: bool, text: ndarray, starts: ndarray, lengths: ndarray) -> None:
    """Write each id in decimal. ``text`` has `MOST_CHARACTERS` bytes for each."""
    for i, key in enumerate(ids):
        is_negative = signed and key < 0
        rest = np.uint64(-key) if is_negative else np.uint64(key)
        end = MOST_CHARACTERS * (i + 1)
        at = end
        while rest or at == end:
            at -= 1
            text[at] = _ZERO + np.int64(rest % _TEN)
            rest //= _TEN
        if is_negative:
            at -= 1
            text[at] = _MINUS
        starts[i] = address(text) + at
        lengths[i] = end - at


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
