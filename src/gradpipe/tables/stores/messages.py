"""The ids of many tables in one message, which means the same in another process.

A message is int64: each field's count, each field's kind, and the text's size; the ids, or the
strings' lengths; and the text, padded to 8 bytes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.ids.batch import Batch
from gradpipe.ids.keys import KINDS, TEXT_KINDS
from gradpipe.ids.space import IdSpace
from gradpipe.ids.strings import FieldStrings, Strings

_IS_TEXT = np.array([kind in TEXT_KINDS for kind in KINDS])


class OutgoingIds:
    """A batch's ids, from which messages are made.

    Attributes:
        fields: Each id's field.
    """

    def __init__(self, spaces: Sequence[IdSpace], batch: Batch) -> None:
        self.fields = np.repeat(np.arange(batch.fields), np.diff(batch.bounds()))
        self._kinds = []
        for number, space in enumerate(spaces):
            kind = space.kind or ("string" if number in batch.strings else "int64")
            self._kinds.append(KINDS.index(kind))
        self._words = batch.ids
        self._strings: Strings | None = None  # One for each id. That of an integer is empty.
        self._is_text = _IS_TEXT[self._kinds][self.fields]
        if batch.strings:
            numbers = (batch.strings.spans[self.fields, 0] + batch.ids) * self._is_text
            self._strings = batch.strings.all[numbers]
            self._strings.lengths *= self._is_text
            self._words = np.where(self._is_text, self._strings.lengths, batch.ids)

    def hashes(self) -> ndarray:
        """Give each id an int64 that depends on nothing but the id."""
        if self._strings is None:
            return self._words
        hashes = self._words.copy()
        hashes[self._is_text] = self._strings[self._is_text].hashes()
        return hashes

    def message(self, chosen: ndarray | slice = slice(None)) -> ndarray:
        """Pack some of the ids, which must be in their order."""
        counts = np.bincount(self.fields[chosen], minlength=len(self._kinds))
        text = np.empty(0, np.uint8) if self._strings is None else self._strings[chosen].packed()
        padded = np.zeros(math.ceil(len(text) / 8), np.int64)
        padded.view(np.uint8)[: len(text)] = text
        return np.concatenate([counts, self._kinds, [len(text)], self._words[chosen], padded])


class Unpacked(NamedTuple):
    """A message's ids, as a batch in which each field is one bag, and the bytes that follow."""

    batch: Batch
    rest: ndarray


def unpack(spaces: Sequence[IdSpace], data: ndarray, training: bool) -> Unpacked:
    """Read the message at the start of some bytes. Its ids fix their tables' kinds."""
    fields = len(spaces)
    words = data[: len(data) // 8 * 8].view(np.int64)
    counts = words[:fields]
    kinds = words[fields : 2 * fields]
    text_bytes = int(words[2 * fields])
    first_id = 2 * fields + 1
    end_of_ids = first_id + int(counts.sum())
    batch = Batch.of_counts(counts, words[first_id:end_of_ids].copy(), training)
    has_text = _IS_TEXT[kinds]
    if (has_text * counts).any():
        _number_strings(batch, has_text, data[8 * end_of_ids :][:text_bytes])
    for number, (count, kind) in enumerate(zip(counts.tolist(), kinds.tolist(), strict=True)):
        space = spaces[number]
        if count and space.kind != KINDS[kind]:
            space.kind = space.kind_with(batch.ids[batch.span(number)], KINDS[kind])
    batch.note_negative_ids(spaces)
    return Unpacked(batch, data[8 * (end_of_ids + math.ceil(text_bytes / 8)) :])


def _number_strings(batch: Batch, has_text: ndarray, text: ndarray) -> None:
    """Replace the lengths among a batch's ids by the numbers of the strings that they are of."""
    counts = np.diff(batch.offsets)
    is_text = np.repeat(has_text, counts)
    strings = Strings.from_lengths(text, batch.ids[is_text])
    batch.strings = FieldStrings.adjacent(strings, counts * has_text)
    numbers = np.arange(len(batch.ids)) - np.repeat(batch.offsets[:-1], counts)
    batch.ids[is_text] = numbers[is_text]
