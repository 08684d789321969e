"""Hashing, comparing and moving strings, each of which is an address and a length in bytes."""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.jit import inline, kernel
from gradpipe.kernels.runtime.machine import (
    address,
    int32s,
    int64s,
    load8,
    load32,
    load64,
    stack_words,
    uint8s,
)

from .index import mix

Word = np.uint64
_BLOCK = 128
_IV = np.array(  # BLAKE2b's constants, from RFC 7693.
    [
        *(0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B, 0xA54FF53A5F1D36F1),
        *(0x510E527FADE682D1, 0x9B05688C2B3E6C1F, 0x1F83D9ABFB41BD6B, 0x5BE0CD19137E2179),
    ],
    Word,
).view(np.int64)
_ORDERS = """
    0123456789abcdef ea489fd61c02b753 b8c052fdae367194 7931dcbe265a40f8 905724afe1bc683d
    2c6a0b834d75fe19 c51fed4a0763928b db7ec13950f4862a 6fe9b308c2d714a5 a2847615fb9e3cd0
"""
_SIGMA = np.array([[int(digit, 16) for digit in order] for order in _ORDERS.split()], np.uint8)
_EIGHT_BYTE_DIGEST = 0x01010008
_scratch = stack_words(16 + 16 + 8)


@inline
def _rotated(value: int, bits: int) -> np.int64:
    return np.int64((Word(value) >> Word(bits)) | (Word(value) << Word(64 - bits)))


@inline
def _stir(v: ndarray, a: int, b: int, c: int, d: int, x: int, y: int) -> None:
    v[a] = np.int64(Word(v[a]) + Word(v[b]) + Word(x))
    v[d] = _rotated(v[d] ^ v[a], 32)
    v[c] = np.int64(Word(v[c]) + Word(v[d]))
    v[b] = _rotated(v[b] ^ v[c], 24)
    v[a] = np.int64(Word(v[a]) + Word(v[b]) + Word(y))
    v[d] = _rotated(v[d] ^ v[a], 16)
    v[c] = np.int64(Word(v[c]) + Word(v[d]))
    v[b] = _rotated(v[b] ^ v[c], 63)


@inline
def lasting_hash(start: int, length: int) -> int:
    """`gradpipe.ids.keys.string_hash`: BLAKE2b with a digest of eight bytes."""
    at = _scratch()
    m = int64s(at, 16)
    v = int64s(at + 128, 16)
    h = int64s(at + 256, 8)
    for j in range(8):
        h[j] = _IV[j]
    h[0] ^= _EIGHT_BYTE_DIGEST
    for done in range(0, max(length, 1), _BLOCK):
        size = min(length - done, _BLOCK)
        for j in range(16):
            m[j] = 0
        move(start + done, at, size)
        for j in range(8):
            v[j] = h[j]
            v[j + 8] = _IV[j]
        v[12] ^= done + size
        v[14] ^= -1 if done + size == length else 0
        for turn in range(12):
            s = _SIGMA[turn % 10]
            _stir(v, 0, 4, 8, 12, m[s[0]], m[s[1]])
            _stir(v, 1, 5, 9, 13, m[s[2]], m[s[3]])
            _stir(v, 2, 6, 10, 14, m[s[4]], m[s[5]])
            _stir(v, 3, 7, 11, 15, m[s[6]], m[s[7]])
            _stir(v, 0, 5, 10, 15, m[s[8]], m[s[9]])
            _stir(v, 1, 6, 11, 12, m[s[10]], m[s[11]])
            _stir(v, 2, 7, 8, 13, m[s[12]], m[s[13]])
            _stir(v, 3, 4, 9, 14, m[s[14]], m[s[15]])
        for j in range(8):
            h[j] ^= v[j] ^ v[j + 8]
    return h[0]


