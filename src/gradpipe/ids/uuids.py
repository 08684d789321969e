"""The forms of a UUID. A table keeps its canonical text: in lower case, with hyphens."""

from __future__ import annotations

import string

import numpy as np
from numpy import ndarray

from .strings import Strings

BYTES = 16
NOT_A_UUID = (
    "is no UUID, which is 16 bytes, or 32 hexadecimal digits with or without hyphens. To keep ids "
    "as they are written, declare kind='string'."
)
_DIGITS = 2 * BYTES
_CHARACTERS = 36
_HYPHEN = ord("-")
_PLACES_OF_HYPHENS = [8, 13, 18, 23]
_PLACES_OF_DIGITS = np.delete(np.arange(_CHARACTERS), _PLACES_OF_HYPHENS)
_CHARACTER_OF_DIGIT = np.frombuffer(b"0123456789abcdef", np.uint8)
_NO_DIGIT = 255
_DIGIT_OF_CHARACTER = np.array(
    [int(chr(code), 16) if chr(code) in string.hexdigits else _NO_DIGIT for code in range(256)],
    np.uint8,
)


def bytes_of(strings: Strings) -> ndarray:
    """Read UUIDs in any form as ``[count, 16]`` bytes. An empty or missing string gives zeros."""
    lengths = strings.lengths
    uuids = np.zeros((len(strings), BYTES), np.uint8)
    is_wrong = (lengths > 0) & ~np.isin(lengths, (BYTES, _DIGITS, _CHARACTERS))
    uuids[lengths == BYTES] = _of_length(strings, BYTES)
    for length in (_DIGITS, _CHARACTERS):
        chosen = lengths == length
        text = _of_length(strings, length)
        if length == _CHARACTERS:
            is_wrong[chosen] = (text[:, _PLACES_OF_HYPHENS] != _HYPHEN).any(axis=1)
            text = text[:, _PLACES_OF_DIGITS]
        digits = _DIGIT_OF_CHARACTER[text]
        is_wrong[chosen] |= (digits == _NO_DIGIT).any(axis=1)
        uuids[chosen] = digits[:, 0::2] << 4 | digits[:, 1::2]
    if is_wrong.any():
        raise ValueError(f"the text {strings.shown(int(is_wrong.argmax()))} {NOT_A_UUID}")
    return uuids


def _of_length(strings: Strings, length: int) -> ndarray:
    return strings[strings.lengths == length].packed().reshape(-1, length)


def text_of(uuids: ndarray) -> ndarray:
    """Spell ``[count, 16]`` bytes as ``[count, 36]`` characters."""
    text = np.full((len(uuids), _CHARACTERS), _HYPHEN, np.uint8)
    text[:, _PLACES_OF_DIGITS[0::2]] = _CHARACTER_OF_DIGIT[uuids >> 4]
    text[:, _PLACES_OF_DIGITS[1::2]] = _CHARACTER_OF_DIGIT[uuids & 15]
    return text
