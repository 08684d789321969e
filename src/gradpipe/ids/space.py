"""One table's kind of id, and the strings behind its handles.

Kernels and gradients use int64 *handles*. An integer is its own handle; a string's is its hash,
moved on to the next free value if another string has that one.
"""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from . import keys as key_module
from .keys import KINDS, check_kind, join_strings, objects, parse, split_strings

_IDLE_STRINGS = 2**14


class IdSpace:
    """The store's lock guards it."""

    def __init__(self) -> None:
        self.kind: str | None = None
        self.expects_strings = False  # A graph will bring some, though none may have come yet.
        self._handles: dict[bytes, int] = {}
        self._strings: dict[int, bytes] = {}
        # Strings that have a gradient but no row: since the last update, and in the one before.
        self._waiting: tuple[set[int], set[int]] = (set(), set())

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
        found = list(map(self._handles.get, keys))
        for i, handle in enumerate(found):
            if handle is None and (handle := self._handles.get(keys[i])) is None:
                handle = key_module.string_hash(keys[i])
                while handle in self._strings:
                    handle = (handle + 1) % 2**63
                if remember:
                    self._handles[keys[i]], self._strings[handle] = handle, keys[i]
                    self._waiting[0].add(handle)
            found[i] = handle
        if remember:
            self._waiting[0].update(self._waiting[1].intersection(found))
        return np.array(found, np.int64)

    def keys(self, handles: ndarray) -> ndarray:
        if self.kind != "string":
            return handles
        try:
            return objects(map(self._strings.__getitem__, handles.tolist()), len(handles))
        except KeyError:
            raise RuntimeError(
                "A gradient refers to strings that this table no longer knows: it is more than "
                "an update old, or its model was not loaded with its optimizer. Compute it again."
            ) from None

    def public(self, keys: ndarray) -> ndarray:
        """Keys as users see them. Bytes that are not UTF-8 stay bytes."""
        if self.kind == "string":
            return objects(map(_decoded, keys), len(keys))
        return keys.view(np.uint64) if self.kind == "uint64" else keys

    def keep(self, handles: ndarray) -> None:
        """These ids now have rows."""
        if self.kind == "string":
            for waiting in self._waiting:
                waiting.difference_update(handles.tolist())

    def release(self, handles: ndarray) -> None:
        """These ids lost their rows. A held gradient may still refer to them."""
        if self.kind == "string":
            self._waiting[0].update(handles.tolist())

    def waiting(self) -> list[bytes]:
        """The strings without rows that a gradient held for the next update may refer to."""
        return sorted(self._strings[handle] for handle in self._waiting[0])

    def tick(self) -> None:
        """An update has passed: forget strings that have had no row or gradient for two."""
        if self.kind == "string":
            recent, older = self._waiting
            self.forget(np.array(list(older - recent), np.int64))
            self._waiting = (set(), recent)

    def forget_unused(self) -> None:
        """No gradient is held for this table. If it gets no updates, its strings still age."""
        if len(self._waiting[0]) > _IDLE_STRINGS:
            self.tick()

    def adopt(self, other: IdSpace) -> None:
        vars(self).update(vars(other), expects_strings=self.expects_strings)

    def forget(self, handles: ndarray) -> None:
        for handle in handles.tolist() if self.kind == "string" else ():
            del self._handles[self._strings.pop(handle)]

    @property
    def bytes(self) -> int:
        """An estimate of the strings' memory, from the length of a few."""
        sample = [len(text) for text, _ in zip(self._handles, range(100), strict=False)]
        return len(self._handles) * (180 + sum(sample) // max(len(sample), 1))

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