@inline
def _tail(start: int, length: int) -> int:
    """Return a string's last eight bytes as a word, or all if it has fewer. It reads no others."""
    if length >= 8:
        return load64(start + length - 8)
    if length >= 4:
        return load32(start) | load32(start + length - 4) << 32
    if length == 0:
        return 0
    return load8(start) | load8(start + length // 2) << 8 | load8(start + length - 1) << 16


@inline
def quick_hash(start: int, length: int, salt: int) -> int:
    """Hash a string in order to find it within one process. The result is never saved."""
    hashed = salt + length * 0x1E3779B97F4A7C15
    for at in range(start, start + length - 8, 8):
        hashed = mix(hashed ^ load64(at))
    return mix(hashed ^ _tail(start, length))


@inline
def same_text(one: int, other: int, length: int) -> bool:
    difference = _tail(one, length) ^ _tail(other, length)
    for at in range(0, length - 8, 8):
        difference |= load64(one + at) ^ load64(other + at)
    return difference == 0


@inline
def move(source: int, target: int, length: int) -> None:
    """Copy bytes. The two stretches may overlap if the target is the lower."""
    old = uint8s(source, length)
    new = uint8s(target, length)
    for j in range(Word(length)):
        new[j] = old[j]


@kernel
def lasting_hashes(starts: ndarray, lengths: ndarray, hashes: ndarray) -> None:
    for i in range(len(hashes)):
        hashes[i] = lasting_hash(starts[i], lengths[i])


@kernel
def from_offsets(offsets: ndarray, data: int, starts: ndarray, lengths: ndarray) -> bool:
    """Locate strings that follow one another. Return False if an offset is negative or falls."""
    signs = offsets[0]
    for i in range(len(starts)):
        starts[i] = data + offsets[i]
        lengths[i] = offsets[i + 1] - offsets[i]
        signs |= lengths[i] | offsets[i + 1]
    return signs >= 0


@kernel
def from_arrow(columns: ndarray, starts: ndarray, lengths: ndarray) -> int:
    """Locate the strings of Arrow columns of one length. A null one gets the length -1.

    Each row of ``columns`` has the addresses of the validity bits or 0, of the offsets and of the
    text; the first element's place; and an offset's bytes. Returns the number of nulls, or -1 if
    an offset is negative or falls.
    """
    count = len(starts) // len(columns)
    signs = 0
    nulls = 0
    for number in range(len(columns)):
        bits = columns[number, 0]
        data = columns[number, 2]
        first = columns[number, 3]
        is_narrow = columns[number, 4] == 4
        narrow = int32s(columns[number, 1], first + count + 1)
        wide = int64s(columns[number, 1], first + count + 1)
        for i in range(first, first + count):
            start = narrow[i] if is_narrow else wide[i]
            stop = narrow[i + 1] if is_narrow else wide[i + 1]
            signs |= start | stop | (stop - start)
            is_null = bits != 0 and not load8(bits + (i >> 3)) >> (i & 7) & 1
            nulls += is_null
            starts[number * count + i - first] = data + start
            lengths[number * count + i - first] = -1 if is_null else stop - start
    return nulls if signs >= 0 else -1


@kernel
def from_separated(data: ndarray, starts: ndarray, lengths: ndarray) -> bool:
    """Locate strings with a NUL between them. Return whether they are as many as ``starts``."""
    count = Word(0)
    last = Word(len(starts) - 1)
    for j in range(Word(len(data))):
        lengths[min(count, last)] = j
        count += Word(data[j] == 0)
    lengths[last] = len(data)
    start = 0
    for i in range(len(starts)):
        stop = lengths[i]
        starts[i] = address(data) + start
        lengths[i] = stop - start
        start = stop + 1
    return bool(count == last)


@kernel
def join(starts: ndarray, lengths: ndarray, data: ndarray) -> None:
    target = address(data)
    for i in range(len(starts)):
        move(starts[i], target, lengths[i])
        target += lengths[i]


@kernel
def compare(starts: ndarray, lengths: ndarray, text: ndarray, equal: ndarray) -> None:
    for i in range(len(starts)):
        equal[i] = lengths[i] == len(text) and same_text(starts[i], address(text), len(text))


@kernel
def unify(starts: ndarray, lengths: ndarray, numbers: ndarray, salt: int, slots: ndarray) -> None:
    """Give equal strings one number. ``slots`` are all -1, a power of two, and more than they."""
    for i, number in enumerate(numbers):
        start = starts[number]
        length = lengths[number]
        at = quick_hash(start, length, salt) & (len(slots) - 1)
        while slots[at] >= 0:
            if lengths[slots[at]] == length and same_text(starts[slots[at]], start, length):
                break
            at = (at + 1) & (len(slots) - 1)
        numbers[i] = slots[at] = number if slots[at] < 0 else slots[at]
