"""One table's kind of id, and the strings behind its handles.

Kernels and gradients use int64 *handles*. An integer is its own handle; a string's is its hash,
moved on to the next free value if another string has that one.
"""

from __future__ import annotations

import functools
import math
import uuid

import numpy as np
from numpy import ndarray

from gradpipe.kernels.runtime.threads import DEFAULT_THREADS

from . import arena as arenas
from .arena import FORGOTTEN, Arena, RowIndex, StringBatch
from .keys import KINDS, NO_IDS, TEXT_KINDS, join_strings, objects, split_strings
from .table_kind import TableKind


class IdSpace(TableKind):
    """One table's ids, which its lock guards. It has an ``index`` if its rows are in this process.

    Attributes:
        expects_strings: Whether a graph will bring strings, though none may have come yet.
    """

    def __init__(
        self,
        index: RowIndex | None = None,
        declared_kind: str | None = None,
        *,
        is_whole: bool = False,
    ) -> None:
        super().__init__(declared_kind, is_whole=is_whole)
        self.expects_strings = False
        self._index = index

    @functools.cached_property
    def arena(self) -> Arena:
        return Arena(self._index)

    def accept(self, ids: object, *, fix_kind: bool = False) -> tuple[ndarray, tuple[int, ...]]:
        """Return the keys and the shape of a user's ids. With ``fix_kind``, they fix the kind."""
        keys, kind, shape = self.parse(ids)
        new_kind = self.kind_with(keys, kind)
        if fix_kind:
            self.kind = new_kind
        return keys, shape

    def handles(self, keys: ndarray, *, remember: bool = False) -> ndarray:
        """Return the keys' handles. With ``remember``, new strings keep theirs for an update."""
        if keys.dtype != object:
            return keys
        batch = StringBatch.of_keys(self.arena, keys)
        resolved = arenas.resolve(batch, DEFAULT_THREADS)
        if remember:
            arenas.remember(batch, resolved, DEFAULT_THREADS)
        return resolved.handles

    def keys(self, handles: ndarray) -> ndarray:
        return self.arena.locate(handles).keys() if self.has_strings else handles

    def lengths(self, handles: ndarray) -> ndarray:
        """Return the bytes in each of these strings."""
        return self.arena.locate(handles).lengths

    def public(self, keys: ndarray) -> ndarray:
        """Return keys as users see them. Bytes that are not UTF-8 stay bytes."""
        if self.kind == "uuid":
            return objects((uuid.UUID(key.decode()) for key in keys), len(keys))
        if self.has_strings:
            return objects(map(_decoded, keys), len(keys))
        return keys.view(np.uint64) if self.kind == "uint64" else keys

    def sorted_ids(self, keys: ndarray) -> ndarray:
        """Return keys as `public` does, in rising order. Strings are ordered by their bytes."""
        return self.public(np.sort(keys)) if keys.dtype == object else np.sort(self.public(keys))

    def release(self, handles: ndarray) -> None:
        """Note that these ids have lost their rows. A held gradient may still refer to them."""
        if self.has_strings:
            self.arena.locate(handles, 0)

    def erase(self, handles: ndarray) -> None:
        """Keep released strings out of `waiting`, unless a gradient for the next update is held."""
        if self.has_strings and not self.arena.has_gradient:
            self.arena.locate(handles, 1)

    def forget(self, handles: ndarray) -> None:
        """Note that these ids have lost their rows, and that no gradient refers to them."""
        if self.has_strings:
            self.arena.locate(handles, FORGOTTEN)

    def waiting(self) -> list[bytes]:
        """List the strings without rows that a gradient held for the next update may refer to."""
        return sorted(self.keys(self.arena.waiting() if self.has_strings else NO_IDS))

    def tick(self) -> None:
        """Note that an update has passed. Strings without a row or gradient for two may go."""
        if self.has_strings:
            self.arena.tick()

    def forget_unused(self) -> None:
        if self.has_strings:
            self.arena.forget_unused()

    def adopt(self, other: IdSpace) -> None:
        """Take over the other's kind and strings, when the table takes over its rows."""
        vars(self).pop("arena", None)  # The other's is made only when it is first needed.
        vars(self).update(vars(other), expects_strings=self.expects_strings)

    @property
    def bytes(self) -> int:
        return self.arena.bytes if self.has_strings else 0

    def pack(self, keys: ndarray) -> ndarray:
        """Put keys in an int64 message that means the same in another process.

        It has their kind, their count and the text's size; the ids or the strings' lengths; and
        the text, padded to 8 bytes.
        """
        if keys.dtype != object:
            return np.concatenate([[KINDS.index(self.kind or "int64"), len(keys), 0], keys])
        kind_number = KINDS.index(self.kind or "string")
        data, lengths = join_strings(keys)
        text = np.pad(data, (0, -len(data) % 8)).view(np.int64)
        return np.concatenate([[kind_number, len(keys), len(data)], lengths, text])

    def unpack(self, messages: ndarray) -> tuple[ndarray, ndarray]:
        """Return the keys in the first message, and all that follows it."""
        kind_number, count, text_bytes = messages[:3].tolist()
        kind = KINDS[kind_number]
        text_start = 3 + count
        end = text_start + math.ceil(text_bytes / 8)
        keys = messages[3:text_start]
        if count:
            if kind in TEXT_KINDS:
                keys = split_strings(messages[text_start:end].view(np.uint8)[:text_bytes], keys)
            self.kind = self.kind_with(keys, kind)
            if self.kind == "int64":
                self.note(keys)
        return keys, messages[end:]


def _decoded(text: bytes) -> str | bytes:
    try:
        return text.decode()
    except UnicodeDecodeError:
        return text
