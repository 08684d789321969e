"""One table's kind of id, and the strings behind its handles.

Kernels and gradients use int64 *handles*. An integer is its own handle; a string's is its hash,
moved on to the next free value if another string has that one.
"""

from __future__ import annotations

import functools

import numpy as np
from numpy import ndarray

from gradpipe.kernels.head import Head
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS

from . import arena as arenas
from .arena import FORGOTTEN, Arena, Use
from .keys import KINDS, NO_IDS, NO_POSITIONS, check_kind, join_strings, objects, split_strings
from .reading import parse
from .strings import Strings


class IdSpace:
    """The store's lock guards it. ``head`` is the table's, if its rows are in this process."""

    def __init__(self, head: Head | None = None) -> None:
        self.kind: str | None = None
        self.expects_strings = False  # A graph will bring some, though none may have come yet.
        self._head = head

    @functools.cached_property
    def arena(self) -> Arena:
        return Arena(self._head)

    def accept(self, ids: object, *, fix_kind: bool = False) -> tuple[ndarray, tuple[int, ...]]:
        """Keys and shape. With ``fix_kind``, the first ids fix the kind."""
        keys, kind, shape = parse(ids)
        check_kind(keys, kind, self.kind)
        if fix_kind and self.kind is None:
            self.kind = kind
        return keys, shape

    def handles(self, keys: ndarray, *, remember: bool = False) -> ndarray:
        """Handles. With ``remember``, new strings keep theirs until an update has passed."""
        if keys.dtype != object:
            return keys
        uses = [Use(self.arena, Strings.from_bytes(keys), 0, len(keys))]
        handles = np.arange(len(keys))
        hashed = arenas.resolve(uses, handles, DEFAULT_THREADS)
        if remember:
            numbers = np.arange(len(keys))
            arenas.remember(uses, numbers, NO_POSITIONS, handles, DEFAULT_THREADS, hashed=hashed)
        return handles

    def keys(self, handles: ndarray) -> ndarray:
        return self.arena.locate(handles).keys() if self.kind == "string" else handles

    def public(self, keys: ndarray) -> ndarray:
        """Keys as users see them. Bytes that are not UTF-8 stay bytes."""
        if self.kind == "string":
            return objects(map(_decoded, keys), len(keys))
        return keys.view(np.uint64) if self.kind == "uint64" else keys

    def release(self, handles: ndarray) -> None:
        """These ids lost their rows. A held gradient may still refer to them."""
        if self.kind == "string":
            self.arena.locate(handles, 0)

    def forget(self, handles: ndarray) -> None:
        if self.kind == "string":
            self.arena.locate(handles, FORGOTTEN)

    def waiting(self) -> list[bytes]:
        """The strings without rows that a gradient held for the next update may refer to."""
        return sorted(self.keys(self.arena.waiting() if self.kind == "string" else NO_IDS))

    def tick(self) -> None:
        """An update has passed. Strings that have had no row or gradient for two may go."""
        if self.kind == "string":
            self.arena.tick()

    def forget_unused(self) -> None:
        if self.kind == "string":
            self.arena.forget_unused()

    def adopt(self, other: IdSpace) -> None:
        vars(self).pop("arena", None)
        vars(self).update(vars(other), expects_strings=self.expects_strings)

    @property
    def bytes(self) -> int:
        return self.arena.bytes if self.kind == "string" else 0

    def pack(self, keys: ndarray) -> ndarray:
        """Keys as an int64 message that means the same in another process.

        It has their kind, their count and the text's size; the ids or the strings' lengths; and
        the text, padded to 8 bytes.
        """
        if keys.dtype != object:
            return np.concatenate([[KINDS.index(self.kind or "int64"), len(keys), 0], keys])
        data, lengths = join_strings(keys)
        text = np.pad(data, (0, -len(data) % 8)).view(np.int64)
        return np.concatenate([[KINDS.index("string"), len(keys), len(data)], lengths, text])

    def unpack(self, messages: ndarray) -> tuple[ndarray, ndarray]:
        """The keys in the first message, and all that follows it."""
        code, count, size = messages[:3].tolist()
        keys, end = messages[3 : 3 + count], 3 + count - -size // 8
        if count:
            if KINDS[code] == "string":
                keys = split_strings(messages[3 + count : end].view(np.uint8)[:size], keys)
            check_kind(keys, KINDS[code], self.kind)
            self.kind = self.kind or KINDS[code]
        return keys, messages[end:]


def _decoded(text: bytes) -> str | bytes:
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text
